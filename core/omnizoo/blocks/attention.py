"""Self-attention, with grouped KV heads and rotary positions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from omnizoo.blocks.adapters import Modules
from omnizoo.blocks.block import CAUSAL, Cut, KeysAndValues, Step, section_of, share_of
from omnizoo.blocks.branch import Branch, cut_stacked, projection, stacked
from omnizoo.blocks.rotary import Rotary
from omnizoo.kernels import AttentionRule, Cache
from omnizoo.kernels.fusing import FusedAttention
from omnizoo.layers import Linear, Weights
from omnizoo.types import CheckpointError


@dataclass(frozen=True, kw_only=True)
class Attention(Branch):
    num_heads: int
    num_kv_heads: int
    head_size: int
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    """Three modules, or one fused: all query heads, all key heads, all value heads."""
    output: str = "self_attn.o_proj"
    qkv_bias: bool = False
    key_bias: bool = True
    """If false, `qkv_bias` leaves out the keys, which then need a module of their own."""
    output_bias: bool = False
    head_norms: tuple[str, str] | None = None
    """The norms, of the same kind as `norm`, that each query head and each key head passes before it rotates."""
    output_gate: bool = False
    """Each query head's rows are followed by as many of a gate, whose sigmoid multiplies that head's output."""
    rule: AttentionRule = CAUSAL
    rotary: Rotary | None = None
    """In place of the spec's. With no frequencies, nothing rotates."""
    shares_layer: int | None = None
    """The earlier layer whose keys and values it reads. Of `qkv` and `head_norms`, it then has only the first."""

    def __post_init__(self) -> None:
        if self.num_heads % self.num_kv_heads:
            raise CheckpointError(f"{self.num_heads} attention heads cannot share {self.num_kv_heads} KV heads evenly.")
        for name in ("scale", "soft_cap", "window"):
            if (value := getattr(self.rule, name)) is not None and not value > 0:
                raise CheckpointError(f"Attention's {name} must be above 0 or None, but is {value}.")
        if self.rule.crosses:
            raise CheckpointError("Attention's rule cannot cross. Use CrossAttention.")
        if self.qkv_bias and not self.key_bias and len(self.qkv) == 1:
            raise CheckpointError(f"{self.qkv[0]} has one bias for all, so key_bias cannot be false.")

    @property
    def num_projections(self) -> int:
        """How many of the queries, the keys and the values, in that order, `qkv` yields."""
        return 3 if self.shares_layer is None else 1

    def load(self, weights: Weights, hidden_size: int) -> Modules:
        queries, keys = self.num_heads * self.head_size, self.num_kv_heads * self.head_size
        count = self.num_projections
        widths = [queries * self._query_parts, keys, keys][:count]
        unbiased = () if self.key_bias else self.qkv[1:2]
        shared_values = keys if count == 3 and self.num_kv_heads < self.num_heads else 0
        head_norms = zip(("query_norm", "key_norm")[:count], self.head_norms or (), strict=False)
        return {
            **super().load(weights, hidden_size),
            "qkv": stacked(weights, hidden_size, self.qkv[:count], widths, self.qkv_bias, unbiased, shared_values),
            "output": Linear(weights / self.output, queries, hidden_size, bias=self.output_bias),
            **{key: replace(self.norm, name=name).load(weights, self.head_size) for key, name in head_norms},
        }

    def branch(self, modules: Modules, x: Tensor, step: Step, cache: Cache) -> Tensor:
        projected = modules["qkv"](x).view(len(x), -1, self.head_size)
        if self.output_gate:
            paired, others = projected.tensor_split([2 * self.num_heads], dim=1)
            projected, gate = torch.cat([paired[:, ::2], others], dim=1), paired[:, 1::2].flatten(1)
        queries, keys, values = self.heads(modules, projected, step)
        rotation = step.rotation_of(self.rotary)
        for heads, norm in ((queries, "query_norm"), (keys, "key_norm")):
            if heads is not None and self.head_norms:
                heads[:] = modules[norm](heads.flatten(0, 1)).view_as(heads)
            if heads is not None and rotation.cos.shape[1]:
                step.kernels.rotate_(heads, rotation)
        attended = step.attend(queries, keys, values, cache[0], self.rule)
        y: Tensor = modules["output"](step.kernels.sigmoid_gate(attended, gate) if self.output_gate else attended)
        return y

    def heads(self, modules: Modules, projected: Tensor, step: Step) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Queries, keys and values, from `[tokens, all heads, head_size]`. The first two are then changed in place."""
        if self.shares_layer is not None:
            return projected, None, None
        queries, keys, values = projected.tensor_split([self.num_heads, self.num_heads + self.num_kv_heads], dim=1)
        return queries, keys, values

    @property
    def attended(self) -> KeysAndValues:
        """What it reads, whether its own or shared."""
        return KeysAndValues(self.num_kv_heads, self.head_size, self.rule.window)

    @property
    def states(self) -> Sequence[KeysAndValues]:
        return [self.attended] if self.shares_layer is None else []

    @property
    def borrows_from(self) -> int | None:
        return self.shares_layer

    @property
    def rotaries(self) -> Sequence[Rotary]:
        return [self.rotary] if self.rotary else []

    @property
    def sees_ahead(self) -> bool:
        return self.rule.sees_ahead

    def working_values(self, native: bool) -> int:
        copies = 1 + 2 * bool(self.head_norms) + 3 * self.output_gate
        return copies * (self.num_heads + 2 * self.num_kv_heads) * self.head_size

    def shard(self, rank: int, size: int) -> tuple[Self, Mapping[str, Cut]]:
        heads, kv_heads = (share_of(count, rank, size) for count in (self.num_heads, self.num_kv_heads))
        queries = section_of(self.num_heads, heads, self.head_size * self._query_parts)
        keys = section_of(self.num_kv_heads, kv_heads, self.head_size)
        attended = section_of(self.num_heads, heads, self.head_size)
        count = self.num_projections
        cuts = {**cut_stacked(self.qkv[:count], [queries, keys, keys][:count]), self.output: Cut(1, [attended])}
        return replace(self, num_heads=len(heads), num_kv_heads=len(kv_heads)), cuts

    def indivisible(self, size: int) -> str | None:
        if self.num_heads % size or (self.num_kv_heads % size and size % self.num_kv_heads):
            return f"{self.num_heads} attention heads and {self.num_kv_heads} KV heads"
        return None

    def fused(self, modules: Modules) -> FusedAttention | None:
        if self.shares_layer is not None or (self.head_norms and self.norm.centered):
            return None
        return FusedAttention(
            **self._fused_fields(modules),
            qkv=projection(modules["qkv"]),
            output=projection(modules["output"]),
            num_heads=self.num_heads,
            num_kv_heads=self.num_kv_heads,
            head_size=self.head_size,
            head_norms=(modules["query_norm"].weight, modules["key_norm"].weight) if self.head_norms else None,
            output_gate=self.output_gate,
            rule=self.rule,
        )

    @property
    def _query_parts(self) -> int:
        return 1 + self.output_gate
