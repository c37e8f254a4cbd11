"""How a picture is cut into square crops, and what that costs."""

import math
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass

from omnizoo.plugin import ImageSize, Layout, Limit

TILE = 336
"""Pixels along the side of a crop, and of the overview."""
PATCH = 14
CELLS = TILE // PATCH // 2
"""Rows of features along the side of a tile. Each joins 2 x 2 patches."""
TILE_TOKENS = (TILE // PATCH) ** 2 + 1


@dataclass(frozen=True, kw_only=True)
class CropLayout(Layout):
    down: int
    across: int
    sides: tuple[int, int]
    """The long and the short side of the resized picture, before it is padded to whole crops."""


def resized_sides(size: ImageSize, num_crops: int) -> tuple[int, int]:
    """The long side spans as many crops as `num_crops` allows. The short side may come out as 0."""
    # The order of these float operations decides the last pixel, and with it a whole row of crops.
    ratio = max(size.width, size.height) / min(size.width, size.height)
    span = bisect_right(range(1, num_crops + 1), num_crops, key=lambda crops: crops * math.ceil(crops / ratio))
    return span * TILE, int(span * TILE / ratio)


def crop_layout(size: ImageSize, num_crops: int) -> CropLayout:
    long, short = resized_sides(size, num_crops)
    short = max(short, 1)
    many, few = long // TILE, math.ceil(short / TILE)
    down, across = (many, few) if size.width < size.height else (few, many)
    # A separator ends each line of cells, and one more stands between the crops and the overview.
    num_rows = CELLS * down * (CELLS * across + 1) + 1 + CELLS * (CELLS + 1)
    costs = (TILE_TOKENS,) * (down * across + 1)
    seen = ImageSize(width=short, height=long) if size.width < size.height else ImageSize(width=long, height=short)
    return CropLayout(
        num_rows=num_rows, piece_costs=costs, down=down, across=across, sides=(long, short), seen_size=seen
    )


def costliest(limit: Limit, num_crops: int) -> ImageSize:
    """Only the shape counts. One column of crops has the most separators; where the limit forbids it, search."""
    if limit.height is None or limit.height >= num_crops:
        return ImageSize(width=1, height=num_crops)
    sizes = dict.fromkeys(
        ImageSize(width=max(1, min(width, limit.width or width)), height=height)
        for height in range(1, limit.height + 1)
        for width in _widths_that_fill_a_grid(height, num_crops)
    )
    return max(sizes, key=lambda size: crop_layout(size, num_crops).num_rows)


def _widths_that_fill_a_grid(height: int, num_crops: int) -> Iterator[int]:
    for many in range(1, num_crops + 1):
        few = num_crops // many
        lying, upright = height * many // few, height * few // many
        yield from (lying, lying + 1, upright, upright - 1)
