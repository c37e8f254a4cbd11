"""A language model, as data. The core's one decoder runs every spec."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from torch import Tensor

from omnizoo.blocks.attention import Attention
from omnizoo.blocks.block import DecoderBlock, KeysAndValues
from omnizoo.blocks.branch import Norm
from omnizoo.blocks.mlp import GatedMLP
from omnizoo.kernels import Activation
from omnizoo.layers import activation_named
from omnizoo.plugin.layer_config import feed_forward_parts, mixers, num_experts
from omnizoo.plugin.rotary import Rotary, context_length_of
from omnizoo.types import CheckpointError

Layer: TypeAlias = tuple[DecoderBlock[Tensor], ...]
"""Usually a mixer and a feed-forward part, each with its norm."""


@dataclass(frozen=True, kw_only=True)
class DecoderNames:
    """The decoder's modules; those after `layers` lie inside each layer. The defaults are Llama's."""

    embedding: str = "model.embed_tokens"
    final_norm: str = "model.norm"
    head: str = "lm_head"
    layers: str = "model.layers"
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    """Three modules, or one fused: all query heads, all key heads, all value heads."""
    output: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    gate_up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    """Two modules, or one fused with the gate first."""
    down: str = "mlp.down_proj"
    query_norm: str = "self_attn.q_norm"
    key_norm: str = "self_attn.k_norm"

    @classmethod
    def under(cls, body: str, *, head: str) -> "DecoderNames":
        """The default names, with `body` in place of `model`."""
        return cls(embedding=f"{body}.embed_tokens", final_norm=f"{body}.norm", layers=f"{body}.layers", head=head)


@dataclass(frozen=True, kw_only=True)
class DecoderSpec:
    """Unless `layers` says otherwise, a causal pre-norm transformer with RMSNorm, grouped KV heads and a gated MLP."""

    vocab_size: int
    hidden_size: int
    mlp_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    context_length: int
    rotary: Rotary
    norm_eps: float = 1e-6
    activation: Activation = "silu"
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    tied: bool = False
    """The embedding serves as the head, where the checkpoint stores no head."""
    embedding_scale: float = 1.0
    """Multiplies token embeddings, but not the rows of media."""
    branch_scale: float = 1.0
    """Multiplies attention's and the MLP's output before each joins the residual stream."""
    logit_scale: float = 1.0
    qk_norm: bool = False
    """Each query head and each key head passes an RMSNorm before it rotates."""
    feature_levels: int = 0
    """Further blocks of `hidden_size` columns in a row of media. The n-th is added to the n-th layer's output."""
    norm_offset: float = 0.0
    """The RMSNorms multiply by `norm_offset + weight`."""
    output_gate: bool = False
    """The query projection also yields a gate for each head, whose sigmoid multiplies that head's output."""
    names: DecoderNames = DecoderNames()
    layers: tuple[Layer, ...] | None = None
    """Each layer's blocks, in place of the one kind of layer that the other fields describe. Provisional."""

    @property
    def feature_size(self) -> int:
        """The width of a row of media: what replaces the token's embedding, then each of the `feature_levels`."""
        return self.hidden_size * (1 + self.feature_levels)

    def __post_init__(self) -> None:
        if not 0 <= self.feature_levels <= self.num_layers:
            raise CheckpointError(f"{self.num_layers} layers cannot take {self.feature_levels} levels of features.")
        if len(layers := layers_of(self)) != self.num_layers:
            raise CheckpointError(f"num_layers is {self.num_layers}, but {len(layers)} layers are listed.")
        if not any(isinstance(state, KeysAndValues) for layer in layers for block in layer for state in block.states):
            raise CheckpointError("A decoder needs at least one layer of attention, and this one has none.")
        channels = 2 * len(self.rotary.inverse_frequencies)
        for size in {block.head_size for layer in layers for block in layer if isinstance(block, Attention)}:
            if channels > size:
                raise CheckpointError(f"{channels} channels cannot rotate in a head of size {size}.")

    @classmethod
    def from_config(cls, config: Mapping[str, Any], **changes: Any) -> "DecoderSpec":
        """Read an ordinary transformers text config. `changes` sets the fields that it does not describe."""
        num_heads, context_length = config["num_attention_heads"], context_length_of(config)
        head_size = config.get("head_dim") or config["hidden_size"] // num_heads
        if config.get("use_sliding_window") and (config.get("sliding_window") or context_length) < context_length:
            raise CheckpointError("The config sets use_sliding_window, and sliding windows are not supported.")
        spec = cls(
            vocab_size=config["vocab_size"],
            hidden_size=config["hidden_size"],
            mlp_size=(config.get("intermediate_size") or 0) if num_experts(config) else config["intermediate_size"],
            num_layers=config["num_hidden_layers"],
            num_heads=num_heads,
            num_kv_heads=config.get("num_key_value_heads") or num_heads,
            head_size=head_size,
            context_length=context_length,
            rotary=Rotary.from_config(config, head_size),
            norm_eps=config.get("rms_norm_eps", 1e-6),
            activation=activation_named(config.get("hidden_act", "silu")),
            qkv_bias=bool(config.get("attention_bias")),
            output_bias=bool(config.get("attention_bias")),
            mlp_bias=bool(config.get("mlp_bias")),
            tied=bool(config.get("tie_word_embeddings")),
        )
        return replace(spec, **changes)

    def with_layers_from(self, config: Mapping[str, Any]) -> "DecoderSpec":
        """With the delta nets and experts that the config lists. Set the other fields first: the layers copy them."""
        attention, mlp = _dense_layer(self)
        parts = mixers(config, attention, self.num_layers), feed_forward_parts(config, mlp, self.num_layers)
        return replace(self, layers=tuple(zip(*parts, strict=True)))


def layers_of(spec: DecoderSpec) -> tuple[Layer, ...]:
    return (_dense_layer(spec),) * spec.num_layers if spec.layers is None else spec.layers


def _dense_layer(spec: DecoderSpec) -> tuple[Attention, GatedMLP]:
    names = spec.names
    mixer = Attention(
        norm=Norm(names.attention_norm, spec.norm_eps, spec.norm_offset),
        scale=spec.branch_scale,
        num_heads=spec.num_heads,
        num_kv_heads=spec.num_kv_heads,
        head_size=spec.head_size,
        qkv=names.qkv,
        output=names.output,
        qkv_bias=spec.qkv_bias,
        output_bias=spec.output_bias,
        head_norms=(names.query_norm, names.key_norm) if spec.qk_norm else None,
        output_gate=spec.output_gate,
    )
    feed_forward = GatedMLP(
        norm=Norm(names.mlp_norm, spec.norm_eps, spec.norm_offset),
        scale=spec.branch_scale,
        width=spec.mlp_size,
        activation=spec.activation,
        gate_up=names.gate_up,
        down=names.down,
        bias=spec.mlp_bias,
    )
    return mixer, feed_forward
