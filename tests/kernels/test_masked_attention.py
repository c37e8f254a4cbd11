"""Attention by a rule, against its definition for one query at a time. What may not be read holds NaN."""

import os
import random
from dataclasses import replace

import pytest
import torch

from omnizoo.kernels import PAGE_SIZE, AttentionRule

from .helpers import FORMATS, Sequences, assert_close, strided, with_horizons, with_window_pages

SEEDS = range(200 if os.environ.get("OMNIZOO_TEST_ALL_CASES") else 10)


def by_definition(queries, keys, values, rule, spans):
    """For a whole sequence, in float64."""
    keys, values = (x.double().repeat_interleave(queries.shape[1] // x.shape[1], 1) for x in (keys, values))
    results = []
    for i, query in enumerate(queries.double()):
        ahead = [stop for start, stop in spans if start <= i < stop and rule.sees_ahead]
        seen = slice(max(i + 1 - rule.window, 0) if rule.window else 0, max([i + 1, *ahead]))
        scores = (query * keys[seen]).sum(2, keepdim=True) * (rule.scale or query.shape[1] ** -0.5)
        if rule.soft_cap:
            scores = rule.soft_cap * torch.tanh(scores / rule.soft_cap)
        results.append((scores.softmax(0) * values[seen]).sum(0).flatten())
    return torch.stack(results).float()


def random_inputs(length, num_heads, num_kv_heads, head_size, dtype=torch.float32):
    keys, values = (strided(length, num_kv_heads, head_size) for _ in range(2))
    return strided(length, num_heads, head_size), keys.copy_(keys.to(dtype)), values.copy_(values.to(dtype))


def release_pages(batch, cache, window):
    """As the engine does: they are given as the cache's first page, which holds NaN, and go to others."""
    num_cached = batch.lengths - batch.query_starts.diff()
    is_released = (torch.arange(batch.page_table.shape[1]) + 1) * PAGE_SIZE <= (num_cached + 1 - window)[:, None]
    cache[:, batch.window_page_table[is_released]] = torch.nan
    return replace(batch, window_page_table=batch.window_page_table.masked_fill(is_released, 0))


def run_in_chunks(kernels, inputs, rule, spans, chunk_sizes, dtype=torch.float32):
    """The same sequence once for each chunk size, side by side in one batch. No chunk ends inside a span."""
    length, (_, num_kv_heads, head_size) = len(inputs[0]), inputs[1].shape
    sequences, results = Sequences(len(chunk_sizes), length), [[] for _ in chunk_sizes]
    cache = kernels.allocate_cache(1, sequences.num_pages + 1, num_kv_heads, head_size, dtype)[0].fill_(torch.nan)
    while min(sequences.lengths) < length:
        chunks = []
        for first, size in zip(sequences.lengths, chunk_sizes, strict=True):
            end = max([first + size, *(stop for start, stop in spans if start < first + size)])
            chunks.append(range(first, min(end, length)))
        counts, rows = [len(chunk) for chunk in chunks], [row for chunk in chunks for row in chunk]
        batch = with_horizons(with_window_pages(sequences.feed(counts), sequences.num_pages + 1), spans)
        if rule.window:
            batch = release_pages(batch, cache, rule.window)
        attended = kernels.masked_attention(*(x[rows] for x in inputs), batch, cache, rule)
        for result, part in zip(results, attended.split(counts), strict=True):
            result.append(part)
    return [torch.cat(result) for result in results]


def random_case(seed):
    choose = random.Random(seed).choice
    rule = AttentionRule(
        scale=choose([None, 0.2]),
        soft_cap=choose([None, 0.7, 50]),
        window=choose([None, 1, 5, 16, 17, 100, 128, 150, 1000]),
        sees_ahead=choose([False, True, True]),
    )
    spans = choose([[], [(0, 3), (3, 40)], [(10, 21), (120, 135)], [(97, 261)]])
    heads = choose([(1, 1, 1), (3, 3, 2), (4, 2, 8), (6, 2, 20), (7, 1, 33), (20, 1, 16)])
    dtype = choose(FORMATS)
    return random_inputs(choose([261, 290]), *heads, dtype), rule, spans, [choose([11, 16, 37]), 129, 300], dtype


@pytest.mark.parametrize("seed", SEEDS)
def test_any_rule(kernels, seed):
    inputs, rule, spans, *chunking = random_case(seed)
    first, *others = run_in_chunks(kernels, inputs, rule, spans, *chunking)
    assert_close(first, by_definition(*inputs, rule, spans))
    assert all(torch.equal(other, first) for other in others)


@pytest.mark.parametrize("seed", SEEDS)
def test_any_rule_by_default(reference, seed):
    inputs, rule, spans, *chunking = random_case(seed)
    expected = by_definition(*inputs, rule, spans)
    for attended in run_in_chunks(reference, inputs, rule, spans, *chunking):
        assert_close(attended, expected)


@pytest.mark.parametrize("head_size", [256, 512])
def test_wide_heads(kernels, head_size):
    inputs, rule = random_inputs(140, 2, 1, head_size), AttentionRule(window=40, sees_ahead=True)
    first, other = run_in_chunks(kernels, inputs, rule, [(50, 120)], [7, 140])
    assert_close(first, by_definition(*inputs, rule, [(50, 120)]))
    assert torch.equal(other, first)


@pytest.mark.parametrize("window", [3, 30, None])
@pytest.mark.parametrize("fed", [7, 13, 16])
def test_a_draft_with_split_keys_changes_no_bit(kernels, set_num_threads, window, fed):
    """Some chunks lie across a block's edge, so that their first or last rows see nothing of one block."""
    inputs, rule = random_inputs(290, 8, 2, 24), AttentionRule(window=window)
    set_num_threads(1)
    (whole,) = run_in_chunks(kernels, inputs, rule, [], [290])
    set_num_threads(2)
    assert torch.equal(*run_in_chunks(kernels, inputs, rule, [], [fed]), whole)


@pytest.mark.parametrize("window", [30, 140])
def test_decoding_with_split_keys_changes_no_bit(kernels, set_num_threads, window):
    inputs, rule = random_inputs(290, 4, 2, 24), AttentionRule(window=window, soft_cap=2.0, sees_ahead=True)
    set_num_threads(1)
    (whole,) = run_in_chunks(kernels, inputs, rule, [(0, 255)], [290])
    set_num_threads(2)
    assert torch.equal(*run_in_chunks(kernels, inputs, rule, [(0, 255)], [1]), whole)


@pytest.mark.parametrize("back_end", ["kernels", "reference"])
def test_reading_what_another_layer_wrote(back_end, kernels, reference):
    kernels, rule, sequences = (
        kernels if back_end == "kernels" else reference,
        AttentionRule(window=9),
        Sequences(1, 40),
    )
    (queries, *written), others = random_inputs(40, 4, 2, 8), strided(40, 6, 8)
    cache, batch = sequences.new_cache(kernels, 1, 2, 8)[0], sequences.feed([40])
    kernels.masked_attention(queries, *written, batch, cache, rule)
    before = cache.clone()
    attended = kernels.masked_attention(others, None, None, batch, cache, rule)
    assert_close(attended, by_definition(others, *written, rule, []))
    torch.testing.assert_close(cache, before, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("cap", [0.01, 1.0, 30.0, 1e6])
def test_a_soft_cap_is_accurate_for_small_and_large_scores(kernels, cap):
    queries, keys, values = random_inputs(60, 1, 1, 1)
    queries *= torch.logspace(-2, 1, 60)[:, None, None]
    (attended,) = run_in_chunks(kernels, (queries, keys, values), rule := AttentionRule(soft_cap=cap), [], [60])
    assert_close(attended, by_definition(queries, keys, values, rule, []), 3e-6)
