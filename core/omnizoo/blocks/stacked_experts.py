"""A layer's experts without their router, for any block or decoder module that scores them itself."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self, cast

import torch
from torch import Tensor

from omnizoo.blocks.block import Cut, share_of
from omnizoo.kernels import Activation, ExpertWeights, Kernels, Matrix, mixture
from omnizoo.layers import Linear, StackedLinear, Weights
from omnizoo.types import CheckpointError


class UnsummedCut(Cut):
    """A cut by inputs whose products stay each rank's own, because the block adds up the ranks' results itself."""


@dataclass(frozen=True, kw_only=True)
class StackedExperts:
    """Gated MLPs of one shape. They may be stored one by one, or fused as `gate_up_proj` and `down_proj`.

    Either way each is read, quantised and adapted on its own. A block passes on what the other members give.
    """

    name: str
    num_experts: int
    num_taken: int
    """By each token: those with the highest scores, weighted by the softmax of all scores."""
    width: int
    renormalizes: bool = True
    """Whether the weights of those taken are scaled to sum to 1."""
    activation: Activation = "silu"
    modules: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    """Of each expert, where they are stored one by one."""
    is_cut: bool = False
    """Set by `shard`: the ranks' results are added up."""

    def __post_init__(self) -> None:
        if not 0 < self.num_taken <= self.num_experts:
            raise CheckpointError(f"A token cannot take {self.num_taken} of {self.num_experts} experts.")

    def load(self, weights: Weights, hidden_size: int, scales: Tensor | None = None) -> "RoutedExperts":
        """A module that takes `x` and its `scores`. The float32 `scales` multiply each expert's final weight."""
        if isinstance(weights.source, ExpertsRecorder):
            weights.source.note_experts(weights.name(self.name), self, hidden_size)
        return RoutedExperts(self, weights / self.name, hidden_size, scales)

    def working_values(self, native: bool) -> int:
        # Native kernels take a bounded number of rows at a time, and an adapter's experts run one after another.
        return 6 * self.num_experts + (3 if native else max(2 * self.num_taken, 4)) * self.width

    @property
    def stream_copies(self) -> int:
        """A result from each expert that is taken, and their sum."""
        return self.num_taken + 2

    def shard(self, rank: int, size: int) -> tuple[Self, Mapping[str, Cut]]:
        """Every rank has some channels of every expert, so the work is even whichever experts are taken."""
        section = (self.width, channels := share_of(self.width, rank, size))
        cuts: dict[str, Cut] = {}
        for index in range(self.num_experts):
            cuts |= unsummed_cuts(f"{self.name}.{index}", self.modules, section)
        return replace(self, width=len(channels), is_cut=True), cuts

    def indivisible(self, size: int) -> str | None:
        return f"experts of width {self.width}" if size > self.width else None


class ExpertsRecorder(ABC):
    """A source that is told of each layer's experts, from which the core finds them in fused tensors."""

    @abstractmethod
    def note_experts(self, module: str, experts: StackedExperts, hidden_size: int) -> None: ...


class RoutedExperts:
    """One layer's experts, as the base model or one adapter has them. Equal ones give equal results."""

    def __init__(self, spec: StackedExperts, weights: Weights, hidden_size: int, scales: Tensor | None) -> None:
        mlps = [gated_mlp(weights / index, spec.modules, hidden_size, spec.width) for index in range(spec.num_experts)]
        self._kernels, self._is_cut = weights.kernels, spec.is_cut
        self._adapted = {linear.matrix: linear for mlp in mlps for linear in mlp if linear.updates}
        self.weights = ExpertWeights(
            gate_up=tuple(gate_up.matrix for gate_up, _ in mlps),
            down=tuple(down.matrix for _, down in mlps),
            activation=spec.activation,
            num_taken=spec.num_taken,
            renormalizes=spec.renormalizes,
            scales=scales,
        )
        types = {(gate_up.matrix.data.dtype, down.matrix.data.dtype) for gate_up, down in mlps}
        self.suits_kernels = not self._adapted and (len(types) == 1 or any(torch.uint8 in pair for pair in types))
        """Kernels know nothing of updates. They take experts that are all alike, or any beside a checkpoint's bytes."""

    def __call__(self, x: Tensor, scores: Tensor) -> Tensor:
        if self.suits_kernels:
            y = self._kernels.mix_experts(x, scores, self.weights)
        else:
            y = mixture.run(cast(Kernels, self), x, scores, self.weights)  # it needs only the two operations below
        return summed_over_ranks(self._kernels, y) if self._is_cut else y

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self._adapted[matrix](x) if matrix in self._adapted else self._kernels.linear(x, matrix)

    def gated_activation(self, x: Tensor, activation: Activation) -> Tensor:
        return self._kernels.gated_activation(x, activation)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, RoutedExperts) or self._adapted or other._adapted:
            return self is other
        own, its = self.weights, other.weights
        return (own.gate_up, own.down) == (its.gate_up, its.down) and own.scales is its.scales


def gated_mlp(
    weights: Weights, modules: tuple[str, str, str], hidden_size: int, width: int
) -> tuple[StackedLinear, StackedLinear]:
    gate, up, down = modules
    gate_up = StackedLinear(weights, hidden_size, {gate: width, up: width})
    return gate_up, Linear(weights / down, width, hidden_size, bias=False)


def unsummed_cuts(mlp: str, modules: tuple[str, str, str], section: tuple[int, range]) -> dict[str, Cut]:
    gate, up, down = (f"{mlp}.{module}" for module in modules)
    return {gate: Cut(0, [section]), up: Cut(0, [section]), down: UnsummedCut(1, [section])}


def summed_over_ranks(kernels: Kernels, y: Tensor) -> Tensor:
    """Completes the products of an `UnsummedCut`."""
    add_up = getattr(kernels, "sum_over_ranks_", None)
    return add_up(y) if add_up else y
