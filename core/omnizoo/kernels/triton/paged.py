# mypy: disable-error-code="import-untyped, no-untyped-def"
"""Attention over the KV cache. Launches depend on shapes alone: the host never reads a length.

A tile's rows are the query heads that share a KV head, token after token, so they read its keys once. When a step has
too few tiles to fill the GPU, each one's keys are split among programs, whose results are then merged.
"""

import torch
import triton.language as tl
from torch import Tensor

from omnizoo.kernels.interface import AttentionRule, PagedBatch
from omnizoo.kernels.triton.heads import adjacent_heads
from omnizoo.kernels.triton.launching import jit, launch, take_turn
from omnizoo.kernels.triton.segments import count_segment_tiles, find_segment
from omnizoo.kernels.triton.softmax import LOWEST, attend, head_parts
from omnizoo.kernels.triton.tiling import Tiling, count_tiles, power_of_two

_FEW_SPLITS, _MOST_SPLITS = 8, 64


def attend_to_cache(tiling: Tiling, queries: Tensor, batch: PagedBatch, cache: Tensor, rule: AttentionRule) -> Tensor:
    """The batch is already `under` the rule. Tokens that belong to no sequence get any values."""
    queries = adjacent_heads(queries)
    tokens, heads, size = queries.shape
    sequences, kv_heads = len(batch.lengths), cache.shape[2]
    group = heads // kv_heads
    if tokens == sequences:
        tile, tiles, starts, horizons = tiling.decode(group, size, queries.dtype), sequences, None, None
    else:
        tile = tiling.prefill(tokens * group, sequences, size, queries.dtype)
        tiles = count_segment_tiles(tokens * group, sequences, tile.rows)
        starts, horizons = batch.query_starts, batch.horizons
    splits = max(1, min(tiling.busy_programs // max(1, tiles * kv_heads), _MOST_SPLITS))
    parts = queries.new_empty(tokens, splits * heads * size)
    log_totals = queries.new_empty(tokens * heads * splits, dtype=torch.float32)
    launch(
        _attend_to_cache, (splits * kv_heads * tiles,),
        queries, cache, batch.page_table, batch.lengths, starts, horizons, parts, log_totals, sequences, splits,
        queries.stride(0), cache.stride(0), batch.page_table.stride(0), GROUP=group, KV_HEADS=kv_heads,
        **head_parts(size), ROWS=tile.rows, KEYS=tile.columns, LEAST_KEYS=tile.depth or tile.columns,
        SCALE=float(rule.scale_for(size)), CAP=rule.soft_cap and float(rule.soft_cap), WINDOW=rule.window,
        CROSSES=rule.crosses, CHAINED=tiling.chains, num_warps=tile.warps, num_stages=tile.stages,
        maxnreg=tile.registers,
    )  # fmt: skip
    if splits == 1:
        return parts
    result, columns = queries.new_empty(tokens, heads * size), power_of_two(size)
    most = _FEW_SPLITS if splits <= _FEW_SPLITS else _MOST_SPLITS
    rows = tiling.rows(tokens * heads, columns * most // _FEW_SPLITS)
    launch(
        _merge, (count_tiles(tokens * heads, rows),), parts, log_totals, result, tokens * heads, splits,
        SIZE=size, SPLITS=most, ROWS=rows, COLUMNS=columns, CHAINED=tiling.chains,
    )  # fmt: skip
    return result


@jit("page_table", "lengths", "query_starts", "horizons", "sequences", "splits", "table_stride")
def _attend_to_cache(
    queries, cache, page_table, lengths, query_starts, horizons, parts, log_totals, sequences, splits,
    query_stride, values_offset: tl.int64, table_stride,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, FRONT: tl.constexpr, BACK: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, LEAST_KEYS: tl.constexpr, SCALE: tl.constexpr, CAP: tl.constexpr,
    WINDOW: tl.constexpr, CROSSES: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """Without `query_starts`, each sequence feeds one token."""
    take_turn(CHAINED)
    # Short contexts need only the first splits, and a prompt's last tiles take longest, so those start first.
    programs = tl.num_programs(0) // splits
    split, program = tl.program_id(0) // programs, programs - 1 - tl.program_id(0) % programs
    tile, kv_head = program // KV_HEADS, program % KV_HEADS
    if query_starts is None:
        sequence, first_token, fed, first_row = tile, tile, 1, 0
    else:
        sequence, first_token, fed, first_row = find_segment(query_starts, sequences, tile, ROWS, GROUP)
    if first_row < fed * GROUP:
        cached = tl.load(lengths + sequence) - fed
        row = first_row + tl.arange(0, ROWS)
        token, head = (first_token + row // GROUP).to(tl.int64), kv_head * GROUP + row % GROUP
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
        seen_by_all = cached + fed if CROSSES else cached + first_row // GROUP + 1
        share = tl.maximum(tl.cdiv(stop - start, splits * KEYS) * KEYS, LEAST_KEYS)
        start += split * share
        stop = tl.minimum(start + share, stop)
        part = (token * (KV_HEADS * GROUP) + head) * splits + split
        log_total = attend(
            queries + token * query_stride + head * SIZE, parts + part * SIZE,
            is_query & ((start < stop) | (split == 0)), first_keys, tl.minimum(last_keys, stop - 1),
            tl.minimum(seen_by_all, stop), cache, cache + values_offset, 0, 0,
            page_table + sequence.to(tl.int64) * table_stride, kv_head, start, stop,
            KV_HEADS, SIZE, FRONT, BACK, ROWS, KEYS, SCALE, CAP,
        )  # fmt: skip
        tl.store(log_totals + part, log_total, is_query)


@jit("count", "splits")
def _merge(
    parts, log_totals, result, count, splits,
    SIZE: tl.constexpr, SPLITS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """A split without keys has written only its total."""
    take_turn(CHAINED)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    split, channel = tl.arange(0, SPLITS)[None, :], tl.arange(0, COLUMNS)[None, :]
    part = row * splits + split
    log_total = tl.load(log_totals + part, (row < count) & (split < splits), LOWEST)
    weights = tl.exp2(log_total - tl.max(log_total, 1)[:, None])
    exists = (log_total > LOWEST)[:, :, None] & (channel < SIZE)[:, None, :]
    values = tl.load(parts + part[:, :, None] * SIZE + channel[:, None, :], exists, 0.0).to(tl.float32)
    merged = tl.sum(values * weights[:, :, None], 1) / tl.sum(weights, 1)[:, None]
    tl.store(result + row * SIZE + channel, merged, (row < count) & (channel < SIZE))
