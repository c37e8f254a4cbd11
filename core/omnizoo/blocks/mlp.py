"""The feed-forward part, gated or plain."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from omnizoo.blocks.adapters import Modules
from omnizoo.blocks.block import Cut, Step, share_of
from omnizoo.blocks.branch import Branch, cut_stacked, projection, stacked
from omnizoo.kernels import Activation, Cache
from omnizoo.kernels.fusing import FusedGatedMLP, FusedPlainMLP
from omnizoo.layers import Linear, StackedLinear, Weights


@dataclass(frozen=True, kw_only=True)
class GatedMLP(Branch):
    """`down(activation(gate(x)) * up(x))`"""

    width: int
    activation: Activation = "silu"
    gate_up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    """Two modules, or one fused with the gate first."""
    down: str = "mlp.down_proj"
    bias: bool = False

    def load(self, weights: Weights, hidden_size: int) -> Modules:
        biased = [self.down] * self.bias
        return {
            **super().load(weights, hidden_size),
            "gate_up": stacked(weights, hidden_size, self.gate_up, [self.width] * 2, self.bias),
            "down": StackedLinear(weights, self.width, {self.down: hidden_size}, biased=biased, has_spikes=True),
        }

    def branch(self, modules: Modules, x: Tensor, step: Step, cache: Cache) -> Tensor:
        y: Tensor = modules["down"](step.kernels.gated_activation(modules["gate_up"](x), self.activation))
        return y

    def working_values(self, native: bool) -> int:
        return (3 if native else 4) * self.width

    def shard(self, rank: int, size: int) -> tuple[Self, Mapping[str, Cut]]:
        section = (self.width, channels := share_of(self.width, rank, size))
        cuts = {**cut_stacked(self.gate_up, [section, section]), self.down: Cut(1, [section])}
        return replace(self, width=len(channels)), cuts

    def indivisible(self, size: int) -> str | None:
        return f"MLP of width {self.width}" if size > self.width else None

    def fused(self, modules: Modules) -> FusedGatedMLP:
        gate_up, down = projection(modules["gate_up"]), projection(modules["down"])
        return FusedGatedMLP(**self._fused_fields(modules), gate_up=gate_up, down=down, activation=self.activation)


@dataclass(frozen=True, kw_only=True)
class PlainMLP(Branch):
    """`down(activation(up(x)))`"""

    width: int
    activation: Activation = "gelu"
    up: str = "mlp.fc1"
    down: str = "mlp.fc2"
    bias: bool = False

    def load(self, weights: Weights, hidden_size: int) -> Modules:
        return {
            **super().load(weights, hidden_size),
            "up": Linear(weights / self.up, hidden_size, self.width, bias=self.bias),
            "down": Linear(weights / self.down, self.width, hidden_size, bias=self.bias),
        }

    def branch(self, modules: Modules, x: Tensor, step: Step, cache: Cache) -> Tensor:
        y: Tensor = modules["down"](step.kernels.activation(modules["up"](x), self.activation))
        return y

    def working_values(self, native: bool) -> int:
        return (2 if native else 3) * self.width

    def shard(self, rank: int, size: int) -> tuple[Self, Mapping[str, Cut]]:
        section = (self.width, channels := share_of(self.width, rank, size))
        return replace(self, width=len(channels)), {self.up: Cut(0, [section]), self.down: Cut(1, [section])}

    def indivisible(self, size: int) -> str | None:
        return f"MLP of width {self.width}" if size > self.width else None

    def fused(self, modules: Modules) -> FusedPlainMLP:
        up, down = projection(modules["up"]), projection(modules["down"])
        return FusedPlainMLP(**self._fused_fields(modules), up=up, down=down, activation=self.activation)
