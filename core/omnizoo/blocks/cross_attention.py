"""Attention from a sequence's tokens to the rows of its item, which take no place among them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from omnizoo.blocks.adapters import Modules
from omnizoo.blocks.block import CrossKeysAndValues, Cut, Step, section_of, share_of
from omnizoo.blocks.branch import Branch, cut_stacked, projection, stacked
from omnizoo.kernels import AttentionRule, Cache
from omnizoo.kernels.fusing import FusedCrossAttention
from omnizoo.layers import Linear, Weights
from omnizoo.types import CheckpointError

_RULE = AttentionRule(crosses=True)


@dataclass(frozen=True, kw_only=True)
class CrossAttention(Branch):
    """Every token sees all rows of the request's one item whose modality `is_cross_attended`. Nothing rotates."""

    num_heads: int
    num_kv_heads: int
    head_size: int
    qkv: tuple[str, str, str] = ("encoder_attn.q_proj", "encoder_attn.k_proj", "encoder_attn.v_proj")
    output: str = "encoder_attn.out_proj"
    qkv_bias: bool = False
    key_bias: bool = True
    """If false, `qkv_bias` leaves out the keys."""
    output_bias: bool = False

    def __post_init__(self) -> None:
        if self.num_heads % self.num_kv_heads:
            raise CheckpointError(f"{self.num_heads} attention heads cannot share {self.num_kv_heads} KV heads evenly.")

    def load(self, weights: Weights, hidden_size: int) -> Modules:
        queries, keys = self.num_heads * self.head_size, self.num_kv_heads * self.head_size
        unbiased = () if self.key_bias else self.qkv[1:2]
        return {
            **super().load(weights, hidden_size),
            "query": Linear(weights / self.qkv[0], hidden_size, queries, bias=self.qkv_bias),
            "key_value": stacked(weights, hidden_size, self.qkv[1:], [keys, keys], self.qkv_bias, unbiased),
            "output": Linear(weights / self.output, queries, hidden_size, bias=self.output_bias),
        }

    def keys_and_values(self, modules: Modules, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Each `[rows, kv_heads, head_size]`, from an item's `[rows, hidden]`. The core asks once, and caches them."""
        keys, values = modules["key_value"](rows).view(len(rows), -1, self.head_size).chunk(2, dim=1)
        return keys, values

    def branch(self, modules: Modules, x: Tensor, step: Step, cache: Cache) -> Tensor:
        queries = modules["query"](x).view(len(x), -1, self.head_size)
        y: Tensor = modules["output"](step.attend(queries, None, None, cache[0], _RULE))
        return y

    @property
    def states(self) -> Sequence[CrossKeysAndValues]:
        return [CrossKeysAndValues(self.num_kv_heads, self.head_size)]

    def working_values(self, native: bool) -> int:
        return 2 * self.num_heads * self.head_size

    def shard(self, rank: int, size: int) -> tuple[Self, Mapping[str, Cut]]:
        heads, kv_heads = (share_of(count, rank, size) for count in (self.num_heads, self.num_kv_heads))
        queries = section_of(self.num_heads, heads, self.head_size)
        keys = section_of(self.num_kv_heads, kv_heads, self.head_size)
        cuts = {**cut_stacked(self.qkv, [queries, keys, keys]), self.output: Cut(1, [queries])}
        return replace(self, num_heads=len(heads), num_kv_heads=len(kv_heads)), cuts

    def indivisible(self, size: int) -> str | None:
        if self.num_heads % size or (self.num_kv_heads % size and size % self.num_kv_heads):
            return f"{self.num_heads} heads and {self.num_kv_heads} KV heads of cross attention"
        return None

    def fused(self, modules: Modules) -> FusedCrossAttention:
        return FusedCrossAttention(
            **self._fused_fields(modules),
            query=projection(modules["query"]),
            output=projection(modules["output"]),
            num_heads=self.num_heads,
            num_kv_heads=self.num_kv_heads,
            head_size=self.head_size,
            rule=_RULE,
        )
