"""What a layer's mixer and its feed-forward part have in common: a norm before them, and the stream to add to."""

from abc import abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from omnizoo.blocks.adapters import Modules
from omnizoo.blocks.block import Cut, DecoderBlock, Step
from omnizoo.kernels import Cache
from omnizoo.kernels.fusing import Projection
from omnizoo.layers import LayerNorm, RMSNorm, StackedLinear, Weights
from omnizoo.types import CheckpointError


@dataclass(frozen=True)
class Norm:
    """An RMSNorm or a LayerNorm, by the name of its module."""

    name: str
    eps: float
    offset: float = 0.0
    """It multiplies by `offset + weight`."""
    centered: bool = False
    """A LayerNorm: it subtracts the mean, and has a bias."""

    def __post_init__(self) -> None:
        if self.centered and self.offset:
            raise CheckpointError(f"{self.name} is a LayerNorm, which takes no offset.")

    def load(self, weights: Weights, width: int) -> RMSNorm | LayerNorm:
        if self.centered:
            return LayerNorm(weights / self.name, width, self.eps)
        return RMSNorm(weights / self.name, width, self.eps, offset=self.offset)


@dataclass(frozen=True, kw_only=True)
class Branch(DecoderBlock[Tensor]):
    """`x += scale * post_norm(branch(norm(x)))`"""

    norm: Norm
    post_norm: str | None = None
    """The module of a second norm, of the same kind."""
    scale: float = 1.0

    @abstractmethod
    def branch(self, modules: Modules, x: Tensor, step: Step, cache: Cache) -> Tensor: ...

    def load(self, weights: Weights, hidden_size: int) -> Modules:
        names = {"norm": self.norm.name, "post_norm": self.post_norm}
        return {key: replace(self.norm, name=name).load(weights, hidden_size) for key, name in names.items() if name}

    def forward(self, modules: Modules, x: Tensor, step: Step, cache: Cache) -> Tensor:
        y = self.branch(modules, modules["norm"](x), step, cache)
        if self.post_norm:
            y = modules["post_norm"](y)
        return x.add_(y if self.scale == 1 else y * self.scale)  # `alpha` would round otherwise than a fused step

    def _fused_fields(self, modules: Modules) -> dict[str, Any]:
        norms = {key: modules[key].weight for key in ("norm", "post_norm") if key in modules}
        if self.norm.centered:
            norms |= {f"{key}_bias": modules[key].bias for key in norms}
        return {**norms, "norm_eps": self.norm.eps, "scale": self.scale}


def stacked(
    weights: Weights,
    inputs: int,
    names: Collection[str],
    widths: list[int],
    bias: bool,
    unbiased: Collection[str] = (),
    sensitive_rows: int = 0,
) -> StackedLinear:
    """A module for each width, or one that has them all."""
    outputs = dict(zip(names, widths if len(names) > 1 else [sum(widths)], strict=True))
    biased = [name for name in names if bias and name not in unbiased]
    return StackedLinear(weights, inputs, outputs, biased=biased, sensitive_rows=sensitive_rows)


def cut_stacked(names: Sequence[str], sections: Sequence[tuple[int, range]]) -> dict[str, Cut]:
    return {name: Cut(0, sections if len(names) == 1 else [sections[index]]) for index, name in enumerate(names)}


def projection(linear: StackedLinear) -> Projection:
    return Projection(matrix=linear.matrix, bias=linear.bias)
