# mypy: disable-error-code="import-untyped, no-untyped-def"
"""Tiles over segments of rows whose bounds only the device knows: a step's sequences, or each expert's tokens.

Segment s begins at tile `first row // ROWS + s`, which leaves room for a partial tile each. Some tiles stay empty.
"""

import triton.language as tl

from omnizoo.kernels.triton.launching import jit, loop

_SEARCH_WIDTH = tl.constexpr(128)


def count_segment_tiles(rows: int, segments: int, tile: int) -> int:
    return rows // tile + segments


@jit()
def find_segment(starts, segments, tile, ROWS: tl.constexpr, GROUP: tl.constexpr):
    """The tile's segment, that one's start and length, and the tile's first row in it. Each entry has GROUP rows."""
    segment = tl.full((), -1, tl.int32)
    for block in loop(0, segments, _SEARCH_WIDTH):
        candidate = block + tl.arange(0, _SEARCH_WIDTH)
        first_tile = tl.load(starts + candidate, candidate < segments, 0) * GROUP // ROWS + candidate
        segment += tl.sum(((candidate < segments) & (first_tile <= tile)).to(tl.int32), 0)
    start = tl.load(starts + segment)
    return segment, start, tl.load(starts + segment + 1) - start, (tile - start * GROUP // ROWS - segment) * ROWS
