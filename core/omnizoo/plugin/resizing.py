"""The size that a picture is given, by an encoder that takes any resolution and by a budget."""

import math
from collections.abc import Iterable
from dataclasses import replace

from omnizoo.plugin.modality import Budget, LayoutT
from omnizoo.types import InputError, Size


def smart_resize(
    height: int,
    width: int,
    *,
    factor: int,
    min_pixels: int,
    max_pixels: int,
    num_frames: int = 1,
    max_aspect: int = 200,
) -> tuple[int, int]:
    """The nearest height and width that are multiples of `factor`, scaled so that all frames' area is within bounds.

    The order of the floating-point operations is the authors', and decides the rounding.
    """
    if max(height, width) > max_aspect * min(height, width):
        raise InputError(f"{width}x{height} has an aspect ratio above {max_aspect}. Crop or pad it.")
    down, across = round(height / factor), round(width / factor)
    area, rounded_area = num_frames * height * width, num_frames * down * across * factor**2
    if rounded_area > max_pixels:
        scale = math.sqrt(area / max_pixels)
        down, across = math.floor(height / scale / factor), math.floor(width / scale / factor)
    elif rounded_area < min_pixels:
        scale = math.sqrt(min_pixels / area)
        down, across = math.ceil(height * scale / factor), math.ceil(width * scale / factor)
    return max(down, 1) * factor, max(across, 1) * factor


def finest_layout(size: Size, budget: Budget, layouts: Iterable[LayoutT]) -> LayoutT:
    """The first of `layouts`, finest first, that the budget allows, or else the last. Any but the first warns."""
    coarser = iter(layouts)
    wanted = layout = next(coarser)
    while not budget.allows(layout) and (following := next(coarser, None)) is not None:
        layout = following
    if layout is wanted:
        return layout
    warning = f"{size} was scaled down from {wanted.num_rows} to {layout.num_rows} tokens to fit the limits."
    return replace(layout, warnings=(*layout.warnings, warning))
