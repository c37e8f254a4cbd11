"""Attention by a rule that crosses, against its definition. What may not be read holds NaN."""

import random

import pytest
import torch

from omnizoo.kernels import PAGE_SIZE, AttentionRule, PagedBatch

from .helpers import assert_close

ACROSS = AttentionRule(crosses=True)


def attend_across(kernels, queries, items, put=torch.clone):
    """Each sequence's queries, to the keys and values of its item. The sequences' own pages lie outside this cache."""
    width = max(-(-len(keys) // PAGE_SIZE) for keys, _ in items)
    table = torch.arange(len(items) * width).flip(0).view(-1, width)
    cache = kernels.allocate_cache(1, table.numel(), *items[0][0].shape[1:], kernels.dtype)[0].fill_(torch.nan)
    for pages, (keys, values) in zip(table, items, strict=True):
        rows = torch.arange(len(keys))
        slots = pages[rows // PAGE_SIZE] * PAGE_SIZE + rows % PAGE_SIZE
        kernels.write_cache(put(keys), put(values), slots.to(kernels.device, torch.int32), cache)
    counts = torch.tensor([0, *map(len, queries)])
    fields = {"query_starts": counts.cumsum(0), "lengths": counts[1:] + 7, "page_table": table + 1000}
    fields |= {"slots": torch.arange(counts.sum()) + 10**5}
    fields |= {"cross_page_table": table, "cross_lengths": torch.tensor([len(keys) for keys, _ in items])}
    batch = PagedBatch(**{name: x.to(kernels.device, torch.int32) for name, x in fields.items()})
    return kernels.masked_attention(put(torch.cat(queries)), None, None, batch, cache, ACROSS)


def by_definition(queries, keys, values):
    keys, values = (x.double().repeat_interleave(queries.shape[1] // x.shape[1], 1) for x in (keys, values))
    weights = (torch.einsum("qhd,khd->hqk", queries.double(), keys) * queries.shape[2] ** -0.5).softmax(2)
    return torch.einsum("hqk,khd->qhd", weights, values).flatten(1).float()


@pytest.mark.parametrize("seed", range(6))
def test_every_query_sees_all_of_its_item_whatever_it_is_fed_with(kernels, reference, seed):
    choose = random.Random(seed).choice
    kv_heads, group, size = choose([1, 3]), choose([1, 2]), choose([5, 64, 72])
    queries = [torch.randn(count, kv_heads * group, size) for count in (1, choose([2, 40]), choose([1, 130]))]
    items = [torch.randn(2, choose([1, 16, 37, 300]), kv_heads, size) for _ in queries]
    wanted = torch.cat([by_definition(own, *item) for own, item in zip(queries, items, strict=True)])
    together = attend_across(kernels, queries, items)
    assert_close(together, wanted)
    assert_close(attend_across(reference, queries, items), wanted)
    assert torch.equal(attend_across(kernels, [queries[-1][-1:]], items[-1:]), together[-1:])


def test_mistakes_are_refused(kernels):
    keys, cache = torch.zeros(1, 1, 8), kernels.allocate_cache(1, 1, 1, 8, torch.float32)[0]
    with pytest.raises(ValueError, match="slots must lie inside"):
        kernels.write_cache(keys, keys, torch.tensor([PAGE_SIZE], dtype=torch.int32), cache)
    own = {"query_starts": [0, 1], "lengths": [1], "page_table": [[0]], "slots": [0]}
    for given, fields, complaint in [
        (None, {}, "needs cross_page_table"),
        (None, {"cross_page_table": [[1]], "cross_lengths": [1]}, "inside the cache"),
        (None, {"cross_page_table": [[0]], "cross_lengths": [0]}, "above 0"),
        (None, {"cross_page_table": [[0]], "cross_lengths": [17]}, "a page for every token"),
        (keys, {"cross_page_table": [[0]], "cross_lengths": [1]}, "takes no keys"),
    ]:
        batch = PagedBatch(**{name: torch.tensor(x, dtype=torch.int32) for name, x in (own | fields).items()})
        with pytest.raises(ValueError, match=complaint):
            kernels.masked_attention(keys, given, given, batch, cache, ACROSS)
