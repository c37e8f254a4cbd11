"""The gated delta net: a recurrent mixer, each of whose heads keeps a matrix that maps keys to values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from omnizoo.blocks.adapters import Modules, mixed
from omnizoo.blocks.block import Cut, Recurrent, Step, section_of, share_of
from omnizoo.blocks.branch import Branch, projection
from omnizoo.kernels import Cache, DeltaRule
from omnizoo.kernels.fusing import FusedDeltaNet
from omnizoo.layers import Linear, StackedLinear, Weights
from omnizoo.types import CheckpointError


@dataclass(frozen=True, kw_only=True)
class GatedDeltaNet(Branch):
    num_key_heads: int
    num_value_heads: int
    key_size: int
    value_size: int
    num_taps: int
    """Of the causal convolution over queries, keys and values."""
    name: str = "linear_attn"
    """Holds `in_proj_qkv`, `_z`, `_b` and `_a`, `conv1d`, `A_log`, `dt_bias`, `norm` and `out_proj`."""

    def __post_init__(self) -> None:
        if self.num_value_heads % self.num_key_heads:
            raise CheckpointError(f"{self.num_value_heads} value heads cannot share {self.num_key_heads} key heads.")

    def load(self, weights: Weights, hidden_size: int) -> Modules:
        own, heads, exact = weights / self.name, self.num_value_heads, torch.float32
        taps = own.tensor("conv1d.weight", self._num_channels, 1, self.num_taps, dtype=exact)
        rule = DeltaRule(
            num_key_heads=self.num_key_heads,
            num_value_heads=heads,
            key_size=self.key_size,
            value_size=self.value_size,
            convolution=taps[:, 0].T.contiguous(),
            decay_rates=own.tensor("A_log", heads, dtype=exact).exp(),
            decay_biases=own.tensor("dt_bias", heads, dtype=exact),
            norm=own.tensor("norm.weight", self.value_size, dtype=exact),
            norm_eps=self.norm.eps,
        )
        return {
            **super().load(weights, hidden_size),
            "inputs": StackedLinear(own, hidden_size, {"in_proj_qkv": self._num_channels, "in_proj_z": self._width}),
            # An error in a decay compounds over the whole sequence.
            "gates": StackedLinear(own, hidden_size, {"in_proj_b": heads, "in_proj_a": heads}, quantizable=False),
            "rules": [rule],
            "output": Linear(own / "out_proj", self._width, hidden_size, bias=False),
        }

    def run(self, modules: Sequence[Modules], x: Tensor, step: Step, cache: Cache) -> Tensor:
        rules = [rule for own in modules for rule in own["rules"]]
        return self.forward({**mixed(modules, [group.tokens for group in step.groups]), "rules": rules}, x, step, cache)

    def branch(self, modules: Modules, x: Tensor, step: Step, cache: Cache) -> Tensor:
        inputs, gates, rules = modules["inputs"](x), modules["gates"](x), modules["rules"]
        run = step.kernels.gated_delta_rule
        if len(rules) == 1:
            y = run(inputs, gates, rules[0], step.batch, cache[0])
        else:  # an adapter may replace the rule's tensors
            turns = [(rule, g.tokens, step.part(g).batch) for rule, g in zip(rules, step.groups, strict=True)]
            y = torch.cat([run(inputs[own], gates[own], rule, batch, cache[0]) for rule, own, batch in turns])
        output: Tensor = modules["output"](y)
        return output

    @property
    def states(self) -> Sequence[Recurrent]:
        return [Recurrent(self._width * self.key_size + (self.num_taps - 1) * self._num_channels)]

    def working_values(self, native: bool) -> int:
        return (2 if native else 2 * self.num_taps + 4) * (self._num_channels + self._width)

    def shard(self, rank: int, size: int) -> tuple[Self, Mapping[str, Cut]]:
        key_heads, heads = (share_of(count, rank, size) for count in (self.num_key_heads, self.num_value_heads))
        keys = section_of(self.num_key_heads, key_heads, self.key_size)
        values = section_of(self.num_value_heads, heads, self.value_size)
        cuts = {
            **dict.fromkeys(("in_proj_qkv", "conv1d"), Cut(0, [keys, keys, values])),
            **dict.fromkeys(("in_proj_b", "in_proj_a", "A_log", "dt_bias"), Cut(0, [(self.num_value_heads, heads)])),
            "in_proj_z": Cut(0, [values]),
            "out_proj": Cut(1, [values]),
        }
        own = replace(self, num_key_heads=len(key_heads), num_value_heads=len(heads))
        return own, {f"{self.name}.{module}": cut for module, cut in cuts.items()}

    def indivisible(self, size: int) -> str | None:
        if self.num_value_heads % size or (self.num_key_heads % size and size % self.num_key_heads):
            return f"delta net of {self.num_value_heads} value heads and {self.num_key_heads} key heads"
        return None

    def fused(self, modules: Modules) -> FusedDeltaNet:
        inputs, gates, output = (projection(modules[name]) for name in ("inputs", "gates", "output"))
        (rule,) = modules["rules"]
        return FusedDeltaNet(**self._fused_fields(modules), inputs=inputs, gates=gates, rule=rule, output=output)

    @property
    def _width(self) -> int:
        return self.num_value_heads * self.value_size

    @property
    def _num_channels(self) -> int:
        return 2 * self.num_key_heads * self.key_size + self._width
