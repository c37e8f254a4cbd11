"""Each layer's blocks, read from the keys that transformers' text configs have in common."""

from collections.abc import Mapping, Sequence
from typing import Any

from omnizoo.blocks.attention import Attention
from omnizoo.blocks.branch import Branch
from omnizoo.blocks.delta_net import GatedDeltaNet
from omnizoo.blocks.experts import Experts
from omnizoo.blocks.mlp import GatedMLP
from omnizoo.types import CheckpointError

FULL, SLIDING, _LINEAR = "full_attention", "sliding_attention", "linear_attention"


def num_experts(config: Mapping[str, Any]) -> int:
    counts = {config.get(key) for key in ("num_experts", "num_local_experts")} - {None}
    if len(counts) > 1:
        raise CheckpointError("The config's num_experts and num_local_experts differ. Remove the wrong one.")
    return next(iter(counts), 0) or 0


def mixers(config: Mapping[str, Any], attentions: Sequence[Attention]) -> list[Branch]:
    interval, num_layers = config.get("full_attention_interval") or 1, len(attentions)
    types = config.get("layer_types") or [_LINEAR if (index + 1) % interval else FULL for index in range(num_layers)]
    if unknown := sorted(set(types) - {FULL, SLIDING, _LINEAR}):
        raise CheckpointError(
            f"Layers of type {unknown[0]!r} are not supported. Supported: {FULL}, {SLIDING}, {_LINEAR}."
        )
    if len(types) != num_layers:
        raise CheckpointError(f"The config has {num_layers} layers, but its layer_types lists {len(types)}.")
    return [_delta_net(config, own) if kind == _LINEAR else own for kind, own in zip(types, attentions, strict=True)]


def feed_forward_parts(config: Mapping[str, Any], mlp: GatedMLP, num_layers: int) -> list[Branch]:
    if not (count := num_experts(config)):
        return [mlp] * num_layers
    experts = Experts(
        norm=mlp.norm,
        post_norm=mlp.post_norm,
        scale=mlp.scale,
        activation=mlp.activation,
        num_experts=count,
        num_taken=config["num_experts_per_tok"],
        width=config["moe_intermediate_size"],
        shared_width=config.get("shared_expert_intermediate_size") or 0,
        renormalizes=bool(config.get("norm_topk_prob", True)),
    )
    step, listed = config.get("decoder_sparse_step") or 1, config.get("mlp_only_layers") or ()
    dense = [index for index in range(num_layers) if index in listed or (index + 1) % step]
    if dense and not mlp.width:
        raise CheckpointError(f"Layer {dense[0]} has no experts, so the config needs an intermediate_size.")
    return [mlp if index in dense else experts for index in range(num_layers)]


def _delta_net(config: Mapping[str, Any], attention: Attention) -> GatedDeltaNet:
    if (activation := config.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise CheckpointError(f"A delta net's activation is silu, but the config's hidden_act is {activation!r}.")
    return GatedDeltaNet(
        norm=attention.norm,
        post_norm=attention.post_norm,
        scale=attention.scale,
        num_key_heads=config["linear_num_key_heads"],
        num_value_heads=config["linear_num_value_heads"],
        key_size=config["linear_key_head_dim"],
        value_size=config["linear_value_head_dim"],
        num_taps=config["linear_conv_kernel_dim"],
    )
