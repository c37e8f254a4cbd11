"""A language model, as data. The core's one decoder runs every spec."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from torch import Tensor

from omnizoo.blocks.attention import Attention
from omnizoo.blocks.block import DecoderBlock, KeysAndValues
from omnizoo.blocks.branch import Norm
from omnizoo.blocks.mlp import GatedMLP
from omnizoo.blocks.rotary import Rotary
from omnizoo.kernels import Activation, AttentionRule
from omnizoo.log import logger
from omnizoo.plugin.config_keys import HYBRID_KEYS, read_fields, unread_keys
from omnizoo.plugin.layer_config import feed_forward_parts, mixers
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
    attention_post_norm: str | None = None
    mlp_post_norm: str | None = None
    """Norms that a branch's output passes before it joins the residual stream. None: there is none."""
    positions: str | None = None
    """Outside the layers: a learned table with a row for each position of the context, added to the embeddings."""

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
    norm_centered: bool = False
    """The norms, the final one included, are LayerNorms with a bias."""
    output_gate: bool = False
    """The query projection also yields a gate for each head, whose sigmoid multiplies that head's output."""
    attention_scale: float | None = None
    """Multiplies the scores. None: `head_size ** -0.5`."""
    attention_soft_cap: float | None = None
    logit_soft_cap: float | None = None
    """A scaled score, or a scaled logit, s becomes `cap * tanh(s / cap)`."""
    sliding_window: int | None = None
    """In the `sliding_layers`, a token sees only so many of the latest, itself included."""
    sliding_layers: tuple[int, ...] | None = None
    """None: all."""
    sliding_rotary: Rotary | None = None
    """What those layers have in place of `rotary`."""
    sees_ahead: bool = False
    """In `Rows` that say so too, a token also sees the later ones."""
    names: DecoderNames = DecoderNames()
    layers: tuple[Layer, ...] | None = None
    """Each layer's blocks, in place of the one kind of layer that the other fields describe. Provisional."""
    before_layers: Layer = ()
    """Blocks between the embedding and the first layer, whose tensors' names have no prefix. Provisional."""
    unhandled_keys: tuple[str, ...] = ()
    """Set by `from_config`: keys that change the arithmetic, and that neither it nor its caller has applied."""

    @property
    def feature_size(self) -> int:
        """The width of a row of media: what replaces the token's embedding, then each of the `feature_levels`."""
        return self.hidden_size * (1 + self.feature_levels)

    def __post_init__(self) -> None:
        if not 0 <= self.feature_levels <= self.num_layers:
            raise CheckpointError(f"{self.num_layers} layers cannot take {self.feature_levels} levels of features.")
        if len(layers := self.expand_layers()) != self.num_layers:
            raise CheckpointError(f"num_layers is {self.num_layers}, but {len(layers)} layers are listed.")
        if not any(isinstance(state, KeysAndValues) for layer in layers for block in layer for state in block.states):
            raise CheckpointError("A decoder needs at least one layer of attention, and this one has none.")
        for index, layer in enumerate(layers):
            for block in layer:
                if isinstance(block, Attention):
                    _check_rotary(block.rotary or self.rotary, self.rotary, block.head_size)
                if block.borrows_from is not None:
                    _check_sharing(index, block, layers)

    @classmethod
    def from_config(
        cls, config: Mapping[str, Any], *, handles: Collection[str] = (), hybrid: bool = False, **changes: Any
    ) -> "DecoderSpec":
        """Read an ordinary transformers text config. The fields in `changes` are not read from it.

        Nor are the keys in `handles`, which the caller applies itself. Any other key that is known to change the
        arithmetic, and is not read, gets a warning. With `hybrid`, the `layers` are the attention, delta nets and
        experts that the config lists; they copy the other fields, so `replace` no longer reaches them.
        """
        if isinstance(handles, str):
            raise TypeError(f"handles must be a tuple of keys, such as {(handles,)!r}")
        config = {key: value for key, value in config.items() if key not in handles}
        fields = read_fields(config, changes)
        unread = unread_keys(config, changes, fields)
        unread = {key: field for key, field in unread.items() if not (hybrid and key in HYBRID_KEYS)}
        spec = cls(**{"unhandled_keys": tuple(unread), **fields})
        for key, field in unread.items():
            logger.warning(
                "The config's %s changes the arithmetic and is not applied, so answers may be wrong. The plugin should "
                "give `%s` to DecoderSpec.from_config, or list the key in `handles`.",
                *(key, field),
            )
        if not hybrid:
            return spec
        parts = mixers(config, _attentions(spec)), feed_forward_parts(config, _mlp(spec), spec.num_layers)
        return replace(spec, layers=tuple(zip(*parts, strict=True)))

    def expand_layers(self) -> tuple[Layer, ...]:
        """`layers`, or what the other fields expand into. Start from these to change a few blocks."""
        return tuple((mixer, _mlp(self)) for mixer in _attentions(self)) if self.layers is None else self.layers


def norm_of(spec: DecoderSpec, name: str) -> Norm:
    return Norm(name, spec.norm_eps, spec.norm_offset, spec.norm_centered)


def _attentions(spec: DecoderSpec) -> list[Attention]:
    names = spec.names
    full = Attention(
        norm=norm_of(spec, names.attention_norm),
        post_norm=names.attention_post_norm,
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
        rule=AttentionRule(scale=spec.attention_scale, soft_cap=spec.attention_soft_cap, sees_ahead=spec.sees_ahead),
    )
    sliding = replace(full, rule=replace(full.rule, window=spec.sliding_window), rotary=spec.sliding_rotary)
    listed = range(spec.num_layers) if spec.sliding_layers is None else spec.sliding_layers
    return [sliding if index in listed else full for index in range(spec.num_layers)]


def _mlp(spec: DecoderSpec) -> GatedMLP:
    names = spec.names
    return GatedMLP(
        norm=norm_of(spec, names.mlp_norm),
        post_norm=names.mlp_post_norm,
        scale=spec.branch_scale,
        width=spec.mlp_size,
        activation=spec.activation,
        gate_up=names.gate_up,
        down=names.down,
        bias=spec.mlp_bias,
    )


def _check_rotary(own: Rotary, main: Rotary, head_size: int) -> None:
    if (channels := 2 * len(own.inverse_frequencies)) > head_size:
        raise CheckpointError(f"{channels} channels cannot rotate in a head of size {head_size}.")
    if own.num_axes > main.num_axes or own.long_after not in (None, main.long_after):
        raise CheckpointError("A layer's rotary table can have no more axes than the spec's, and no other long_after.")


def _check_sharing(index: int, block: DecoderBlock[Tensor], layers: tuple[Layer, ...]) -> None:
    lender = block.borrows_from
    if lender is None or lender not in range(index):
        raise CheckpointError(f"Layer {index} can share the keys of an earlier layer only, not those of {lender}.")
    lent = [state for other in layers[lender] for state in other.states if isinstance(state, KeysAndValues)]
    if len(lent) != 1 or (isinstance(block, Attention) and lent != [block.attended]):
        raise CheckpointError(
            f"Layer {index} shares the keys of layer {lender}, which needs its own, with the same heads and window."
        )
