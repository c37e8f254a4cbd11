"""The two blocks in which a drafting head differs from a decoder of one layer."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from omnizoo.blocks.adapters import Modules
from omnizoo.blocks.attention import Attention
from omnizoo.blocks.block import Step
from omnizoo.blocks.branch import Norm, stacked
from omnizoo.blocks.embedding import Embedding
from omnizoo.kernels import Cache
from omnizoo.layers import Linear, Weights

HIDDEN = "hidden"
"""Under this name a head's step carries the hidden state that came before each token."""


@dataclass(frozen=True, kw_only=True)
class DraftEmbedding(Embedding):
    embedding_norm: Norm
    hidden_norm: Norm
    projection: str

    def load(self, weights: Weights, hidden_size: int) -> Modules:
        return {
            **super().load(weights, hidden_size),
            "embedding_norm": self.embedding_norm.load(weights, hidden_size),
            "hidden_norm": self.hidden_norm.load(weights, hidden_size),
            "projection": Linear(weights / self.projection, 2 * hidden_size, hidden_size, bias=False),
        }

    def forward(self, modules: Modules, x: Tensor, step: Step, cache: Cache) -> Tensor:
        embedded = modules["embedding_norm"](super().forward(modules, x, step, cache))
        y: Tensor = modules["projection"](torch.cat([embedded, modules["hidden_norm"](step.carried[HIDDEN])], dim=1))
        return y


@dataclass(frozen=True, kw_only=True)
class DraftAttention(Attention):
    """No layer lies above it, so of a token that drafts nothing it needs only the keys and values."""

    fused = Attention.fused

    @classmethod
    def of(cls, attention: Attention) -> Self:
        # With any rule but the default, a back end reads the cache in the order that `write_cache` has.
        rule = replace(attention.rule, scale=attention.rule.scale_for(attention.head_size))
        return cls(**vars(replace(attention, rule=rule)))

    def load(self, weights: Weights, hidden_size: int) -> Modules:
        modules, keys = super().load(weights, hidden_size), self.num_kv_heads * self.head_size
        if len(self.qkv) == 1:
            return {**modules, "kv": lambda x: modules["qkv"](x)[:, -2 * keys :]}
        unbiased = () if self.key_bias else self.qkv[1:2]
        return {**modules, "kv": stacked(weights, hidden_size, self.qkv[1:], [keys, keys], self.qkv_bias, unbiased)}

    def write(self, modules: Modules, x: Tensor, step: Step, cache: Cache) -> None:
        """Leave in the cache what `forward` would."""
        keys, values = modules["kv"](modules["norm"](x)).view(len(x), -1, self.head_size).chunk(2, dim=1)
        if self.head_norms:
            keys = modules["key_norm"](keys.flatten(0, 1)).view_as(keys)
        if (rotation := step.rotation_of(self.rotary)).cos.shape[1]:
            step.kernels.rotate_(keys, rotation)
        step.kernels.write_cache(keys, values, step.batch.slots, cache[0])
