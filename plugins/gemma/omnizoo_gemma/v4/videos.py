"""A video is its frames, each a small picture after its time in words."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from PIL.Image import fromarray

from omnizoo.plugin import (
    Budget,
    Clip,
    Embedded,
    Features,
    FrameChoice,
    FrameUse,
    InputError,
    Layout,
    Limit,
    Piece,
    Rows,
    SampledSize,
    Video,
    VideoModality,
    VideoSize,
    embedding_rows,
    option,
    thin_frames,
)
from omnizoo_gemma.v4.images import Pictures, TokenBudget

_ASSUMED_FPS = 24


@dataclass(frozen=True, kw_only=True)
class VideoOptions(TokenBudget):
    max_soft_tokens: Literal[70, 140, 280, 560, 1120] = option(
        70, "The most tokens for a picture, or for a frame.", per_item=True
    )
    fps: float | None = option(
        None,
        "Frames to take for each second of a file; the rate of given frames without timing.",
        minimum=1e-6,
        maximum=1e6,
        per_item=True,
    )
    num_frames: int | None = option(None, "Frames to take from a file, in place of fps.", minimum=1, per_item=True)


@dataclass(frozen=True, kw_only=True)
class Frames(Layout):
    seconds: tuple[int, ...]
    """The time of each, rounded down."""


class Videos(Pictures, VideoModality[VideoOptions, Frames]):
    kind = "video"
    placeholder = "<|video|>"
    defaults = VideoOptions()

    def choose_frames(self, clip: Clip, options: VideoOptions) -> FrameChoice:
        """The first frame of each of so many equal parts."""
        if options.num_frames and options.fps:
            raise InputError("fps and num_frames both say how many frames to take. Give one of them.")
        fps = options.fps or self.processor.get("fps")
        wanted = options.num_frames or (int(clip.duration * fps) if fps else self.processor.get("num_frames", 32))
        count = max(min(wanted, clip.num_frames), 1)
        return FrameChoice(count=count, stop=clip.duration * (count - 1) / count)

    def frame_use(self, layout: Frames) -> FrameUse:
        seen = layout.seen_size
        assert seen is not None
        return FrameUse(count=len(layout.seconds), width=seen.width, height=seen.height, resample=self.resample)

    def layout(self, size: VideoSize, options: VideoOptions, budget: Budget) -> Frames:
        """Frames are already coarse, so a budget drops some before it shrinks the last."""
        frame, count = self._picture(size, options, budget), size.num_frames
        warnings = [*frame.warnings, *_remarks(size, options)]
        if budget.max_rows is not None and (most := max(budget.max_rows // frame.num_rows, 1)) < count:
            count = most
            warnings.append(f"{size} was thinned to {count} frames to fit the limits.")
        times, fps = size.timestamps, options.fps or _ASSUMED_FPS
        return Frames(
            num_rows=count * frame.num_rows,
            piece_costs=frame.piece_costs * count,
            seen_size=frame.seen_size,
            warnings=tuple(warnings),
            seconds=tuple(int(times[index] if times else index / fps) for index in thin_frames(size.num_frames, count)),
        )

    def replace(self, layout: Frames, index: int) -> list[str | Rows]:
        span = self._span(layout.num_rows // len(layout.seconds))
        return [part for time in layout.seconds for part in (" ", f"{time // 60:02}:{time % 60:02} ", *span)][1:]

    def preprocess(self, item: Video, layout: Frames) -> Iterator[Piece]:
        for index in thin_frames(len(item.frames), len(layout.seconds)):
            yield self._piece(fromarray(item.frames[index]), layout)

    def dummy(self, limit: Limit, options: VideoOptions) -> list[VideoSize]:
        frame = self._fullest(options)
        return [VideoSize(width=frame.width, height=frame.height, num_frames=limit.num_frames or 1)]

    def from_embeddings(self, data: Any, options: VideoOptions) -> list[Embedded]:
        videos = embedding_rows(data, "video_embeds", beside=("timestamps",))
        try:
            given = data["timestamps"] if isinstance(data, Mapping) else ()
            times = [torch.as_tensor(entry, dtype=torch.float64).flatten() for entry in given]
        except (KeyError, TypeError, ValueError, RuntimeError, OverflowError):
            times = []
        if len(times) != len(videos) or not all(
            len(own) and len(rows) % len(own) == 0 and ((own >= 0) & own.isfinite()).all()
            for rows, own in zip(videos, times, strict=True)
        ):
            raise InputError("timestamps must list, for each video, the seconds of its frames, which have equal rows.")
        return [
            Embedded(layout=Frames(num_rows=len(rows), seconds=tuple(map(int, own))), features=Features(rows=rows))
            for rows, own in zip(videos, times, strict=True)
        ]

    def to_embeddings(self, items: Sequence[Embedded]) -> dict[str, Any]:
        layouts: list[Any] = [item.layout for item in items]
        times = [torch.tensor(layout.seconds, dtype=torch.float64) for layout in layouts]
        return {**super().to_embeddings(items), "timestamps": times}


def _remarks(size: VideoSize, options: VideoOptions) -> Iterator[str]:
    if isinstance(size, SampledSize):
        return
    if options.num_frames:
        yield "num_frames has no effect: frames that are given are all used."
    if size.timestamps and options.fps:
        yield "fps has no effect: the video has its own timestamps."
    if not size.timestamps and not options.fps:
        yield f"The frames have no timing, so the model is told {_ASSUMED_FPS} a second. Set fps to their rate."
