# mypy: disable-error-code="import-untyped, no-untyped-def"
"""Unmasked attention inside windows of any lengths, in one launch."""

from collections.abc import Sequence
from functools import lru_cache

import torch
import triton.language as tl
from torch import Tensor

from omnizoo.kernels.interface import Window
from omnizoo.kernels.triton.heads import adjacent_heads
from omnizoo.kernels.triton.launching import jit, launch
from omnizoo.kernels.triton.softmax import attend, head_parts
from omnizoo.kernels.triton.tiling import Tile, Tiling


def attend_in_windows(
    tiling: Tiling, queries: Tensor, keys: Tensor, values: Tensor, windows: Sequence[Window]
) -> Tensor:
    queries, keys, values = adjacent_heads(queries), adjacent_heads(keys), adjacent_heads(values)
    count, heads, size = queries.shape
    result = queries.new_empty(count, heads * size)
    tile, table = _plan(tiling, tuple(windows), size, queries.dtype, queries.device)
    launch(
        _attend_in_windows, (len(table), heads),
        queries, keys, values, result, table, queries.stride(0), keys.stride(0), values.stride(0),
        HEADS=heads, KV_HEADS=keys.shape[1], **head_parts(size), ROWS=tile.rows, KEYS=tile.columns,
        num_warps=tile.warps, num_stages=tile.stages, maxnreg=tile.registers,
    )  # fmt: skip
    return result


@lru_cache(maxsize=8)
def _plan(
    tiling: Tiling, windows: tuple[Window, ...], head_size: int, dtype: torch.dtype, device: torch.device
) -> tuple[Tile, Tensor]:
    """The tile, and each program's window. An encoder's layers share a few sets of windows, so each is sent once."""
    longest = max((window.query_stop - window.query_start for window in windows), default=0)
    tile = tiling.window_attention(longest, head_size, dtype)
    table = [(start, *window[1:]) for window in windows for start in range(*window[:2], tile.rows)]
    return tile, torch.tensor(table, dtype=torch.int32).to(device, non_blocking=True)


@jit()
def _attend_in_windows(
    queries, keys, values, result, table, query_stride, key_stride, value_stride,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, FRONT: tl.constexpr, BACK: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    window = table + 4 * tl.program_id(0)
    head = tl.program_id(1)
    query = tl.load(window).to(tl.int64) + tl.arange(0, ROWS)
    stop = tl.load(window + 3)
    attend(
        queries + query * query_stride + head * SIZE, result + (query * HEADS + head) * SIZE,
        query < tl.load(window + 1), None, tl.full((ROWS,), -1, tl.int32) + stop, stop,
        keys, values, key_stride, value_stride, None, head // (HEADS // KV_HEADS), tl.load(window + 2), stop,
        KV_HEADS, SIZE, FRONT, BACK, ROWS, KEYS, SIZE**-0.5, None,
    )  # fmt: skip
