"""Attention over the paged cache by any rule, in plain PyTorch."""

from itertools import pairwise
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from omnizoo.kernels.interface import AttentionRule, PagedBatch

_PAGE_SIZE = 16
_SCORES_AT_ONCE = 1 << 22


def run(
    queries: Tensor, keys: Tensor | None, values: Tensor | None, batch: "PagedBatch", cache: Tensor, rule: "AttentionRule"
) -> Tensor:
    table, slots = batch.page_table, batch.slots
    if rule.window and batch.window_page_table is not None and batch.window_slots is not None:
        table, slots = batch.window_page_table, batch.window_slots
    stored = cache.view(2, -1, cache.shape[2], queries.shape[2])  # [key or value, slot, kv_heads, head_size]
    if keys is not None and values is not None:
        stored[:, slots] = torch.stack([keys, values]).to(cache.dtype)
    result = queries.new_empty(queries.shape)
    for pages, length, (start, stop) in zip(table, batch.lengths.tolist(), pairwise(batch.query_starts.tolist()), strict=True):
        first = length - (stop - start)
        tokens = torch.arange(max(first + 1 - rule.window, 0) if rule.window else 0, length, device=queries.device)
        seen = stored[:, pages[tokens // _PAGE_SIZE] * _PAGE_SIZE + tokens % _PAGE_SIZE].float()
        for rows in torch.arange(start, stop, device=queries.device).split(max(_SCORES_AT_ONCE // (len(tokens) * queries.shape[1]), 1)):
            own = (rows + (first - start))[:, None]
            mask = tokens < (batch.horizons[rows, None] if rule.sees_ahead and batch.horizons is not None else own + 1)
            if rule.window:
                mask &= own - tokens < rule.window
            result[rows] = _attend(queries[rows].float(), seen[0], seen[1], mask, rule).to(result.dtype)
    return result.flatten(1)


def _attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, rule: "AttentionRule") -> Tensor:
    scale = queries.shape[2] ** -0.5 if rule.scale is None else rule.scale
    scores = torch.einsum("qhgd,khd->hgqk", queries.unflatten(1, (keys.shape[1], -1)), keys) * scale
    if rule.soft_cap:
        scores = rule.soft_cap * torch.tanh(scores / rule.soft_cap)
    return torch.einsum("hgqk,khd->qhgd", scores.masked_fill_(~mask, -torch.inf).softmax(-1), values).flatten(1, 2)
