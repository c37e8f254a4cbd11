"""The encoder block that vision and audio towers share. Pieces are packed end to end, and windows keep them apart."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Literal

from torch import Tensor

from omnizoo.kernels import Activation, Rotation, Window
from omnizoo.layers.linear import Linear, StackedLinear
from omnizoo.layers.norms import LayerNorm, RMSNorm
from omnizoo.layers.weights import BlockRecorder, BlockSize, Weights


def separate_windows(lengths: Iterable[int]) -> list[Window]:
    """Consecutive runs of tokens, each attending only to itself."""
    return [Window(start, stop, start, stop) for start, stop in pairwise(accumulate(lengths, initial=0))]


@dataclass(frozen=True, kw_only=True)
class BlockNames:
    """A block's modules. The defaults are CLIP's and SigLIP's."""

    attention_norm: str = "layer_norm1"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    """Three modules, or one fused."""
    output: str = "self_attn.out_proj"
    mlp_norm: str = "layer_norm2"
    up: tuple[str, ...] = ("mlp.fc1",)
    """One module, or the gate and the values of a gated MLP."""
    down: str = "mlp.fc2"
    qk_norms: tuple[str, str] = ("self_attn.q_norm", "self_attn.k_norm")
    """Read only with `qk_norm`."""
    layer_scales: tuple[str, str] | None = None
    """Tensors, not modules: a factor for each channel of what attention returns, and of what the MLP does."""


@dataclass(frozen=True, kw_only=True)
class BlockSpec:
    width: int
    num_heads: int
    mlp_width: int
    activation: Activation
    eps: float
    norm: Callable[[Weights, int, float], LayerNorm | RMSNorm] = LayerNorm
    norm_outputs: bool = False
    """Normalise what each branch returns, instead of what it is given."""
    qk_norm: Literal["head", "width"] | None = None
    """Queries and keys pass an RMSNorm before they rotate: each head alone, or all of a token's heads together."""
    qkv_bias: bool = True
    key_bias: bool = True
    """If false, `qkv_bias` leaves out the keys."""
    output_bias: bool = True
    mlp_bias: bool = True
    names: BlockNames = BlockNames()

    @property
    def head_size(self) -> int:
        return self.width // self.num_heads


class MLP:
    """`down(activation(up(x)))`, or gated if `up` names two modules: `down(activation(gate(x)) * values(x))`."""

    def __init__(
        self,
        weights: Weights,
        up: Sequence[str],
        down: str,
        widths: tuple[int, int, int],
        activation: Activation,
        *,
        bias: bool = True,
    ) -> None:
        inputs, hidden, outputs = widths
        self.up = StackedLinear(weights, inputs, dict.fromkeys(up, hidden), biased=up if bias else ())
        self.down = Linear(weights / down, hidden, outputs, bias=bias)
        self.activation: Activation = activation
        self.gated = len(up) == 2

    def __call__(self, x: Tensor, *, residual: Tensor | None = None) -> Tensor:
        if self.gated:
            return self.down(self.up.kernels.gated_activation(self.up(x), self.activation), residual=residual)
        return self.down(self.up(x, self.activation), residual=residual)


class Block:
    """Self-attention and an MLP, each with a norm and a residual connection."""

    def __init__(self, weights: Weights, spec: BlockSpec) -> None:
        names, width = spec.names, spec.width
        self.spec = spec
        self.kernels = weights.kernels
        self.attention_norm = spec.norm(weights / names.attention_norm, width, spec.eps)
        self.mlp_norm = spec.norm(weights / names.mlp_norm, width, spec.eps)
        biased = (names.qkv if spec.key_bias else names.qkv[::2]) if spec.qkv_bias else ()
        self.qkv = StackedLinear(weights, width, dict.fromkeys(names.qkv, 3 * width // len(names.qkv)), biased=biased)
        normed = spec.head_size if spec.qk_norm == "head" else width
        self.qk_norms = [RMSNorm(weights / name, normed, spec.eps) for name in names.qk_norms if spec.qk_norm]
        self.output = Linear(weights / names.output, width, width, bias=spec.output_bias)
        widths = (width, spec.mlp_width, width)
        self.mlp = MLP(weights, names.up, names.down, widths, spec.activation, bias=spec.mlp_bias)
        self.attention_scale, self.mlp_scale = (
            weights.tensor(name, width) if name else None for name in names.layer_scales or (None, None)
        )
        if isinstance(weights.source, BlockRecorder):
            weights.source.note_block(BlockSize(width=width, mlp_width=spec.mlp_width, gated=self.mlp.gated))

    def __call__(self, x: Tensor, windows: Sequence[Window], rotation: Rotation | None = None) -> Tensor:
        """`[tokens, width]` in and out."""
        x = self._add_attention(x, self.kernels.attention(*self._heads(x, rotation), windows))
        return self._add_mlp(x)

    def resume(self, x: Tensor, cache: Tensor) -> Tensor:
        """Tokens that see each other and earlier ones. Theirs are written at the end of `cache`, which is
        `[key or value, earlier and new tokens, heads, head_size]`."""
        queries, cache[0, -len(x) :], cache[1, -len(x) :] = self._heads(x, None)
        attended = self.kernels.attention(queries, cache[0], cache[1], [Window(0, len(x), 0, cache.shape[1])])
        return self._add_mlp(self._add_attention(x, attended))

    def _heads(self, x: Tensor, rotation: Rotation | None) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, each `[tokens, heads, head_size]`."""
        spec = self.spec
        heads = self.qkv(x if spec.norm_outputs else self.attention_norm(x)).view(len(x), -1, spec.head_size)
        queries, keys, values = heads.chunk(3, dim=1)
        for norm, part in zip(self.qk_norms, (queries, keys), strict=False):
            part.copy_(norm(part.reshape(-1, len(norm.weight))).view_as(part))
        if rotation is not None:
            self.kernels.rotate_(heads[:, : 2 * spec.num_heads], rotation)
        return queries, keys, values

    def _add_attention(self, x: Tensor, attended: Tensor) -> Tensor:
        if self.spec.norm_outputs:
            return _add_scaled(x, self.attention_norm(self.output(attended)), self.attention_scale)
        if self.attention_scale is not None:
            return _add_scaled(x, self.output(attended), self.attention_scale)
        return self.output(attended, residual=x)

    def _add_mlp(self, x: Tensor) -> Tensor:
        if self.spec.norm_outputs:
            return _add_scaled(x, self.mlp_norm(self.mlp(x)), self.mlp_scale)
        if self.mlp_scale is not None:
            return _add_scaled(x, self.mlp(self.mlp_norm(x)), self.mlp_scale)
        return self.mlp(self.mlp_norm(x), residual=x)


def _add_scaled(x: Tensor, branch: Tensor, scale: Tensor | None) -> Tensor:
    """In the place of `branch`."""
    return (branch if scale is None else branch.mul_(scale)).add_(x)
