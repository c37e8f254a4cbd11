"""How many tokens high and wide a picture becomes. `unit` is the side of one token in pixels."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from omnizoo.plugin import InputError, Limit, Options, option, smart_resize

MAX_ASPECT = 200

# Despite their names, the edges are areas.
_SIZE_KEYS = {
    "shortest_edge": "min_pixels",
    "longest_edge": "max_pixels",
    "min_pixels": "min_pixels",
    "max_pixels": "max_pixels",
}


@dataclass(frozen=True, kw_only=True)
class PixelOptions(Options):
    min_pixels: int = option(3136, "A smaller picture or frame is scaled up to this area.", minimum=0, maximum=2**26)
    max_pixels: int = option(1003520, "A larger one is scaled down to this area.", minimum=1, maximum=2**32)

    spellings = ("size",)

    @classmethod
    def normalize(cls, values: dict[str, Any]) -> dict[str, Any]:
        size = values.pop("size", {})
        if not isinstance(size, Mapping) or any(size[key] is not None for key in size.keys() - _SIZE_KEYS):
            raise InputError(f'size must be {{"shortest_edge": MIN_PIXELS, "longest_edge": MAX_PIXELS}}, not {size!r}.')
        return {field: size[key] for key, field in _SIZE_KEYS.items() if size.get(key) is not None} | values


def token_grid(height: int, width: int, options: PixelOptions, unit: int) -> tuple[int, int]:
    least, most = options.min_pixels, options.max_pixels
    height, width = smart_resize(height, width, factor=unit, min_pixels=least, max_pixels=most, max_aspect=MAX_ASPECT)
    return height // unit, width // unit


def shrink(height: int, width: int, max_tokens: int) -> tuple[int, int]:
    """Like `token_grid`, but never above `max_tokens`, even if a thin picture must be squeezed."""
    down = min(max(math.isqrt(max_tokens * height // width), 1), max_tokens)
    return down, min(max(math.isqrt(max_tokens * width // height), 1), max_tokens // down)


@lru_cache(maxsize=16)
def costliest(limit: Limit, options: PixelOptions, unit: int) -> tuple[int, int]:
    """The height and width within the limit that get the most tokens. Rounding makes it rarely the largest."""
    reach = math.isqrt(max(options.min_pixels, options.max_pixels)) + 2 * unit
    max_height, max_width = limit.height or MAX_ASPECT * reach, limit.width or MAX_ASPECT * reach
    max_short, max_long = sorted((max_height, max_width))
    candidates = (
        (short, long)
        for short in range(1, min(max_short, reach) + 1)
        for long in _turning_points(short, min(max_long, MAX_ASPECT * short), options, unit)
    )
    # Among equals, the squarest.
    *_, short, long = max((math.prod(token_grid(a, b, options, unit)), a / b, a, b) for a, b in candidates)
    return (short, long) if max_height <= max_width else (long, short)


def _turning_points(short: int, max_long: int, options: PixelOptions, unit: int) -> Iterator[int]:
    """As the long side grows so do the tokens, except where the rule changes or the short side loses a token."""
    count = round(short / unit)
    least, most = options.min_pixels / unit**2, options.max_pixels / unit**2
    points = [(tokens // max(count, 1) + 0.5) * unit for tokens in (math.ceil(least) - 1, most)]
    points += [least * short / fewer**2 for fewer in range(max(count - 1, 1), math.isqrt(int(least)) + 1)]
    points += [most * short / fewer**2 for fewer in range(max(count - 1, 1), count + 2)]
    yield max_long
    yield from {long for point in points for long in (int(point) - 1, int(point)) if short <= long < max_long}
