"""A video as one tile for each frame, with its times written out in the text between them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

from PIL.Image import fromarray

from omnizoo.layers import Weights
from omnizoo.plugin import (
    Budget,
    Clip,
    Embedded,
    Encoder,
    Features,
    FrameChoice,
    FrameUse,
    ImageSize,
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
from omnizoo_smolvlm.encoder import TileSpec
from omnizoo_smolvlm.tiles import LARGEST_EDGE, Pixels, TileSideOptions, overview, with_bare_edge, with_longest_edge

_DEFAULT_FPS = 24
_SKIPPED_SECONDS = 1  # at each end of a long file
_TIMING_KEYS = ("video_timestamps", "video_durations")


@dataclass(frozen=True, kw_only=True)
class VideoOptions(TileSideOptions):
    video_size: int = option(
        1456, 'A frame\'s longer side before it becomes a tile; also {"longest_edge": N}.', minimum=1
    )
    fps: float | None = option(
        None,
        "Frames to take for each second of a file; the rate of given frames without timing.",
        above=0,
        per_item=True,
    )
    max_frames: int = option(64, "The most frames to take from a file.", minimum=1)

    @classmethod
    def normalize(cls, values: dict[str, Any]) -> dict[str, Any]:
        return with_bare_edge(super().normalize(values), "video_size")


@dataclass(frozen=True, kw_only=True)
class VideoLayout(Layout):
    timestamps: tuple[int, ...]
    """Of the frames that are kept, in whole seconds."""
    duration: int
    scaled: tuple[int, int] = (0, 0)
    """Width and height after the first of two resizes."""


class Videos(VideoModality[VideoOptions, VideoLayout]):
    placeholder = "<video>"

    def __init__(self, tile: TileSpec, processor: Mapping[str, Any], encoder: Callable[[Weights], Encoder]) -> None:
        self.tile = tile
        self.pixels = Pixels(tile, processor)
        sampling = processor.get("video_sampling", {})
        video_size = sampling.get("video_size") or processor.get("size")
        self.options = VideoOptions().updated({"video_size": video_size, "max_frames": sampling.get("max_frames")})
        self.file_fps = sampling.get("fps") or 1
        self.encoder = encoder

    def choose_frames(self, clip: Clip, options: VideoOptions) -> FrameChoice:
        fps = options.fps or self.file_fps
        count = round(min(fps * clip.duration, options.max_frames))
        # The authors multiply by the rate here, although dividing would give seconds.
        if clip.duration - 2 * _SKIPPED_SECONDS > options.max_frames * fps:
            return FrameChoice(count=count, start=_SKIPPED_SECONDS, stop=clip.duration - _SKIPPED_SECONDS)
        return FrameChoice(count=count)

    def frame_use(self, layout: VideoLayout) -> FrameUse:
        width, height = layout.scaled
        return FrameUse(count=len(layout.timestamps), width=width, height=height, resample=self.pixels.resample)

    def layout(self, size: VideoSize, options: VideoOptions, budget: Budget) -> VideoLayout:
        options.require_side(self.tile)
        count = size.num_frames
        kept = count if budget.max_rows is None else max(min(count, budget.max_rows // self.tile.num_rows), 1)
        fps = None if isinstance(size, SampledSize) else options.fps  # there it has chosen the frames
        layout = self._timed(count, kept, size.timestamps, size.duration, fps)
        warnings = list(layout.warnings)
        if not isinstance(size, SampledSize) and count > options.max_frames != self.options.max_frames:
            warnings.append("max_frames has no effect: frames that are given are all used.")
        if kept < count:
            warnings.append(f"{size} was thinned to {kept} frames to fit the limits.")
        if options.video_size > LARGEST_EDGE:
            warnings.append(f"video_size was lowered from {options.video_size} to its cap of {LARGEST_EDGE}.")
        scaled = with_longest_edge(size.width, size.height, min(options.video_size, LARGEST_EDGE), even=True)
        return replace(layout, piece_costs=(self.tile.num_patches,) * kept, scaled=scaled, warnings=tuple(warnings))

    def replace(self, layout: VideoLayout, index: int) -> list[str | Rows]:
        # It loads every language that it knows, which prompts without video need not wait for.
        from num2words import num2words  # type: ignore[import-untyped]

        count, duration = num2words(len(layout.timestamps)), timedelta(seconds=layout.duration)
        parts: list[str | Rows] = [
            f"You are provided the following series of {count} frames from a {duration} [H:MM:SS] video.\n"
        ]
        for time in layout.timestamps:
            parts += [f"\nFrame from {time // 60:02}:{time % 60:02}:", *overview(self.tile)]
        return [*parts, "\n\n"]

    def preprocess(self, item: Video, layout: VideoLayout) -> Iterator[Piece]:
        for index in thin_frames(len(item.frames), len(layout.timestamps)):
            frame = fromarray(item.frames[index]).resize(layout.scaled, self.pixels.resample)
            yield self.pixels.piece(frame.resize((self.tile.side, self.tile.side), self.pixels.resample))

    def dummy(self, limit: Limit, options: VideoOptions) -> list[VideoSize]:
        # A frame of any size becomes one tile.
        width, height = limit.width or self.tile.side, limit.height or self.tile.side
        return [VideoSize(width=width, height=height, num_frames=limit.num_frames or 1)]

    def from_embeddings(self, data: Any, options: VideoOptions) -> list[Embedded]:
        tensors = embedding_rows(data, "video_embeds", beside=_TIMING_KEYS)
        items = []
        for rows, timestamps, duration in zip(tensors, *_given_timing(data, len(tensors)), strict=True):
            count, spare = divmod(len(rows), self.tile.num_rows)
            if spare:
                raise InputError(f"video_embeds needs {self.tile.num_rows} rows a frame, but a video has {len(rows)}.")
            if timestamps is not None and len(timestamps) != count:
                raise InputError(f"video_timestamps has {len(timestamps)} time(s) for a video of {count} frame(s).")
            layout = self._timed(count, count, timestamps, duration, options.fps)
            if options.fps and timestamps is None and len(tensors) > 1:
                warning = f"Embeddings passed together share fps={options.fps:g}; see video_timestamps."
                layout = replace(layout, warnings=(warning,))
            items.append(Embedded(layout=layout, features=Features(rows=rows)))
        return items

    def to_embeddings(self, items: Sequence[Embedded]) -> dict[str, Any]:
        layouts: list[Any] = [item.layout for item in items]
        return {
            "video_embeds": [item.features.rows for item in items],
            "video_timestamps": [list(layout.timestamps) for layout in layouts],
            "video_durations": [layout.duration for layout in layouts],
        }

    def _timed(
        self, count: int, kept: int, own_times: Sequence[float] | None, duration: float | None, fps: float | None
    ) -> VideoLayout:
        """The layout of `kept` of `count` frames. Their own times come before `fps`."""
        times = own_times or [index / (fps or _DEFAULT_FPS) for index in range(count)]
        duration = times[-1] if duration is None else duration
        if not all(0 <= time < timedelta.max.total_seconds() for time in (*times, duration)):
            raise InputError("its times are negative or too large. Check fps, its timestamps and its duration.")
        return VideoLayout(
            num_rows=kept * self.tile.num_rows,
            timestamps=tuple(int(times[index]) for index in thin_frames(count, kept)),
            duration=int(duration),
            seen_size=ImageSize(width=self.tile.side, height=self.tile.side),
            warnings=("fps has no effect: the video has its own timing.",) if fps and own_times else (),
        )


def _given_timing(data: Any, count: int) -> tuple[list[Any], list[Any]]:
    """Each video's timestamps and each video's duration, with None for what is not given."""
    times, durations = (data.get(key) if isinstance(data, Mapping) else None for key in _TIMING_KEYS)
    try:
        times = [None] * count if times is None else [[float(time) for time in video] for video in times]
        durations = [None] * count if durations is None else [float(duration) for duration in durations]
    except (TypeError, ValueError, OverflowError):
        times = durations = []
    if not len(times) == len(durations) == count:
        raise InputError(
            f"For each of the {count} video(s), video_timestamps needs a list of seconds and video_durations a number."
        )
    return times, durations
