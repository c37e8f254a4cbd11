"""What a family and the loader tell each other about the frames of a video file."""

from dataclasses import dataclass

from PIL.Image import Resampling

from omnizoo.types import VideoSize


@dataclass(frozen=True, kw_only=True)
class Clip:
    """A video file, before any of its frames are chosen."""

    num_frames: int
    duration: float


@dataclass(frozen=True, kw_only=True)
class FrameChoice:
    """The frames on screen at `count` evenly spaced moments; never more than the file has, and one at least."""

    count: int
    start: float = 0.0
    """The first moment, in seconds."""
    stop: float | None = None
    """The last moment. None: that of the file's last frame."""


@dataclass(frozen=True, kw_only=True)
class SampledSize(VideoSize):
    """Of frames that were chosen from a file, rather than handed over. It always has timestamps and a duration."""


@dataclass(frozen=True, kw_only=True)
class FrameUse:
    """`preprocess` takes `count` of the frames, at `linspace(0, last, count).round()`, and first resizes each so."""

    count: int
    width: int
    height: int
    resample: Resampling = Resampling.BICUBIC
