"""A mixture of experts: gated MLPs of which a router gives each token a few, and perhaps one that all tokens take."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from torch import Tensor

from omnizoo.blocks.adapters import Modules
from omnizoo.blocks.block import Cut, Step, share_of
from omnizoo.blocks.branch import Branch, projection
from omnizoo.blocks.stacked_experts import StackedExperts, gated_mlp, summed_over_ranks, unsummed_cuts
from omnizoo.kernels import Activation, Cache
from omnizoo.kernels.fusing import FusedExperts, SharedExpert
from omnizoo.layers import StackedLinear, Weights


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
        _ = self._stacked  # which checks the numbers

    def load(self, weights: Weights, hidden_size: int) -> Modules:
        own = weights / self.name
        modules = {
            **super().load(weights, hidden_size),
            # A small error in a score can give a token another expert.
            "router": StackedLinear(own, hidden_size, {"gate": self.num_experts}, quantizable=False),
            "routed": self._stacked.load(weights, hidden_size),
        }
        if self.shared_width:
            shared = gated_mlp(own / "shared_expert", self._stacked.modules, hidden_size, self.shared_width)
            modules["gate_up"], modules["down"] = shared
            modules["gate"] = StackedLinear(own, hidden_size, {"shared_expert_gate": 1}, quantizable=False)
        return modules

    def branch(self, modules: Modules, x: Tensor, step: Step, cache: Cache) -> Tensor:
        y = modules["routed"](x, modules["router"](x))
        if self.shared_width:
            shared = modules["down"](step.kernels.gated_activation(modules["gate_up"](x), self.activation))
            y += step.kernels.sigmoid_gate(shared, modules["gate"](x))
        return summed_over_ranks(step.kernels, y)  # once, for both

    def working_values(self, native: bool) -> int:
        return self._stacked.working_values(native) + (3 if native else 4) * self.shared_width

    @property
    def stream_copies(self) -> int:
        return self._stacked.stream_copies + 1

    def shard(self, rank: int, size: int) -> tuple[Self, Mapping[str, Cut]]:
        (own, cuts), shared = self._stacked.shard(rank, size), share_of(self.shared_width, rank, size)
        if self.shared_width:
            cuts = {**cuts, **unsummed_cuts(f"{self.name}.shared_expert", own.modules, (self.shared_width, shared))}
        return replace(self, width=own.width, shared_width=self.shared_width and len(shared)), cuts

    def indivisible(self, size: int) -> str | None:
        narrowest = min(self.width, self.shared_width or self.width)
        return f"experts of width {narrowest}" if size > narrowest else None

    def fused(self, modules: Modules) -> FusedExperts | None:
        routed, shared = modules["routed"], None
        if not routed.suits_kernels:
            return None
        if self.shared_width:
            shared = SharedExpert(**{name: projection(modules[name]) for name in ("gate_up", "down", "gate")})
        router = projection(modules["router"])
        return FusedExperts(**self._fused_fields(modules), router=router, experts=routed.weights, shared=shared)

    @cached_property
    def _stacked(self) -> StackedExperts:
        return StackedExperts(
            name=f"{self.name}.experts",
            num_experts=self.num_experts,
            num_taken=self.num_taken,
            width=self.width,
            renormalizes=self.renormalizes,
            activation=self.activation,
        )
