"""Which frames of a video are taken: what a family and the loader tell each other, and the arithmetic."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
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
    """`preprocess` takes the `count` frames that `thin_frames` names, and first resizes each so."""

    count: int
    width: int
    height: int
    resample: Resampling = Resampling.BICUBIC


def thin_frames(num_frames: int, count: int) -> list[int]:
    """The indices of `count` frames, evenly from the first to the last. Of too few, the last is repeated."""
    return [min(round(index), num_frames - 1) for index in np.linspace(0, max(num_frames, count) - 1, count)]


def frames_at(times: NDArray[np.float64], choice: FrameChoice) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """The numbers of the frames that are on screen at evenly spaced moments, and their times."""
    if choice.count == len(times):
        return np.arange(len(times)), times
    last, step = len(times) - 1, times[-1] / (len(times) - 1)
    stop = times[-1] if choice.stop is None else choice.stop
    if np.abs(times - step * np.arange(len(times))).max() < step / 4:
        # At a steady rate, by number: times that the container has rounded must not decide a tie.
        numbers = np.linspace(choice.start / step, last if choice.stop is None else stop / step, choice.count)
        numbers = numbers.round().clip(0, last).astype(np.int64)
        return numbers, times[numbers]
    moments = np.linspace(choice.start, stop, choice.count)
    slack = min(np.median(np.diff(times)), 1 / 24) / 2
    chosen = (np.searchsorted(times, moments + slack, "right") - 1).clip(0, last)
    # A screen recorder writes nothing while the picture stands still, so one frame may serve several moments.
    return chosen, np.where(np.diff(chosen, prepend=-1) == 0, np.maximum(moments, times[chosen]), times[chosen])
