"""The mixture's feed-forward part: a dense MLP and experts side by side, each between norms of its own."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from omnizoo.layers import RMSNorm, StackedLinear, Weights
from omnizoo.plugin import Cache, Cut, GatedMLP, Modules, StackedExperts, Step

_NORMS = {
    "after_dense": "post_feedforward_layernorm_1",
    "before_experts": "pre_feedforward_layernorm_2",
    "after_experts": "post_feedforward_layernorm_2",
}


@dataclass(frozen=True, kw_only=True)
class MLPAndExperts(GatedMLP):
    experts: StackedExperts

    def load(self, weights: Weights, hidden_size: int) -> Modules:
        router, count = weights / "router", self.experts.num_experts
        scales = router.tensor("per_expert_scale", count, dtype=torch.float32)
        return {
            **super().load(weights, hidden_size),
            **{key: RMSNorm(weights / name, hidden_size, self.norm.eps) for key, name in _NORMS.items()},
            "router_scale": router.tensor("scale", hidden_size),
            # A small error in a score can give a token another expert.
            "router": StackedLinear(router, hidden_size, {"proj": count}, quantizable=False),
            "experts": self.experts.load(weights, hidden_size, scales),
        }

    def forward(self, modules: Modules, x: Tensor, step: Step, cache: Cache) -> Tensor:
        y = modules["after_dense"](self.branch(modules, modules["norm"](x), step, cache))
        normed = step.kernels.rms_norm(x, modules["router_scale"], self.norm.eps)
        scores = modules["router"](normed.mul_(x.shape[1] ** -0.5))
        y += modules["after_experts"](modules["experts"](modules["before_experts"](x), scores))
        return x.add_(modules["post_norm"](y))

    def working_values(self, native: bool) -> int:
        return max(super().working_values(native), self.experts.working_values(native))

    @property
    def stream_copies(self) -> int:
        return self.experts.stream_copies + 2

    def shard(self, rank: int, size: int) -> tuple[Self, Mapping[str, Cut]]:
        (own, cuts), (experts, their_cuts) = super().shard(rank, size), self.experts.shard(rank, size)
        return replace(own, experts=experts), {**cuts, **their_cuts}

    def indivisible(self, size: int) -> str | None:
        return super().indivisible(size) or self.experts.indivisible(size)
