"""A mixture of experts: gated MLPs of which a router gives each token a few, and perhaps one that all tokens take."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self, cast

import torch
from torch import Tensor

from omnizoo.blocks.adapters import Modules, mixed
from omnizoo.blocks.block import Cut, Step, share_of
from omnizoo.blocks.branch import Branch, projection
from omnizoo.kernels import Activation, Cache, ExpertWeights, Kernels, Matrix, mixture
from omnizoo.kernels.fusing import FusedExperts, SharedExpert
from omnizoo.layers import Linear, StackedLinear, Weights
from omnizoo.types import CheckpointError


class UnsummedCut(Cut):
    """A cut by inputs whose products stay each rank's own, because the block adds up the ranks' results itself."""


class _Routed:
    """One layer's experts, as the base model or one adapter has them."""

    def __init__(self, block: "Experts", weights: Weights, hidden_size: int) -> None:
        mlps = [_mlp(weights / index, hidden_size, block.width) for index in range(block.num_experts)]
        self._kernels = weights.kernels
        self._adapted = {linear.matrix: linear for mlp in mlps for linear in mlp if linear.updates}
        self.weights = ExpertWeights(
            gate_up=tuple(gate_up.matrix for gate_up, _ in mlps),
            down=tuple(down.matrix for _, down in mlps),
            activation=block.activation,
            num_taken=block.num_taken,
            renormalizes=block.renormalizes,
        )
        types = {(gate_up.matrix.data.dtype, down.matrix.data.dtype) for gate_up, down in mlps}
        self.suits_kernels = not self._adapted and len(types) == 1
        """Kernels know nothing of updates, and take experts that are all stored alike."""

    def __call__(self, x: Tensor, scores: Tensor) -> Tensor:
        if self.suits_kernels:
            return self._kernels.mix_experts(x, scores, self.weights)
        return mixture.run(cast(Kernels, self), x, scores, self.weights)  # it needs only the two operations below

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self._adapted[matrix](x) if matrix in self._adapted else self._kernels.linear(x, matrix)

    def gated_activation(self, x: Tensor, activation: Activation) -> Tensor:
        return self._kernels.gated_activation(x, activation)

    def is_same_as(self, other: Self) -> bool:
        own, its = self.weights, other.weights
        return not (self._adapted or other._adapted) and (own.gate_up, own.down) == (its.gate_up, its.down)


@dataclass(frozen=True, kw_only=True)
class Experts(Branch):
    num_experts: int
    num_taken: int
    """By each token: those with the router's highest scores, weighted by the softmax of all scores."""
    width: int
    renormalizes: bool = True
    """Whether the weights of those taken are scaled to sum to 1."""
    shared_width: int = 0
    """Of an expert that every token takes, weighted by the sigmoid of its own gate. 0: there is none."""
    activation: Activation = "silu"
    name: str = "mlp"
    """Holds the router `gate`, `experts` (one by one or fused), `shared_expert` and `shared_expert_gate`."""

    def __post_init__(self) -> None:
        if not 0 < self.num_taken <= self.num_experts:
            raise CheckpointError(f"A token cannot take {self.num_taken} of {self.num_experts} experts.")

    def load(self, weights: Weights, hidden_size: int) -> Modules:
        own = weights / self.name
        modules = {
            **super().load(weights, hidden_size),
            # A small error in a score can give a token another expert.
            "router": StackedLinear(own, hidden_size, {"gate": self.num_experts}, quantizable=False),
            "routed": [_Routed(self, own / "experts", hidden_size)],
        }
        if self.shared_width:
            modules["gate_up"], modules["down"] = _mlp(own / "shared_expert", hidden_size, self.shared_width)
            modules["gate"] = StackedLinear(own, hidden_size, {"shared_expert_gate": 1}, quantizable=False)
        return modules

    def run(self, modules: Sequence[Modules], x: Tensor, step: Step, cache: Cache) -> Tensor:
        routed = [routed for own in modules for routed in own["routed"]]
        by_rows = mixed(modules, [group.tokens for group in step.groups])
        return self.forward({**by_rows, "routed": routed}, x, step, cache)

    def branch(self, modules: Modules, x: Tensor, step: Step, cache: Cache) -> Tensor:
        scores, (first, *others) = modules["router"](x), modules["routed"]
        if all(map(first.is_same_as, others)):  # an expert is then read once for all adapters
            y: Tensor = first(x, scores)
        else:
            turns = zip(modules["routed"], step.groups, strict=True)
            y = torch.cat([routed(x[group.tokens], scores[group.tokens]) for routed, group in turns])
        if self.shared_width:
            shared = modules["down"](step.kernels.gated_activation(modules["gate_up"](x), self.activation))
            y += step.kernels.sigmoid_gate(shared, modules["gate"](x))
        if sum_over_ranks := getattr(step.kernels, "sum_over_ranks_", None):  # see `UnsummedCut`
            y = sum_over_ranks(y)
        return y

    def working_values(self, native: bool) -> int:
        # Native kernels take a bounded number of rows at a time, and an adapter's experts run one after another.
        widths = 3 if native else max(2 * self.num_taken, 4)
        return 6 * self.num_experts + widths * self.width + (3 if native else 4) * self.shared_width

    @property
    def stream_copies(self) -> int:
        """A result from each expert that is taken, their sum, and the shared expert's."""
        return self.num_taken + 3

    def shard(self, rank: int, size: int) -> tuple[Self, Mapping[str, Cut]]:
        """Every rank has some channels of every expert, so the work is even whichever experts are taken."""
        channels, shared = (share_of(width, rank, size) for width in (self.width, self.shared_width))
        sections = {f"experts.{index}": (self.width, channels) for index in range(self.num_experts)}
        if self.shared_width:
            sections["shared_expert"] = (self.shared_width, shared)
        cuts: dict[str, Cut] = {}
        for mlp, section in sections.items():
            cuts[f"{self.name}.{mlp}.gate_proj"] = cuts[f"{self.name}.{mlp}.up_proj"] = Cut(0, [section])
            cuts[f"{self.name}.{mlp}.down_proj"] = UnsummedCut(1, [section])
        return replace(self, width=len(channels), shared_width=self.shared_width and len(shared)), cuts

    def indivisible(self, size: int) -> str | None:
        narrowest = min(self.width, self.shared_width or self.width)
        return f"experts of width {narrowest}" if size > narrowest else None

    def fused(self, modules: Modules) -> FusedExperts | None:
        (routed,), shared = modules["routed"], None
        if not routed.suits_kernels:
            return None
        if self.shared_width:
            shared = SharedExpert(**{name: projection(modules[name]) for name in ("gate_up", "down", "gate")})
        router = projection(modules["router"])
        return FusedExperts(**self._fused_fields(modules), router=router, experts=routed.weights, shared=shared)


def _mlp(weights: Weights, hidden_size: int, width: int) -> tuple[StackedLinear, StackedLinear]:
    gate_up = StackedLinear(weights, hidden_size, {"gate_proj": width, "up_proj": width})
    return gate_up, Linear(weights / "down_proj", width, hidden_size, bias=False)
