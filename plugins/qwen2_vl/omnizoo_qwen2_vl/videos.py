"""Video: pairs of frames as time steps, and where those lie on the time axis."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np
import torch
from PIL.Image import fromarray

from omnizoo.plugin import (
    Budget,
    Clip,
    Embedded,
    FrameChoice,
    FrameUse,
    InputError,
    Limit,
    Piece,
    SampledSize,
    Video,
    VideoModality,
    VideoSize,
    option,
    thin_frames,
)
from omnizoo_qwen2_vl.geometry import PixelOptions, costliest
from omnizoo_qwen2_vl.modalities import GridLayout, Grids

_DEFAULT_FPS = 2.0
_SECONDS_KEY = "second_per_grid_ts"
# Rotary angles are computed in float32, which cannot tell later positions apart.
_LAST_TIME = 2**24
# The authors' bounds for a file: on its frames, on a frame's tokens, and on all its tokens.
_MIN_FRAMES, _MAX_FRAMES = 4, 768
_MIN_FRAME_TOKENS, _MAX_FRAME_TOKENS = 128, 768
_MAX_FILE_TOKENS = 115_200


@dataclass(frozen=True, kw_only=True)
class VideoOptions(PixelOptions):
    fps: float | None = option(
        None,
        "Frames to take for each second of a file; the rate of given frames without timing.",
        above=0,
        per_item=True,
    )
    nframes: int | None = option(None, "Frames to take from a file, in place of fps.", minimum=2, per_item=True)


class Videos(Grids, VideoModality[VideoOptions, GridLayout]):
    kind = "video"
    options_type = VideoOptions
    timing_keys = (_SECONDS_KEY,)

    def choose_frames(self, clip: Clip, options: VideoOptions) -> FrameChoice:
        step = self.vision.frames_per_step
        if options.nframes and options.fps:
            raise InputError("fps and nframes both say how many frames to take. Give one of them.")
        if options.nframes:
            wanted: float = round(options.nframes / step) * step
        else:
            wanted = min(max(clip.duration * (options.fps or _DEFAULT_FPS), _MIN_FRAMES), _MAX_FRAMES)
        return FrameChoice(count=int(min(wanted, clip.num_frames) // step) * step)

    def frame_use(self, layout: GridLayout) -> FrameUse:
        (steps, down, across), unit = layout.grid, self.vision.token_side
        count = steps * self.vision.frames_per_step
        return FrameUse(count=count, width=across * unit, height=down * unit, resample=self.resample)

    def layout(self, size: VideoSize, options: VideoOptions, budget: Budget) -> GridLayout:
        if isinstance(size, SampledSize):
            options = self._for_file(size.num_frames, options)
        steps = -(-size.num_frames // self.vision.frames_per_step)
        layout, rate = self._layout(size, steps, options, budget), _own_rate(size)
        if options.nframes:
            layout = _warned(layout, "nframes has no effect: frames that are given are all used.")
        own_seconds = self.vision.frames_per_step / rate if rate else None
        return self._timed(layout, own_seconds, options.fps, stretch=steps / layout.grid[0])

    def preprocess(self, item: Video, layout: GridLayout) -> Iterator[Piece]:
        steps = layout.grid[0]
        for step in np.reshape(thin_frames(len(item.frames), steps * self.vision.frames_per_step), (steps, -1)):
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

    def _for_file(self, count: int, options: VideoOptions) -> VideoOptions:
        """The more frames, the fewer pixels for each. `fps` and `nframes` have done their work."""
        area = self.vision.token_side**2
        least = _MIN_FRAME_TOKENS * area if options.min_pixels == self.options.min_pixels else options.min_pixels
        share = _MAX_FILE_TOKENS * area * self.vision.frames_per_step // count
        most = min(max(min(_MAX_FRAME_TOKENS * area, share), int(1.05 * least)), options.max_pixels)
        return replace(options, min_pixels=min(least, most), max_pixels=most, fps=None, nframes=None)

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
    except (TypeError, ValueError, RuntimeError, OverflowError):
        seconds = torch.empty(0)
    if len(seconds) != count or not (seconds > 0).all():
        raise InputError(f"{_SECONDS_KEY} must hold a positive number for each of the {count} video(s).")
    return seconds.tolist()


def _warned(layout: GridLayout, warning: str) -> GridLayout:
    return replace(layout, warnings=(*layout.warnings, warning))
