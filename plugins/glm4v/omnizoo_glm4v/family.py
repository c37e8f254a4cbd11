"""GLM-4V and CogAgent: one picture at a fixed size. The two differ in their rotary pairs and their positions."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from omnizoo.plugin import (
    Checkpoint,
    CheckpointError,
    DecoderNames,
    DecoderSpec,
    Family,
    Rotary,
    require_values,
)
from omnizoo_glm4v.encoder import VisionSpec
from omnizoo_glm4v.images import Images
from omnizoo_glm4v.prompts import GlmFormat


@dataclass(frozen=True, kw_only=True)
class _Variant:
    name: str
    rotary_style: Literal["neox", "interleaved"]
    patches_share_position: bool
    sampling: Mapping[str, Any] = field(default_factory=dict)


# No key names the position scheme, and this is the only one that tells the models apart.
_BY_ORIGINAL_ROPE = {
    True: _Variant(name="GLM-4V", rotary_style="interleaved", patches_share_position=True),
    False: _Variant(
        name="CogAgent",
        rotary_style="neox",
        patches_share_position=False,
        # A penalty would punish the digits and field names that an answer has to repeat.
        sampling={"temperature": 0.0, "repetition_penalty": 1.0},
    ),
}

_FIXED_FLAGS = {
    "rmsnorm": True,
    "post_layer_norm": True,
    "multi_query_attention": True,
    "apply_residual_connection_post_layernorm": False,
}

_NAMES = DecoderNames(
    embedding="transformer.embedding.word_embeddings",
    final_norm="transformer.encoder.final_layernorm",
    head="transformer.output_layer",
    layers="transformer.encoder.layers",
    qkv=("self_attention.query_key_value",),
    output="self_attention.dense",
    gate_up=("mlp.dense_h_to_4h",),
    down="mlp.dense_4h_to_h",
)


def family_of_v4(checkpoint: Checkpoint) -> Family | None:
    config = checkpoint.config
    if checkpoint.model_type != "chatglm" or not config.get("vision_config"):
        return None
    if config.get("original_rope") not in (True, False):
        raise CheckpointError(
            "The config needs original_rope: true for GLM-4V, false for CogAgent. Set it there or in hf_overrides."
        )
    variant = _BY_ORIGINAL_ROPE[config["original_rope"]]
    return Family(
        name=variant.name,
        decoder=_decoder(config, variant),
        modalities=[Images(VisionSpec.from_config(config), variant.patches_share_position)],
        prompt_format=GlmFormat(checkpoint),
        stop_tokens=("<|endoftext|>", "<|user|>", "<|observation|>"),
        # It leaves out `rope_ratio`, and the authors never read it.
        unused_tensors=("transformer.rotary_pos_emb.inv_freq",),
        sampling=variant.sampling,
    )


def _decoder(config: Mapping[str, Any], variant: _Variant) -> DecoderSpec:
    require_values(config, "config.json", **_FIXED_FLAGS)
    head_size, biased = config["kv_channels"], bool(config.get("add_bias_linear"))
    return DecoderSpec(
        vocab_size=config["padded_vocab_size"],
        hidden_size=config["hidden_size"],
        mlp_size=config["ffn_hidden_size"],
        num_layers=config["num_layers"],
        num_heads=config["num_attention_heads"],
        num_kv_heads=config["multi_query_group_num"],
        head_size=head_size,
        context_length=config["seq_length"],
        rotary=Rotary.plain(head_size // 2, 10000.0 * config.get("rope_ratio", 1), variant.rotary_style),
        norm_eps=config["layernorm_epsilon"],
        qkv_bias=biased or bool(config.get("add_qkv_bias")),
        output_bias=biased,
        mlp_bias=biased,
        names=_NAMES,
    )
