"""Video: pairs of frames as time steps, and where those lie on the time axis."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np
import torch
from PIL.Image import fromarray

from omnizoo.plugin import Budget, Embedded, InputError, Limit, Piece, Video, VideoModality, VideoSize, option
from omnizoo_qwen2_vl.geometry import PixelOptions, costliest
from omnizoo_qwen2_vl.modalities import GridLayout, Grids

_DEFAULT_FPS = 2.0
_SECONDS_KEY = "second_per_grid_ts"
# Rotary angles are computed in float32, which cannot tell later positions apart.
_LAST_TIME = 2**24


@dataclass(frozen=True, kw_only=True)
class VideoOptions(PixelOptions):
    fps: float | None = option(None, "The rate of frames that have no timing; 2 if not given.", above=0, per_item=True)


class Videos(Grids, VideoModality[VideoOptions, GridLayout]):
    kind = "video"
    options_type = VideoOptions
    timing_keys = (_SECONDS_KEY,)

    def layout(self, size: VideoSize, options: VideoOptions, budget: Budget) -> GridLayout:
        steps = -(-size.num_frames // self.vision.frames_per_step)
        layout, rate = self._layout(size, steps, options, budget), _own_rate(size)
        own_seconds = self.vision.frames_per_step / rate if rate else None
        return self._timed(layout, own_seconds, options.fps, stretch=steps / layout.grid[0])

    def preprocess(self, item: Video, layout: GridLayout) -> Iterator[Piece]:
        steps, given = layout.grid[0], len(item.frames)
        count = steps * self.vision.frames_per_step
        # The last frame fills an incomplete step. Where the layout has fewer steps, frames are taken evenly.
        chosen = np.linspace(0, max(given, count) - 1, count).round().astype(int).clip(max=given - 1)
        for step in chosen.reshape(steps, -1):
            yield self._piece([fromarray(item.frames[index]) for index in step], layout)

    def dummy(self, limit: Limit, options: VideoOptions) -> list[VideoSize]:
        height, width = costliest(limit, options, self.vision.token_side)
        return [VideoSize(width=width, height=height, num_frames=limit.num_frames or self.vision.frames_per_step)]

    def from_embeddings(self, data: Any, options: VideoOptions) -> list[Embedded]:
        items: list[Any] = super().from_embeddings(data, options)
        timed = []
        for item, seconds in zip(items, _given_seconds(data, len(items)), strict=True):
            layout = self._timed(item.layout, seconds, options.fps)
            if seconds and not layout.times:
                layout = _warned(layout, f"{_SECONDS_KEY} has no effect: this model ignores the frame rate.")
            elif layout.times and options.fps and not seconds and len(items) > 1:
                layout = _warned(layout, f"Embeddings passed together share fps={options.fps:g}; see {_SECONDS_KEY}.")
            timed.append(replace(item, layout=layout))
        return timed

    def to_embeddings(self, items: Sequence[Embedded]) -> dict[str, Any]:
        data = super().to_embeddings(items)
        if self.vision.positions_per_second is not None:
            layouts: list[Any] = [item.layout for item in items]
            data[_SECONDS_KEY] = torch.tensor([layout.seconds_per_step for layout in layouts], dtype=torch.float64)
        return data

    def _timed(
        self, layout: GridLayout, own_seconds: float | None, fps: float | None, stretch: float = 1
    ) -> GridLayout:
        """A video's own seconds per step come before `fps`. `stretch` keeps a thinned video as long as it was."""
        if (scale := self.vision.positions_per_second) is None:
            return _warned(layout, "fps has no effect: this model ignores the frame rate.") if fps else layout
        asked_seconds = self.vision.frames_per_step / (fps or _DEFAULT_FPS)
        if fps and own_seconds and not math.isclose(own_seconds, asked_seconds, rel_tol=1e-6):
            own_rate = self.vision.frames_per_step / own_seconds
            layout = _warned(layout, f"fps={fps:g} has no effect: the video's own timing gives {own_rate:g}.")
        seconds, steps = (own_seconds or asked_seconds) * stretch, layout.grid[0]
        if steps * seconds * scale > _LAST_TIME:
            raise InputError(f"it would last {steps * seconds:g} seconds, which is too long. Check fps and its timing.")
        times = tuple(math.floor(step * seconds * scale) for step in range(steps))
        return replace(layout, times=times, seconds_per_step=seconds)


def _own_rate(size: VideoSize) -> float | None:
    """Frames over the duration, as the authors have it for files; without a duration, by the frames' spacing."""
    if not size.timestamps:
        return None
    if size.duration:
        rate = size.num_frames / size.duration
    elif span := size.timestamps[-1] - size.timestamps[0]:
        rate = (size.num_frames - 1) / span
    else:
        return None
    if not 0 < rate < math.inf:
        raise InputError(f"its timing gives {rate:g} frames a second. Check its duration and timestamps.")
    # Times are rounded down, so a rate that division left just above 3 would lose a position.
    return float(Fraction(rate).limit_denominator(10**6)) or rate


def _given_seconds(data: Any, count: int) -> list[float | None]:
    if data.get(_SECONDS_KEY) is None:
        return [None] * count
    try:
        seconds = torch.as_tensor(data[_SECONDS_KEY], dtype=torch.float64).flatten()
    except (TypeError, ValueError, RuntimeError):
        seconds = torch.empty(0)
    if len(seconds) != count or not (seconds > 0).all():
        raise InputError(f"{_SECONDS_KEY} must hold a positive number for each of the {count} video(s).")
    return seconds.tolist()


def _warned(layout: GridLayout, warning: str) -> GridLayout:
    return replace(layout, warnings=(*layout.warnings, warning))
