"""How layers ask for their tensors. The core checks names and shapes, and applies adapters, behind this."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from omnizoo.kernels import Kernels, Matrix


@dataclass(frozen=True, kw_only=True)
class MatrixSpec:
    """Stored tensors, each flattened to `[outputs, inputs]`, stacked along the outputs."""

    shapes: tuple[tuple[str, tuple[int, ...]], ...]
    transposed: bool = False
    rows: tuple[int, int] | None = None
    quantizable: bool = True
    sensitive_rows: int = 0
    """How many of the last rows get more bits when the matrix is rounded."""
    has_spikes: bool = False
    """Whether a few inputs may be far larger than the rest."""


@dataclass(frozen=True, kw_only=True, eq=False)
class LowRankUpdate:
    """An adapter's `up @ down`, to be added to a weight. Its scale is already in `up`."""

    down: Matrix
    up: Matrix


class WeightSource(Protocol):
    kernels: Kernels

    def tensor(self, name: str, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor: ...

    def matrix(self, spec: MatrixSpec) -> Matrix: ...

    def update(self, module: str, outputs: int, inputs: int) -> LowRankUpdate | None: ...


@dataclass(frozen=True, kw_only=True)
class BlockSize:
    width: int
    mlp_width: int
    gated: bool


class BlockRecorder(ABC):
    """A source that is told of each transformer block, from which the core plans working memory."""

    @abstractmethod
    def note_block(self, size: BlockSize) -> None: ...


class Weights:
    """The checkpoint's tensors under one prefix; `weights / "name"` goes a level down.

    A factory that is given `Weights` runs more than once: with zeros, to check names and plan memory, then with the
    checkpoint, and again for each adapter. Results are shared between those runs, so never change one in place.
    """

    def __init__(self, source: WeightSource, prefix: str = "") -> None:
        self.kernels = source.kernels
        self.source = source
        self.prefix = prefix

    def __truediv__(self, name: str | int) -> "Weights":
        return Weights(self.source, self.name(str(name)))

    def name(self, name: str) -> str:
        return f"{self.prefix}.{name}" if self.prefix else name

    def tensor(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """A small tensor on the kernels' device, by default in their type."""
        return self.source.tensor(self.name(name), shape, *([dtype] if dtype else []))  # older sources take no type

    def matrix(self, name: str, *shape: int, transposed: bool = False, rows: tuple[int, int] | None = None) -> Matrix:
        """A bare parameter, or a range of its rows, for `kernels.linear`. For a module's weight, use `Linear`."""
        return self.source.matrix(MatrixSpec(shapes=((self.name(name), shape),), transposed=transposed, rows=rows))
