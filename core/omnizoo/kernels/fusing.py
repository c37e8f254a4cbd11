"""A decoder's blocks as plain weights, for back ends that run a whole step in one call."""

from collections.abc import Sequence
from dataclasses import MISSING, dataclass, fields
from typing import ClassVar

from torch import Tensor

from omnizoo.kernels.interface import Activation, AttentionRule, DeltaRule, ExpertWeights, FusedStep, Kernels, Matrix


@dataclass(frozen=True, kw_only=True, eq=False)
class Projection:
    matrix: Matrix
    bias: Tensor | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class FusedBlock:
    """`x += scale * f(rms_norm(x))`. A new field needs a default, at which a back end that lacks it is right."""

    kind: ClassVar[str]
    norm: Tensor
    norm_eps: float
    scale: float = 1.0
    post_norm: Tensor | None = None
    """The weight of an RMS norm, with the same epsilon, that the result of f passes before it is scaled."""
    norm_bias: Tensor | None = None
    post_norm_bias: Tensor | None = None
    """With a bias, that norm is a layer norm."""


@dataclass(frozen=True, kw_only=True, eq=False)
class FusedAttention(FusedBlock):
    """`output(paged_attention(rotary(qkv(x))))`"""

    kind = "attention"
    qkv: Projection
    """Rows: all query heads, all key heads, all value heads."""
    output: Projection
    num_heads: int
    num_kv_heads: int
    head_size: int
    head_norms: tuple[Tensor, Tensor] | None = None
    """`[head_size]` weights of the RMS norms that each query head and each key head passes before it rotates."""
    output_gate: bool = False
    """Each query head's rows are followed by as many of a gate, for `sigmoid_gate` on that head's output."""
    rule: AttentionRule = AttentionRule()
    """With any other than the default, it attends as `masked_attention` does."""
    rotation: int = 0
    """Which of the step's rotations it takes."""


@dataclass(frozen=True, kw_only=True, eq=False)
class FusedCrossAttention(FusedBlock):
    """`output(masked_attention(query(x)))`, over keys and values that are in its layer of the cache already."""

    kind = "cross_attention"
    query: Projection
    output: Projection
    num_heads: int
    num_kv_heads: int
    head_size: int
    rule: AttentionRule


@dataclass(frozen=True, kw_only=True, eq=False)
class FusedDeltaNet(FusedBlock):
    """`output(gated_delta_rule(inputs(x), gates(x)))`"""

    kind = "delta_net"
    inputs: Projection
    gates: Projection
    rule: DeltaRule
    output: Projection


@dataclass(frozen=True, kw_only=True, eq=False)
class FusedGatedMLP(FusedBlock):
    """`down(gated_activation(gate_up(x)))`"""

    kind = "gated_mlp"
    gate_up: Projection
    """Rows: the gate, then the values that it gates."""
    down: Projection
    activation: Activation


@dataclass(frozen=True, kw_only=True, eq=False)
class FusedPlainMLP(FusedBlock):
    """`down(activation(up(x)))`"""

    kind = "plain_mlp"
    up: Projection
    down: Projection
    activation: Activation


@dataclass(frozen=True, kw_only=True, eq=False)
class SharedExpert:
    """`sigmoid_gate(down(gated_activation(gate_up(x))), gate(x))`, with the other experts' activation."""

    gate_up: Projection
    down: Projection
    gate: Projection
    """One row."""


@dataclass(frozen=True, kw_only=True, eq=False)
class FusedExperts(FusedBlock):
    """`mix_experts(x, router(x)) + shared(x)`"""

    kind = "experts"
    router: Projection
    experts: ExpertWeights
    shared: SharedExpert | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class FusedHead:
    norm: Tensor
    norm_eps: float
    output: Projection
    norm_bias: Tensor | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class LayerWeights:
    attention_norm: Tensor
    qkv: Projection
    output: Projection
    mlp_norm: Tensor
    gate_up: Projection
    down: Projection
    head_norms: tuple[Tensor, Tensor] | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class DecoderWeights:
    """What `Kernels.fuse_decoder` takes. Back ends written for contract 1.0 read it, so it never gains a field."""

    layers: Sequence[LayerWeights]
    final_norm: Tensor
    head: Projection
    num_heads: int
    num_kv_heads: int
    head_size: int
    norm_eps: float
    activation: Activation
    branch_scale: float = 1.0


_DENSE = {"attention": ("scale", "head_norms"), "gated_mlp": ("scale",)}


def fuse(kernels: Kernels, blocks: Sequence[FusedBlock], head: FusedHead) -> FusedStep | None:
    """None if the back end would ignore anything."""
    for block in blocks:
        if (applied := (kernels.fusable or _DENSE).get(block.kind)) is None:
            return None
        for field in fields(block):
            value = getattr(block, field.name)
            is_set = field.default is not MISSING and (isinstance(value, Tensor) or value != field.default)
            if is_set and field.name not in applied:
                return None
    if head.norm_bias is not None and "norm_bias" not in (kernels.fusable or _DENSE).get("head", ()):
        return None
    if kernels.fusable:
        return kernels.fuse_blocks(blocks, head)
    if (weights := _as_dense(blocks, head)) is None or (decoder := kernels.fuse_decoder(weights)) is None:
        return None
    return lambda embeddings, rotations, batch, cache, output_rows: decoder(
        embeddings, rotations[0], batch, cache, output_rows
    )


def _as_dense(blocks: Sequence[FusedBlock], head: FusedHead) -> DecoderWeights | None:
    mixers = [block for block in blocks[::2] if isinstance(block, FusedAttention)]
    mlps = [block for block in blocks[1::2] if isinstance(block, FusedGatedMLP)]
    settings = (
        {(block.num_heads, block.num_kv_heads, block.head_size) for block in mixers},
        {block.activation for block in mlps},
        {block.scale for block in blocks},
        {head.norm_eps, *(block.norm_eps for block in blocks)},
    )
    if not len(blocks) == 2 * len(mixers) == 2 * len(mlps) or any(len(values) != 1 for values in settings):
        return None
    layers = [
        LayerWeights(
            attention_norm=mixer.norm,
            qkv=mixer.qkv,
            output=mixer.output,
            head_norms=mixer.head_norms,
            mlp_norm=mlp.norm,
            gate_up=mlp.gate_up,
            down=mlp.down,
        )
        for mixer, mlp in zip(mixers, mlps, strict=True)
    ]
    return DecoderWeights(
        layers=layers,
        final_norm=head.norm,
        head=head.output,
        num_heads=mixers[0].num_heads,
        num_kv_heads=mixers[0].num_kv_heads,
        head_size=mixers[0].head_size,
        norm_eps=head.norm_eps,
        activation=mlps[0].activation,
        branch_scale=mlps[0].scale,
    )
