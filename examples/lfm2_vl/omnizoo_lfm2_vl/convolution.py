"""LFM2's own mixer: a causal convolution over a few tokens, between two gates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch
from torch import Tensor

from omnizoo.layers import Linear, Weights
from omnizoo.plugin import Branch, Cache, Cut, Modules, Recurrent, Step


def convolve(taps: Tensor, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """`x` is `[sequences, tokens, width]`. The state is the rows of the tokens just before."""
    sequences, tokens, width = x.shape
    seen = torch.cat([state.view(sequences, -1, width), x], dim=1)
    y = torch.zeros_like(x)
    for index, tap in enumerate(taps[:, 0].T):
        y += tap * seen[:, index : index + tokens]
    return y, seen[:, tokens:]


@dataclass(frozen=True, kw_only=True)
class ShortConvolution(Branch):
    width: int
    num_taps: int

    def load(self, weights: Weights, hidden_size: int) -> Modules:
        return {
            **super().load(weights, hidden_size),
            "input": Linear(weights / "conv.in_proj", hidden_size, 3 * self.width, bias=False),
            "taps": weights.tensor("conv.conv.weight", self.width, 1, self.num_taps),
            "output": Linear(weights / "conv.out_proj", self.width, hidden_size, bias=False),
        }

    def branch(self, modules: Modules, x: Tensor, step: Step, cache: Cache) -> Tensor:
        input_gate, output_gate, values = modules["input"](x).chunk(3, dim=1)
        mixed = step.scan(partial(convolve, modules["taps"]), input_gate * values, cache[0])
        y: Tensor = modules["output"](output_gate * mixed)
        return y

    @property
    def states(self) -> Sequence[Recurrent]:
        return [Recurrent((self.num_taps - 1) * self.width)]

    def working_values(self, native: bool) -> int:
        return 14 * self.width  # four rows, and five more in float32

    def shard(self, rank: int, size: int) -> tuple[Self, Mapping[str, Cut]]:
        channels = range(self.width * rank // size, self.width * (rank + 1) // size)
        own = [(self.width, channels)]
        cuts = {"conv.in_proj": Cut(0, 3 * own), "conv.conv": Cut(0, own), "conv.out_proj": Cut(1, own)}
        return replace(self, width=len(channels)), cuts
