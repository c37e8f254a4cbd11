"""Causal self-attention, with grouped KV heads and rotary positions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from omnizoo.blocks.adapters import Modules
from omnizoo.blocks.block import Cut, KeysAndValues, Step, share_of
from omnizoo.blocks.branch import Branch, cut_stacked, projection, stacked
from omnizoo.kernels import Cache
from omnizoo.kernels.fusing import FusedAttention
from omnizoo.layers import Linear, RMSNorm, Weights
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
    output_bias: bool = False
    head_norms: tuple[str, str] | None = None
    """The RMSNorms that each query head and each key head passes before it rotates."""

    def __post_init__(self) -> None:
        if self.num_heads % self.num_kv_heads:
            raise CheckpointError(f"{self.num_heads} attention heads cannot share {self.num_kv_heads} KV heads evenly.")

    def load(self, weights: Weights, hidden_size: int) -> Modules:
        queries, keys = self.num_heads * self.head_size, self.num_kv_heads * self.head_size
        head_norms = zip(("query_norm", "key_norm"), self.head_norms or (), strict=False)
        return {
            **super().load(weights, hidden_size),
            "qkv": stacked(weights, hidden_size, self.qkv, [queries, keys, keys], self.qkv_bias),
            "output": Linear(weights / self.output, queries, hidden_size, bias=self.output_bias),
            **{key: RMSNorm(weights / name, self.head_size, self.norm.eps) for key, name in head_norms},
        }

    def branch(self, modules: Modules, x: Tensor, step: Step, cache: Cache) -> Tensor:
        heads = modules["qkv"](x).view(len(x), -1, self.head_size)
        queries, keys, values = heads.split([self.num_heads, self.num_kv_heads, self.num_kv_heads], dim=1)
        if self.head_norms:
            queries[:] = modules["query_norm"](queries.flatten(0, 1)).view_as(queries)
            keys[:] = modules["key_norm"](keys.flatten(0, 1)).view_as(keys)
        step.kernels.rotate_(heads[:, : self.num_heads + self.num_kv_heads], step.rotation)
        y: Tensor = modules["output"](step.kernels.paged_attention(queries, keys, values, step.batch, cache[0]))
        return y

    @property
    def states(self) -> Sequence[KeysAndValues]:
        return [KeysAndValues(self.num_kv_heads, self.head_size)]

    def working_values(self, native: bool) -> int:
        return (3 if self.head_norms else 1) * (self.num_heads + 2 * self.num_kv_heads) * self.head_size

    def shard(self, rank: int, size: int) -> tuple[Self, Mapping[str, Cut]]:
        heads, kv_heads = (share_of(count, rank, size) for count in (self.num_heads, self.num_kv_heads))
        width = self.head_size
        queries = (self.num_heads * width, range(heads.start * width, heads.stop * width))
        keys = (self.num_kv_heads * width, range(kv_heads.start * width, kv_heads.stop * width))
        cuts = {**cut_stacked(self.qkv, [queries, keys, keys]), self.output: Cut(1, [queries])}
        return replace(self, num_heads=len(heads), num_kv_heads=len(kv_heads)), cuts

    def indivisible(self, size: int) -> str | None:
        if self.num_heads % size or (self.num_kv_heads % size and size % self.num_kv_heads):
            return f"{self.num_heads} attention heads and {self.num_kv_heads} KV heads"
        return None

    def fused(self, modules: Modules) -> FusedAttention:
        return FusedAttention(
            **self._fused_fields(modules),
            qkv=projection(modules["qkv"]),
            output=projection(modules["output"]),
            num_heads=self.num_heads,
            num_kv_heads=self.num_kv_heads,
            head_size=self.head_size,
            head_norms=(modules["query_norm"].weight, modules["key_norm"].weight) if self.head_norms else None,
        )
