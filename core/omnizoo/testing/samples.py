"""Seeded inputs for any modality: sizes, changes to its options, and noise of a given size."""

import random
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, get_args, get_origin

import numpy as np
import PIL.Image

from omnizoo.fields import fields_of, hints_of
from omnizoo.plugin import AnyModality, AudioModality, Budget, Layout, Limit, Options
from omnizoo.testing.violation import blame, member_of
from omnizoo.types import Audio, AudioSize, ImageSize, InputError, Size, Video, VideoSize

_LONGEST_SIDE, _MOST_FRAMES, _MOST_SAMPLES = 8192, 40, 1_500_000
# Rounding goes wrong next to the multiples of patches, tiles and hops.
_UNITS = (1, 1, 1, 14, 16, 28, 32, 160, 336, 448)


@dataclass(frozen=True, eq=False)
class Sample:
    modality: AnyModality
    size: Size
    options: Options
    changes: dict[str, Any] = field(default_factory=dict)
    """What sets `options` apart from the engine's."""

    def __str__(self) -> str:
        return f"{self.modality.kind} of {self.size}{with_changes(self.changes)}"

    def layout(self, budget: Budget | None = None) -> Layout | None:
        """None where the plugin refuses the size, as it may."""
        with blame(member_of(self.modality, "layout"), f"{self}, {budget}" if budget else self), suppress(InputError):
            layout: Layout = self.modality.layout(self.size, self.options, budget or Budget())
            return layout
        return None

    def media(self) -> Any:
        """The same noise every time, as `preprocess` and `LLM` both take it."""
        size, noise = self.size, np.random.default_rng(list(str(self).encode()))
        if isinstance(size, AudioSize):
            assert isinstance(self.modality, AudioModality)
            return Audio(noise.uniform(-0.5, 0.5, size.num_samples).astype(np.float32), self.modality.sample_rate)
        # Plain noise would be scaled down to the same grey in every picture, so each frame has a colour too.
        count = size.num_frames if isinstance(size, VideoSize) else 1
        frames = noise.integers(128, size=(count, size.height, size.width, 3), dtype=np.uint8)
        frames += noise.integers(128, size=(count, 1, 1, 3), dtype=np.uint8)
        return Video(frames) if isinstance(size, VideoSize) else PIL.Image.fromarray(frames[0])


def with_changes(changes: dict[str, Any]) -> str:
    return "".join(f" with {name}={value!r}" for name, value in changes.items())


def sizes_within(kind: str, limit: Limit, count: int) -> list[Size]:
    """The limit's corners, then sizes spread over all orders of magnitude."""
    chance = random.Random(0)

    def lengths(most: int, corners: tuple[bool, ...]) -> list[int]:
        found = [most if is_long else 1 for is_long in corners]
        while len(found) < count:
            unit, length = chance.choice(_UNITS), chance.choice([most ** chance.random(), most * chance.random()])
            found.append(min(max(round(length / unit) * unit + chance.randint(-1, 1), 1), most))
        return found

    if kind == "audio":
        return [AudioSize(num_samples=length) for length in lengths(limit.length or _MOST_SAMPLES, (True, False))]
    widths = lengths(limit.width or _LONGEST_SIDE, (True, False, True, False))
    heights = lengths(limit.height or _LONGEST_SIDE, (True, False, False, True))
    if kind == "image":
        return [ImageSize(width=width, height=height) for width, height in zip(widths, heights, strict=True)]
    counts = lengths(limit.num_frames or _MOST_FRAMES, (True, False))
    return [VideoSize(width=w, height=h, num_frames=n) for w, h, n in zip(widths, heights, counts, strict=True)]


def small_sizes(kind: str) -> list[Size]:
    if kind == "audio":
        return [AudioSize(num_samples=length) for length in (4001, 9000, 16000, 37123, 500_000)]
    sides = [(61, 45), (33, 97), (112, 112), (230, 75), (150, 470), (700, 500)]
    if kind == "image":
        return [ImageSize(width=width, height=height) for width, height in sides]
    counts = (2, 3, 1, 4, 5, 2)
    return [VideoSize(width=w, height=h, num_frames=count) for (w, h), count in zip(sides, counts, strict=True)]


def option_changes(options: Options) -> list[dict[str, Any]]:
    """No change, then a few other valid values for each option."""
    changes: list[dict[str, Any]] = [{}]
    for name in fields_of(options):
        current = getattr(options, name)
        for value in dict.fromkeys(_other_values(hints_of(type(options))[name], current)):
            with suppress(InputError):
                if getattr(options.updated({name: value}), name) != current:
                    changes.append({name: value})
    return changes


def _other_values(hint: Any, current: Any) -> list[Any]:
    if get_origin(hint) is Literal:
        return list(get_args(hint))
    if hint is bool:
        return [True, False]
    if hint in (int, float):
        is_scalable = isinstance(current, int | float) and current
        return [hint(current / 4), hint(current / 2), current + 1, current * 2] if is_scalable else [2, 5]
    return [value for choice in get_args(hint) for value in _other_values(choice, current)]
