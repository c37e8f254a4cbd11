"""How many tokens high and wide a picture or a frame becomes."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from omnizoo.fields import option
from omnizoo.plugin.modality import Limit
from omnizoo.plugin.options import Options
from omnizoo.plugin.resizing import smart_resize
from omnizoo.types import InputError

MAX_ASPECT = 200
_EDGES = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}


@dataclass(frozen=True, kw_only=True)
class AreaOptions(Options):
    min_pixels: int = option(
        65536, "The least area of a picture, or of a video's frames in all.", minimum=0, maximum=2**26
    )
    max_pixels: int = option(16777216, "The greatest such area.", minimum=1, maximum=2**32)

    spellings = ("size",)

    @classmethod
    def normalize(cls, values: dict[str, Any]) -> dict[str, Any]:
        size = values.pop("size", {})
        if isinstance(size, Mapping):
            areas = {_EDGES.get(key, str(key)): area for key, area in size.items() if area is not None}
            if set(areas) <= set(_EDGES.values()):
                return areas | values
        raise InputError(f'size must be {{"shortest_edge": MIN_PIXELS, "longest_edge": MAX_PIXELS}}, not {size!r}.')


@dataclass(frozen=True, kw_only=True)
class Sizing:
    """Bounds on the area of `frames` frames together. `unit` is the side of one token in pixels."""

    unit: int
    least: int
    most: int
    frames: int = 1

    def grid(self, height: int, width: int) -> tuple[int, int]:
        """Tokens down and across."""
        short, long = sorted((height, width))
        if self.frames > 1 and short < self.unit and long <= MAX_ASPECT * short:  # a thinner one is refused as it is
            growth = self.unit / short
            height, width = int(height * growth), int(width * growth)
        height, width = smart_resize(
            height,
            width,
            factor=self.unit,
            min_pixels=self.least,
            max_pixels=self.most,
            num_frames=self.frames,
            max_aspect=MAX_ASPECT,
        )
        return height // self.unit, width // self.unit

    def costliest(self, limit: Limit) -> tuple[int, int]:
        """The height and width within the limit that give the most tokens, which are rarely the largest."""
        reach = MAX_ASPECT * (math.isqrt(max(self.least, self.most)) + self.unit)
        height, width = limit.height or reach, limit.width or reach
        max_short, max_long = sorted((height, width))
        sizes = [
            (short, max(min(long, max_long, MAX_ASPECT * short), 1))
            for short, long in self._candidates(max_short, max_long)
        ]
        # Among equals the smallest, since the plan must hold it decoded, and then the squarest.
        short, long = max(sizes, key=lambda size: (math.prod(self.grid(*size)), -math.prod(size), min(size)))
        return (short, long) if height <= width else (long, short)

    def _candidates(self, max_short: int, max_long: int) -> Iterator[tuple[int, int]]:
        least, most = (area / self.frames / self.unit**2 for area in (self.least, self.most))
        yield max_short, max_long
        for down in range(1, math.isqrt(int(most)) + 2):
            yield min(down * self.unit, max_short), int(most // down) * self.unit
        # A small picture gains most where scaling it up only just begins a further row of tokens.
        for short in range(1, min(max_short, 2 * self.unit) + 1):
            yield short, max_long
            for down in range(1, math.isqrt(int(least)) + 2):
                yield short, math.ceil(short * least / down**2) - 1


def squeezed(down: int, across: int, max_tokens: int) -> tuple[int, int]:
    """A grid of about the same shape, and of `max_tokens` at most."""
    fewer = min(max(math.isqrt(max_tokens * down // across), 1), max_tokens)
    return fewer, min(across, max_tokens // fewer)
