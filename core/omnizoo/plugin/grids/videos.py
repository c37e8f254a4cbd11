"""Video: each time step, usually a pair of frames, is a grid of tokens, with its time in words."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL.Image import fromarray

from omnizoo.checkpoint import Checkpoint
from omnizoo.fields import option
from omnizoo.layers import RotaryTowerSpec, Weights
from omnizoo.media.frame_selection import Clip, FrameChoice, FrameUse, SampledSize, thin_frames
from omnizoo.plugin.grids.geometry import AreaOptions, Sizing
from omnizoo.plugin.grids.steps import GridLayout, Grids
from omnizoo.plugin.modality import Budget, Embedded, Encoder, Limit, Piece, Rows, VideoModality
from omnizoo.types import InputError, Video, VideoSize

_ASSUMED_FPS = 24


@dataclass(frozen=True, kw_only=True)
class VideoOptions(AreaOptions):
    fps: float | None = option(
        None,
        "Frames to take for each second of a file; the rate of given frames without timing.",
        above=0,
        per_item=True,
    )
    num_frames: int | None = option(None, "Frames to take from a file, in place of fps.", minimum=1, per_item=True)
    cap_pixels_per_frame: bool = option(False, "Keep each frame within 768 tokens, however few there are.")


class GridVideos(Grids, VideoModality[VideoOptions, GridLayout]):
    """All frames share one bound on their area. Each time step is placed like a picture."""

    kind = "video"
    defaults = VideoOptions(min_pixels=4096, max_pixels=25165824)

    def __init__(
        self,
        checkpoint: Checkpoint,
        tower: RotaryTowerSpec,
        encoder: Callable[[Weights], Encoder],
        *,
        markers: tuple[str, str, str],
        time_format: str,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        """`time_format.format` writes a step's time in seconds."""
        super().__init__(checkpoint, tower, encoder, markers=markers, settings=settings)
        self.time_format = time_format

    def choose_frames(self, clip: Clip, options: VideoOptions) -> FrameChoice:
        if options.num_frames and options.fps:
            raise InputError("fps and num_frames both say how many frames to take. Give one of them.")
        return FrameChoice(count=options.num_frames) if options.num_frames else self.frames_at_rate(clip, options.fps)

    def frames_at_rate(self, clip: Clip, fps: float | None) -> FrameChoice:
        """The frames of a file, at the user's rate or else at the family's."""
        by_rate = int(clip.duration * (fps or self.processor.get("fps", 2)))
        bounded = min(max(by_rate, self.processor.get("min_frames", 4)), self.processor.get("max_frames", 768))
        return FrameChoice(count=bounded)

    def step_time(self, seconds: Sequence[float]) -> float:
        """From those of its frames."""
        return (seconds[0] + seconds[-1]) / 2

    def timed_step(self, grid: list[str | Rows], seconds: float) -> list[str | Rows]:
        """One step in the prompt. `grid` is its markers and rows."""
        return [self.time_format.format(seconds), *grid]

    def frame_use(self, layout: GridLayout) -> FrameUse:
        count, unit = layout.steps * self.tower.frames_per_step, self.tower.token_side
        return FrameUse(count=count, width=layout.across * unit, height=layout.down * unit, resample=self.resample)

    def layout(self, size: VideoSize, options: VideoOptions, budget: Budget) -> GridLayout:
        sizing = self._sizing(size.num_frames, options)
        steps = sizing.frames // self.tower.frames_per_step
        layout = self._within(budget, size, steps, *sizing.grid(size.height, size.width))
        times = np.array(size.timestamps or np.arange(size.num_frames) / (options.fps or _ASSUMED_FPS))
        seconds = tuple(map(self.step_time, times[self._frames_by_step(size.num_frames, layout)].tolist()))
        return replace(layout, seconds=seconds, warnings=(*layout.warnings, *_remarks(size, options)))

    def replace(self, layout: GridLayout, index: int) -> list[str | Rows]:
        return [part for time in layout.seconds for part in self.timed_step(self._step(layout), time)]

    def preprocess(self, item: Video, layout: GridLayout) -> Iterator[Piece]:
        for step in self._frames_by_step(len(item.frames), layout):
            yield self._piece([fromarray(item.frames[index]) for index in step], layout)

    def dummy(self, limit: Limit, options: VideoOptions) -> list[VideoSize]:
        """Frames share one area, so a short video has the largest piece, and any length may have the most rows."""
        step = self.tower.frames_per_step
        longest = limit.num_frames or step
        sizes = []
        for count in (min(step, longest), longest):
            height, width = self._sizing(count, options).costliest(limit)
            sizes.append(VideoSize(width=width, height=height, num_frames=count))
        between = [replace(size, num_frames=count) for size in sizes for count in range(step, longest, step)]
        fullest = max([*sizes, *between], key=lambda size: self.layout(size, options, Budget()).num_rows)
        return list(dict.fromkeys([sizes[0], fullest]))

    def from_embeddings(self, data: Any, options: VideoOptions) -> list[Embedded]:
        items: list[Any] = self._embedded(data, "timestamps")
        steps = [item.layout.steps for item in items]
        try:
            times = [torch.as_tensor(entry, dtype=torch.float64).flatten() for entry in data.get("timestamps")]
        except (TypeError, ValueError, RuntimeError, OverflowError):
            times = []
        if sum(map(len, times)) != sum(steps) or not torch.cat(times).isfinite().all():
            raise InputError(f"timestamps must hold the seconds of each time step of each video: {steps} numbers.")
        return [
            replace(item, layout=replace(item.layout, seconds=tuple(seconds.tolist())))
            for item, seconds in zip(items, torch.cat(times).split(steps), strict=True)
        ]

    def to_embeddings(self, items: Sequence[Embedded]) -> dict[str, Any]:
        layouts: list[Any] = [item.layout for item in items]
        times = [torch.tensor(layout.seconds, dtype=torch.float64) for layout in layouts]
        return super().to_embeddings(items) | {"timestamps": times}

    def _sizing(self, count: int, options: VideoOptions) -> Sizing:
        unit, most = self.tower.token_side, options.max_pixels
        if options.cap_pixels_per_frame:
            cap = self.processor.get("max_video_tokens", 768) * unit**2
            most = count * max(min(cap, most // count), int(options.min_pixels * 1.05), 1)
        return Sizing(
            unit=unit, least=options.min_pixels, most=most, frames=count + -count % self.tower.frames_per_step
        )

    def _frames_by_step(self, given: int, layout: GridLayout) -> NDArray[np.int64]:
        return np.reshape(thin_frames(given, layout.steps * self.tower.frames_per_step), (layout.steps, -1))


def _remarks(size: VideoSize, options: VideoOptions) -> Iterator[str]:
    if isinstance(size, SampledSize):
        return
    if options.num_frames:
        yield "num_frames has no effect: frames that are given are all used."
    if size.timestamps and options.fps:
        yield "fps has no effect: the video has its own timestamps."
    if not size.timestamps and not options.fps:
        yield f"The frames have no timing, so the model is told {_ASSUMED_FPS} a second. Set fps to their rate."
