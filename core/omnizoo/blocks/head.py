"""The last block: the final norm and the logits, for the tokens whose logits are wanted."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from torch import Tensor

from omnizoo.blocks.adapters import Modules, mixed
from omnizoo.blocks.block import DecoderBlock, Step
from omnizoo.blocks.branch import Norm, projection
from omnizoo.kernels import Cache
from omnizoo.kernels.fusing import FusedHead
from omnizoo.layers import Linear, Weights

Output: TypeAlias = tuple[Tensor | None, Tensor]
"""The final hidden states, where they are to be had, and the logits."""


@dataclass(frozen=True, kw_only=True)
class Head(DecoderBlock[Output]):
    norm: Norm
    name: str
    vocab_size: int

    def load(self, weights: Weights, hidden_size: int) -> Modules:
        return {
            "norm": self.norm.load(weights, hidden_size),
            "output": Linear(weights / self.name, hidden_size, self.vocab_size, bias=False),
        }

    def forward(self, modules: Modules, x: Tensor, step: Step, cache: Cache) -> Output:
        hidden = modules["norm"](x[step.output_rows])
        return hidden, modules["output"](hidden)

    def run(self, modules: Sequence[Modules], x: Tensor, step: Step, cache: Cache) -> Output:
        return self.forward(mixed(modules, [group.outputs for group in step.groups]), x, step, cache)

    def fused(self, modules: Modules) -> FusedHead:
        norm, output = modules["norm"], projection(modules["output"])
        bias = norm.bias if self.norm.centered else None
        return FusedHead(norm=norm.weight, norm_bias=bias, norm_eps=self.norm.eps, output=output)
