"""Attention over the paged cache by any rule, in plain PyTorch: its definition, and what runs without a kernel."""

from itertools import pairwise
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from omnizoo.kernels.interface import AttentionRule, PagedBatch

_SCORES_AT_ONCE = 1 << 22


def write(keys: Tensor, values: Tensor, slots: Tensor, cache: Tensor) -> None:
    cache.view(2, -1, *keys.shape[1:])[:, slots] = torch.stack([keys, values]).to(cache.dtype)


def run(
    queries: Tensor,
    keys: Tensor | None,
    values: Tensor | None,
    batch: "PagedBatch",
    cache: Tensor,
    rule: "AttentionRule",
) -> Tensor:
    """The batch is already `under` the rule."""
    _, num_heads, head_size = queries.shape
    page_size = cache.shape[3] // head_size
    stored = cache.view(2, -1, cache.shape[2], head_size)  # [key or value, slot, kv_heads, head_size]
    if keys is not None and values is not None:
        write(keys, values, batch.slots, cache)
    result = queries.new_empty(queries.shape)
    spans = pairwise(batch.query_starts.tolist())
    for pages, length, (start, stop) in zip(batch.page_table, batch.lengths.tolist(), spans, strict=True):
        num_cached, window = length - (stop - start), rule.window or length
        tokens = torch.arange(max(num_cached + 1 - window, 0), length, device=queries.device)
        seen = stored[:, pages[tokens // page_size] * page_size + tokens % page_size].float()
        rows_at_once = max(_SCORES_AT_ONCE // (len(tokens) * num_heads), 1)
        for rows in torch.arange(start, stop, device=queries.device).split(rows_at_once):
            positions = rows[:, None] + (num_cached - start)
            horizons = positions + 1 if batch.horizons is None else batch.horizons[rows, None]
            mask = (tokens > positions - window) & ((tokens < horizons) | rule.crosses)
            result[rows] = _attend(queries[rows].float(), seen[0], seen[1], mask, rule).to(result.dtype)
    return result.flatten(1)


def _attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, rule: "AttentionRule") -> Tensor:
    groups = queries.unflatten(1, (keys.shape[1], -1))
    scores = torch.einsum("qhgd,khd->hgqk", groups, keys) * rule.scale_for(queries.shape[2])
    if rule.soft_cap:
        scores = rule.soft_cap * torch.tanh(scores / rule.soft_cap)
    return torch.einsum("hgqk,khd->qhgd", scores.masked_fill_(~mask, -torch.inf).softmax(-1), values).flatten(1, 2)
