# mypy: disable-error-code="import-untyped, no-untyped-def"
"""Attention over the KV cache. Launches depend on shapes alone: the host never reads a length.

A tile's rows are the query heads that share a KV head, token after token, so they read its keys once. When a decode
step has too few tiles to fill the GPU, each sequence's keys are split among programs, whose results are then merged.
"""

import torch
import triton.language as tl
from torch import Tensor

from omnizoo.kernels.interface import AttentionRule, PagedBatch
from omnizoo.kernels.triton.heads import adjacent_heads
from omnizoo.kernels.triton.launching import jit, launch
from omnizoo.kernels.triton.segments import count_segment_tiles, find_segment
from omnizoo.kernels.triton.softmax import attend, head_parts
from omnizoo.kernels.triton.tiling import Tiling, power_of_two

_MAX_SPLITS = 64


def attend_to_cache(tiling: Tiling, queries: Tensor, batch: PagedBatch, cache: Tensor, rule: AttentionRule) -> Tensor:
    """The batch is already `under` the rule."""
    queries = adjacent_heads(queries)
    tokens, heads, size = queries.shape
    sequences, kv_heads = len(batch.lengths), cache.shape[2]
    group = heads // kv_heads
    result = queries.new_empty(tokens, heads * size)
    shared = (queries, cache, batch.page_table, batch.lengths)
    strides = (queries.stride(0), cache.stride(0), batch.page_table.stride(0))
    is_decode = tokens == sequences
    tile = (
        tiling.decode(group, size, queries.dtype) if is_decode else tiling.prefill(tokens * group, size, queries.dtype)
    )
    constants: dict[str, object] = {
        "GROUP": group,
        "KV_HEADS": kv_heads,
        "ROWS": tile.rows,
        "KEYS": tile.columns,
        **head_parts(size),
    }
    constants |= {
        "SCALE": float(rule.scale_for(size)),
        "CAP": rule.soft_cap and float(rule.soft_cap),
        "WINDOW": rule.window,
    }
    constants |= {"num_warps": tile.warps, "num_stages": tile.stages}
    if not is_decode:
        grid = (count_segment_tiles(tokens * group, sequences, tile.rows), kv_heads)
        constants["CROSSES"] = rule.crosses
        launch(_prefill, grid, *shared, batch.query_starts, batch.horizons, result, sequences, *strides, **constants)
        return result

    splits = min(tiling.busy_programs // max(1, sequences * kv_heads), _MAX_SPLITS)
    if splits <= 1:
        launch(_decode, (sequences, kv_heads, 1), *shared, result, None, *strides, **constants)
        return result
    parts = queries.new_empty(tokens * heads, splits, size, dtype=torch.float32)
    log_totals = parts.new_empty(tokens * heads, splits)
    launch(_decode, (sequences, kv_heads, splits), *shared, parts, log_totals, *strides, **constants)
    launch(
        _merge, (tokens * heads,), parts, log_totals, result, splits,
        SIZE=size, SPLITS=_MAX_SPLITS, COLUMNS=power_of_two(size),
    )  # fmt: skip
    return result


@jit("page_table", "lengths", "query_starts", "horizons", "sequences", "table_stride")
def _prefill(
    queries, cache, page_table, lengths, query_starts, horizons, result, sequences,
    query_stride, values_offset, table_stride,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, FRONT: tl.constexpr, BACK: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, SCALE: tl.constexpr, CAP: tl.constexpr, WINDOW: tl.constexpr,
    CROSSES: tl.constexpr,
):  # fmt: skip
    tile = tl.num_programs(0) - 1 - tl.program_id(0)  # a prompt's last tiles take longest, so they start first
    kv_head = tl.program_id(1)
    sequence, first_token, fed, first_row = find_segment(query_starts, sequences, tile, ROWS, GROUP)
    if first_row < fed * GROUP:
        cached = tl.load(lengths + sequence) - fed
        row = first_row + tl.arange(0, ROWS)
        token = (first_token + row // GROUP).to(tl.int64)
        channel = (kv_head * GROUP + row % GROUP) * SIZE
        is_query, position = row < fed * GROUP, cached + row // GROUP
        first_keys = None if WINDOW is None else position + 1 - WINDOW
        start = 0 if WINDOW is None else tl.maximum(cached + first_row // GROUP + 1 - WINDOW, 0)
        if CROSSES:
            last_keys, stop = tl.full((ROWS,), -1, tl.int32) + cached + fed, cached + fed
        elif horizons is None:
            last_keys, stop = position, cached + tl.minimum((first_row + ROWS - 1) // GROUP + 1, fed)
        else:
            last_keys = tl.minimum(tl.load(horizons + token, is_query, 0), cached + fed) - 1
            stop = tl.max(last_keys, 0) + 1
        attend(
            queries + token * query_stride + channel, result + token * (KV_HEADS * GROUP * SIZE) + channel,
            is_query, first_keys, last_keys, cache, cache + values_offset, 0, 0, page_table + sequence * table_stride,
            kv_head, start, stop, KV_HEADS, SIZE, FRONT, BACK, ROWS, KEYS, SCALE, CAP,
        )  # fmt: skip


@jit("page_table", "lengths", "table_stride")
def _decode(
    queries, cache, page_table, lengths, parts, log_totals, query_stride, values_offset, table_stride,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, FRONT: tl.constexpr, BACK: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, SCALE: tl.constexpr, CAP: tl.constexpr, WINDOW: tl.constexpr,
):  # fmt: skip
    sequence = tl.program_id(0).to(tl.int64)
    kv_head = tl.program_id(1)
    split = tl.program_id(2)
    splits = tl.num_programs(2)
    length = tl.load(lengths + sequence)
    first = 0 if WINDOW is None else tl.maximum(length - WINDOW, 0)
    share = (length - first + splits * KEYS - 1) // (splits * KEYS) * KEYS
    start = first + split * share
    stop = tl.minimum(start + share, length)
    row = tl.arange(0, ROWS)
    head = kv_head * GROUP + row
    part = (sequence * (KV_HEADS * GROUP) + head) * splits + split
    log_total = attend(
        queries + sequence * query_stride + head * SIZE, parts + part * SIZE,
        row < GROUP, None, tl.full((ROWS,), -1, tl.int32) + stop, cache, cache + values_offset, 0, 0,
        page_table + sequence * table_stride, kv_head, start, stop, KV_HEADS, SIZE, FRONT, BACK, ROWS, KEYS, SCALE, CAP,
    )  # fmt: skip
    if log_totals is not None:
        tl.store(log_totals + part, log_total, row < GROUP)


@jit("splits")
def _merge(parts, log_totals, result, splits, SIZE: tl.constexpr, SPLITS: tl.constexpr, COLUMNS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    split = tl.arange(0, SPLITS)
    channel = tl.arange(0, COLUMNS)
    log_total = tl.load(log_totals + row * splits + split, split < splits, float("-inf"))
    weights = tl.exp2(log_total - tl.max(log_total, 0))
    exists = (split < splits)[:, None] & (channel < SIZE)[None, :]
    part = tl.load(parts + (row * splits + split)[:, None] * SIZE + channel[None, :], exists, 0.0)
    tl.store(result + row * SIZE + channel, tl.sum(part * weights[:, None], 0) / tl.sum(weights, 0), channel < SIZE)
