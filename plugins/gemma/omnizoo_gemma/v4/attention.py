"""The core's attention, with normalised values that may come from the keys' projection."""

from dataclasses import dataclass

from torch import Tensor

from omnizoo.layers import Weights
from omnizoo.plugin import Attention, Modules, Step
from omnizoo_gemma.v4.layers import UnitNorm


@dataclass(frozen=True, kw_only=True)
class NormedAttention(Attention):
    keys_give_values: bool = False
    """There is no `v_proj`: the values are the keys before their norm and their rotation."""

    @property
    def num_projections(self) -> int:
        return min(super().num_projections, 2 if self.keys_give_values else 3)

    def load(self, weights: Weights, hidden_size: int) -> Modules:
        return {**super().load(weights, hidden_size), "value_norm": UnitNorm(weights, self.head_size, self.norm.eps)}

    def heads(self, modules: Modules, projected: Tensor, step: Step) -> tuple[Tensor, Tensor | None, Tensor | None]:
        queries, keys, values = super().heads(modules, projected, step)
        if keys is None or values is None:
            return queries, None, None
        source = keys if self.keys_give_values else values
        return queries, keys, modules["value_norm"](source.flatten(0, 1)).view_as(source)
