"""The encoder block that vision and audio towers share. Pieces are packed end to end, and windows keep them apart."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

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


@dataclass(frozen=True, kw_only=True)
class BlockSpec:
    width: int
    num_heads: int
    mlp_width: int
    activation: Activation
    eps: float
    norm: type[LayerNorm | RMSNorm] = LayerNorm
    norm_outputs: bool = False
    """Normalise what each branch returns, instead of what it is given."""
    key_bias: bool = True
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
        biased = names.qkv if spec.key_bias else names.qkv[::2]
        self.qkv = StackedLinear(weights, width, dict.fromkeys(names.qkv, 3 * width // len(names.qkv)), biased=biased)
        self.output = Linear(weights / names.output, width, width)
        self.mlp = MLP(weights, names.up, names.down, (width, spec.mlp_width, width), spec.activation)
        if isinstance(weights.source, BlockRecorder):
            weights.source.note_block(BlockSize(width=width, mlp_width=spec.mlp_width, gated=self.mlp.gated))

    def __call__(self, x: Tensor, windows: Sequence[Window], rotation: Rotation | None = None) -> Tensor:
        """`[tokens, width]` in and out."""
        if self.spec.norm_outputs:
            x = x + self.attention_norm(self.output(self._attend(x, windows, rotation)))
            return x.add_(self.mlp_norm(self.mlp(x)))
        x = self.output(self._attend(self.attention_norm(x), windows, rotation), residual=x)
        return self.mlp(self.mlp_norm(x), residual=x)

    def resume(self, x: Tensor, cache: Tensor) -> Tensor:
        """Tokens that see each other and earlier ones. Theirs are written at the end of `cache`, which is
        `[key or value, earlier and new tokens, heads, head_size]`."""
        assert not self.spec.norm_outputs
        heads = self.qkv(self.attention_norm(x)).view(len(x), -1, self.spec.head_size)
        queries, cache[0, -len(x) :], cache[1, -len(x) :] = heads.chunk(3, dim=1)
        attended = self.kernels.attention(queries, cache[0], cache[1], [Window(0, len(x), 0, cache.shape[1])])
        x = self.output(attended, residual=x)
        return self.mlp(self.mlp_norm(x), residual=x)

    def _attend(self, x: Tensor, windows: Sequence[Window], rotation: Rotation | None) -> Tensor:
        heads = self.qkv(x).view(len(x), -1, self.spec.head_size)
        if rotation is not None:
            self.kernels.rotate_(heads[:, : 2 * self.spec.num_heads], rotation)
        queries, keys, values = heads.chunk(3, dim=1)
        return self.kernels.attention(queries, keys, values, windows)
