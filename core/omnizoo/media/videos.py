"""Video from a file: which of its frames are taken. They are decoded only when loaded."""

import copy
import hashlib
import math
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from omnizoo.log import logger
from omnizoo.media.blobs import Blob, is_blob, open_blob
from omnizoo.media.frames import Frames
from omnizoo.media.images import open_images
from omnizoo.media.sampling import Clip, FrameChoice, FrameUse, SampledSize
from omnizoo.media.settings import MediaLimits, MediaSettings, VideoSettings
from omnizoo.media.source import Source
from omnizoo.media.video_decoding import decode_frames, scan_video
from omnizoo.media.worker import run_in_worker
from omnizoo.types import InputError, Video, VideoSize

Chooser = Callable[[Clip], FrameChoice]

_FRAME_LIST = re.compile(r"\s*data:video/jpeg;base64,", re.IGNORECASE)


def load_video(source: Any, fps: float | None = None, num_frames: int | None = None) -> Video:
    """Upright RGB frames of a file: `fps` for each second, or `num_frames` evenly, or with neither all of them.

    With both, `num_frames` is the most. Frames that are handed over as such are all kept.
    """
    settings = MediaSettings(video=VideoSettings(fps=fps, num_frames=num_frames))
    video = open_video(source, settings, lambda clip: FrameChoice(count=clip.num_frames))
    for warning in video.warnings:
        logger.warning("load_video: %s", warning)
    return video.load()


def open_video(
    source: Any, settings: MediaSettings, choose: Chooser, max_frames: int | None = None
) -> Source[Video, VideoSize]:
    """`choose` is asked unless the settings say which frames to take. `max_frames` is from `limit_mm_per_prompt`."""
    if settings.video.num_frames == 0:
        raise InputError("num_frames must be at least 1, or -1 for all frames.")
    fps = settings.video.fps
    if isinstance(source, str) and (header := _FRAME_LIST.match(source)):
        source, fps = (_listed_frames(source[header.end() :], settings), {"fps": fps}), None
    elif is_blob(source):
        return VideoFile(open_blob(source, settings.limits), settings, choose, max_frames)
    frames = Frames(source)
    if fps or (settings.video.num_frames or -1) in range(frames.size.num_frames):
        frames.warnings = ("fps and num_frames choose among a file's frames; frames that are given are all used.",)
    return frames


class VideoFile(Source[Video, VideoSize]):
    def __init__(self, blob: Blob, settings: MediaSettings, choose: Chooser, max_frames: int | None) -> None:
        self._blob, self._limits = blob, settings.limits
        track = run_in_worker(scan_video, blob.content, self._limits, seconds=self._limits.max_decode_seconds)
        self.start, self.warnings, self._picture = track.start, track.warnings, track.picture
        width, height = track.picture.size
        self.clip = clip = Clip(num_frames=len(track.times), duration=track.duration)
        choice = _asked_for(settings.video, clip) or choose(clip)
        count = max(min(choice.count, clip.num_frames), 1)
        if max_frames is not None and count > max_frames:
            self.warnings += (f"{max_frames} frames were taken, not {count}, as limit_mm_per_prompt declares.",)
            count = max_frames
        self._numbers, times = frames_at(track.times, replace(choice, count=count))
        self._places = None if track.places is None else track.places[self._numbers]
        self.size = SampledSize(
            width=width, height=height, num_frames=count, timestamps=tuple(times.tolist()), duration=clip.duration
        )
        self._use = FrameUse(count=count, width=width, height=height)

    def narrowed(self, use: FrameUse) -> Self:
        narrow = copy.copy(self)
        shrinks = use.width * use.height < self.size.width * self.size.height
        narrow._use = use if shrinks else replace(use, width=self.size.width, height=self.size.height)
        return narrow

    def digest(self) -> bytes:
        return hashlib.sha256(b"video file" + self._blob.digest() + self._numbers.tobytes()).digest()

    def load(self) -> Video:
        use, count = self._use, self.size.num_frames
        kept = np.linspace(0, count - 1, min(use.count, count)).round().astype(int)
        _check_room(len(kept), use.width, use.height, self._limits)
        frames = run_in_worker(
            decode_frames,
            self._blob.content,
            self._picture,
            self._numbers[kept].tolist(),
            None if self._places is None else self._places[kept],
            (use.width, use.height),
            use.resample,
            seconds=self._limits.max_decode_seconds,
        )
        self._blob.require_unchanged()
        assert self.size.timestamps is not None
        return Video(frames, tuple(self.size.timestamps[index] for index in kept), self.size.duration)


def _listed_frames(payload: str, settings: MediaSettings) -> list[Any]:
    """vLLM's form: pictures in base64, with commas between them."""
    images = [open_images(f"data:;base64,{part}", settings, every_page=False)[0] for part in payload.split(",")]
    largest = max((image.size for image in images), key=lambda size: size.width * size.height)
    _check_room(len(images), largest.width, largest.height, settings.limits)
    return [image.load() for image in images]


def _asked_for(settings: VideoSettings, clip: Clip) -> FrameChoice | None:
    most = clip.num_frames if settings.num_frames in (None, -1) else min(settings.num_frames or 1, clip.num_frames)
    if settings.fps is None:
        return None if settings.num_frames is None else FrameChoice(count=most)
    count = max(math.floor(min(clip.duration * settings.fps, most + 1) + 0.5), 1)
    return FrameChoice(count=most) if count > most else FrameChoice(count=count, stop=(count - 1) / settings.fps)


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


def _check_room(count: int, width: int, height: int, limits: MediaLimits) -> None:
    if (size := count * width * height * 3) > limits.max_download_bytes:
        raise InputError(
            f"{count} frames of {width}x{height} take {size} bytes, and max_download_bytes in media_limits "
            f"is {limits.max_download_bytes}. Take fewer with fps or num_frames, or raise the limit."
        )
