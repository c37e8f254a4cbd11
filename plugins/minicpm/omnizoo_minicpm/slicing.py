"""How a picture is cut into an overview and a grid of slices, and which sizes cost the most.

Pairs are (width, height) or (columns, rows). The order of the floating-point operations decides the rounding.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omnizoo.plugin import Limit

Pair = tuple[int, int]
# What `most_in_all` tries: the highest counts of slices, and for each so many shapes.
_COUNTS_TRIED, _SHAPES_TRIED = 32, 8192


@dataclass(frozen=True, kw_only=True)
class Slicer:
    resolution: int
    """Every crop has about the area of a square with this side, in pixels."""
    patch_size: int

    @property
    def max_patches(self) -> int:
        """The authors set no bound, and a crop one patch thick grows with the picture's aspect ratio."""
        return 4 * (self.resolution // self.patch_size) ** 2

    def grid(self, width: int, height: int, max_slices: int) -> Pair:
        """Columns and rows of slices; (0, 0) where the overview is enough."""
        count = min(math.ceil(width * height / self.resolution**2), max_slices)
        if count <= 1:
            return 0, 0
        log_ratio = math.log(width / height)
        return min(_grids_near(count, max_slices), key=lambda grid: abs(log_ratio - math.log(grid[0] / grid[1])))

    def crop(self, width: int, height: int, grid: Pair = (1, 1)) -> Pair:
        """The patches across and down that one cell of the grid is resized to."""
        ratio = _parts(width, grid[0]) / _parts(height, grid[1])
        down = int(self.resolution / math.sqrt(ratio))
        return _parts(int(down * ratio), self.patch_size), _parts(down, self.patch_size)

    def most_slices(self, limit: Limit, max_slices: int) -> Pair:
        """A small size within the limit that is cut into the most slices. Its shape matters as well as its area."""
        side = self.resolution
        max_width, max_height = limit.width or side**2 * max_slices, limit.height or side**2 * max_slices
        top = min(math.ceil(max_width * max_height / side**2), max_slices)
        sizes = [(min(max_width, side), min(max_height, side * max_slices))]
        for count in range(max(top - 2, 2), top + 1):
            # The least area that asks for this count leaves the most freedom to approach each grid's shape.
            area = (count - 1) * side**2 + 1
            for columns, rows in _grids_near(count, max_slices):
                width = min(max(math.isqrt(area * columns // rows), math.ceil(area / max_height)), max_width)
                sizes += [(width, math.ceil(area / width)), (width, max_height)]
        return max(sorted(sizes, key=math.prod), key=lambda size: math.prod(self.grid(size[0], size[1], max_slices)))

    def most_patches(self, limit: Limit) -> Pair:
        """The size within the limit whose overview has the most patches. No slice has more: it is a picture too."""
        area = self.resolution**2
        max_width, max_height = min(limit.width or area, area), min(limit.height or area, area)

        def patches(size: Pair) -> int:
            return min(math.prod(self.crop(*size)), self.max_patches)

        # Of the pictures that are scaled to `down` pixels, the widest costs the most. Try the promising heights first.
        downs = np.arange(1, math.isqrt(area * max_height) + 2)
        sides = np.stack([downs, np.minimum(area // downs, downs * max_width)])
        bounds = (sides / self.patch_size).round().clip(min=1).prod(axis=0).clip(max=self.max_patches)
        heights, best = np.arange(1, max_height + 1), (1, 1)
        for index in np.argsort(-bounds, kind="stable"):
            if bounds[index] <= patches(best):
                break
            for margin in (0, 1):  # a ratio exactly on the edge may round either way
                widths = ((heights * area - margin) // downs[index] ** 2).clip(max=max_width)
                widest = (widths / heights).argmax()
                best = max(best, (max(int(widths[widest]), 1), int(heights[widest])), key=patches)
        return best

    def most_in_all(self, limit: Limit, max_slices: int) -> Pair:
        """A small size within the limit whose crops have the most patches together.

        That follows the shape in many small steps, so shapes are sampled. A narrow step that is missed costs a picture
        of that shape a slice, with a warning.
        """
        area = self.resolution**2
        reach = area * max_slices
        max_width, max_height = (min(side or reach, reach) for side in (limit.width, limit.height))
        top = min(math.ceil(max_width * max_height / area), max_slices)
        found = []
        for count in range(max(top - _COUNTS_TRIED, 0) + 1, top + 1):
            width, height = _largest_of_each_shape(max_width, max_height, (count - 1) * area + 1, count * area)
            total = self._patches(width, height)
            if count > 1:
                grids = np.array(_grids_near(count, max_slices))
                errors = np.abs(np.log(width / height)[:, None] - np.log(grids[:, 0] / grids[:, 1]))
                columns, rows = grids[errors.argmin(axis=1)].T
                total += columns * rows * self._patches(width / columns, height / rows)
            if len(total):
                best = total.argmax()
                found.append((total[best], -count, (int(width[best]), int(height[best]))))
        return max(found)[-1]

    def _patches(self, width: NDArray[Any], height: NDArray[Any]) -> NDArray[Any]:
        """The patches of `crop`, up to `max_patches`, for many cells at once."""
        ratio = width.round().clip(min=1) / height.round().clip(min=1)
        down = np.floor(self.resolution / np.sqrt(ratio))
        sides = (np.stack([np.floor(down * ratio), down]) / self.patch_size).round().clip(min=1)
        patches: NDArray[Any] = sides.prod(axis=0).clip(max=self.max_patches)
        return patches


def shrink(crop: Pair, max_patches: int) -> Pair:
    """The crop with at most this many patches, even if a thin one must be squeezed."""
    across, down = crop
    if across * down <= max_patches:
        return crop
    fewer = min(max(math.isqrt(max_patches * down // across), 1), max_patches)
    return min(max_patches // fewer, across), fewer


def _parts(length: int, unit: int) -> int:
    return max(round(length / unit), 1)


def _grids_near(count: int, max_slices: int) -> list[Pair]:
    totals = range(max(count - 1, 2), min(count + 1, max_slices) + 1)
    return [(columns, total // columns) for total in totals for columns in range(1, total + 1) if total % columns == 0]


def _largest_of_each_shape(max_width: int, max_height: int, least: int, most: int) -> NDArray[np.int64]:
    """Widths and heights with an area from `least` to `most`, from the widest to the narrowest."""
    narrowest, widest = max(least / max_height, 1) / max_height, max_width / max(least / max_width, 1)
    ratio = np.geomspace(widest, narrowest, _SHAPES_TRIED)
    height = np.minimum(np.minimum(max_height, max_width / ratio), np.sqrt(most / ratio))
    sides = np.stack([height * ratio, height])
    # The short side is cut to whole pixels, and the long one follows it.
    short = sides.min(axis=0)
    sizes = np.floor(sides * np.floor(short + 1e-6).clip(min=1) / short + 1e-6).astype(np.int64)
    sizes = np.minimum(np.column_stack([sizes, (max_width, max_height)]), [[max_width], [max_height]])
    fitting: NDArray[np.int64] = sizes[:, (least <= sizes.prod(axis=0)) & (sizes.prod(axis=0) <= most)]
    return fitting
