"""Pictures and video. A video is a run of pictures, each made of two frames and followed by its time."""

from collections.abc import Callable, Sequence
from typing import Any

from omnizoo.layers import CLIP_MEAN, CLIP_STD, RotaryTowerSpec, Weights
from omnizoo.plugin import Checkpoint, Clip, Encoder, FrameChoice, GridImages, GridVideos, Rows

_MARKERS = ("<|begin_of_image|>", "<|image|>", "<|end_of_image|>")
_VIDEO_OPENING, _VIDEO_CLOSING = "<|begin_of_video|>", "<|end_of_video|>"


class Images(GridImages):
    def __init__(self, checkpoint: Checkpoint, tower: RotaryTowerSpec, encoder: Callable[[Weights], Encoder]) -> None:
        super().__init__(checkpoint, tower, encoder, markers=_MARKERS, settings=_settings(max_pixels=9_633_792))
        self.counted_frames = tower.frames_per_step


class Videos(GridVideos):
    """As `Glm46VProcessor` makes them."""

    time_format = "{:.1f} seconds"

    def __init__(self, checkpoint: Checkpoint, tower: RotaryTowerSpec, encoder: Callable[[Weights], Encoder]) -> None:
        settings = _settings(max_pixels=47_040_000)
        super().__init__(checkpoint, tower, encoder, markers=_MARKERS, time_format=self.time_format, settings=settings)
        self.placeholder = f"{_VIDEO_OPENING}<|video|>{_VIDEO_CLOSING}"

    def frames_at_rate(self, clip: Clip, fps: float | None) -> FrameChoice:
        return _steadily(clip, fps or (6 if clip.duration <= 30 else 2 if clip.duration <= 300 else 1), most=640)

    def step_time(self, seconds: Sequence[float]) -> float:
        return seconds[0]

    def timed_step(self, grid: list[str | Rows], seconds: float) -> list[str | Rows]:
        return [*grid, self.time_format.format(seconds)]

    def replace(self, layout: Any, index: int) -> list[str | Rows]:
        return [_VIDEO_OPENING, *super().replace(layout, index), _VIDEO_CLOSING]


class WholeSecondVideos(Videos):
    """As `Glm4vProcessor` makes them."""

    time_format = "{:d}"

    def frames_at_rate(self, clip: Clip, fps: float | None) -> FrameChoice:
        fps = fps or self.processor.get("fps", 2)
        return _steadily(clip, fps, most=int(fps * self.processor.get("max_duration", 300)))

    def timed_step(self, grid: list[str | Rows], seconds: float) -> list[str | Rows]:
        return super().timed_step(grid, int(seconds))


def _settings(max_pixels: int) -> dict[str, Any]:
    size = {"shortest_edge": 12_544, "longest_edge": max_pixels}
    return {"size": size, "image_mean": CLIP_MEAN, "image_std": CLIP_STD}


def _steadily(clip: Clip, fps: float, most: int) -> FrameChoice:
    """From the start at that rate, or if that is too many, `most` from the whole clip."""
    count = max(int(clip.duration * fps), 1)
    return FrameChoice(count=most) if count > most else FrameChoice(count=count, stop=(count - 1) / fps)
