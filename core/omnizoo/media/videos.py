"""Video from a file, whose frames are chosen at once but decoded only when loaded, or from given frames."""

import copy
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from omnizoo.fields import checked
from omnizoo.log import logger
from omnizoo.media.arrays import as_numpy, is_array
from omnizoo.media.blobs import Blob, is_blob, open_blob
from omnizoo.media.decoders.appearance import pixels_of
from omnizoo.media.decoders.videos import decode_frames, decoder_bytes, scan_video
from omnizoo.media.frame_selection import Clip, FrameChoice, FrameUse, SampledSize, frames_at, thin_frames
from omnizoo.media.images import open_images
from omnizoo.media.settings import MediaLimits, MediaSettings, VideoSettings
from omnizoo.media.source import Source, digest_of
from omnizoo.types import ImageSize, InputError, Video, VideoSize
from omnizoo.work import current_work

Chooser = Callable[[Clip], FrameChoice]

FRAME_LIST = re.compile(r"\s*data:video/jpeg;base64,", re.IGNORECASE)
"""vLLM's form of a video: pictures in base64, with commas between them."""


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
    if isinstance(source, str) and (header := FRAME_LIST.match(source)):
        source, fps = ([f"data:;base64,{part}" for part in source[header.end() :].split(",")], {"fps": fps}), None
    elif is_blob(source):
        return VideoFile(open_blob(source, settings.limits, settings.room), settings.video, choose, max_frames)
    frames = _GivenFrames(source, settings)
    if fps or (settings.video.num_frames or -1) in range(frames.size.num_frames):
        frames.warnings += ("fps and num_frames choose among a file's frames; frames that are given are all used.",)
    return frames


def has_timing(source: Any) -> bool:
    return isinstance(source, tuple | list) and len(source) == 2 and isinstance(source[1], Mapping)


class VideoFile(Source[Video, VideoSize]):
    def __init__(self, blob: Blob, settings: VideoSettings, choose: Chooser, max_frames: int | None) -> None:
        track = blob.decode(scan_video)
        self.warnings, (width, height) = track.warnings, track.size
        self.clip = clip = Clip(num_frames=len(track.times), duration=track.duration)
        choice = _asked_for(settings, clip) or choose(clip)
        count = max(min(choice.count, clip.num_frames), 1)
        if max_frames is not None and count > max_frames:
            self.warnings += (f"{max_frames} frames were taken, not {count}, as limit_mm_per_prompt declares.",)
            count = max_frames
        numbers, times = frames_at(track.times, replace(choice, count=count))
        self._blob, self._track = blob, track[numbers]
        self.size = SampledSize(
            width=width, height=height, num_frames=count, timestamps=tuple(times.tolist()), duration=clip.duration
        )
        self._set_use(FrameUse(count=count, width=width, height=height))

    def narrowed(self, use: FrameUse) -> Self:
        narrow = copy.copy(self)
        shrinks = use.width * use.height < self.size.width * self.size.height
        narrow._set_use(use if shrinks else replace(use, width=self.size.width, height=self.size.height))
        return narrow

    def digest(self) -> bytes:
        return digest_of("video file", self._blob.digest(), self._track.numbers)

    def load(self) -> Video:
        use, count = self._use, self.size.num_frames
        kept = thin_frames(count, min(use.count, count))
        _check_room(len(kept), use.width, use.height, self._blob.limits)
        frames = self._blob.decode(decode_frames, self._track[np.array(kept)], (use.width, use.height), use.resample)
        assert self.size.timestamps is not None
        return Video(frames, tuple(self.size.timestamps[index] for index in kept), self.size.duration)

    def _set_use(self, use: FrameUse) -> None:
        self._use = use
        frames = min(use.count, self.size.num_frames) * use.width * use.height * 3
        self.loading_bytes = 2 * frames + decoder_bytes(self._blob, self._track)  # the worker's frames, and ours


class _GivenFrames(Source[Video, VideoSize]):
    """From a `Video`, a 4-D array, a list of pictures, or one of those paired with a dict of timing."""

    def __init__(self, source: Any, settings: MediaSettings) -> None:
        timestamps: Any = None
        duration = None
        metadata: Mapping[str, Any] = {}
        if isinstance(source, Video):
            source, timestamps, duration = source.frames, source.timestamps, source.duration
        elif has_timing(source):
            source, metadata = source
        self._frames = frames = _frames_of(source, settings)
        if isinstance(frames, list):
            count, height, width = len(frames), frames[0].size.height, frames[0].size.width
            self.hashing_bytes = max(frame.hashing_bytes for frame in frames)
            self.loading_bytes = count * height * width * 3 + max(frame.loading_bytes for frame in frames)
            self.warnings = tuple(dict.fromkeys(warning for frame in frames for warning in frame.warnings))
        else:
            count, height, width, _ = frames.shape
        fps, total, stated = (_number(metadata.get(key), key) for key in ("fps", "total_num_frames", "duration"))
        if fps:
            timestamps = [index / fps for index in _numbers(metadata.get("frames_indices", range(count)))]
            duration = stated or (total and total / fps) or None
        timestamps = None if timestamps is None else _numbers(timestamps)
        duration = _number(duration, "duration")
        if timestamps is not None:
            ordered = list(timestamps) == sorted(timestamps) and all(0 <= time < math.inf for time in timestamps)
            if len(timestamps) != count or not ordered:
                raise InputError(f"{count} frames need {count} rising timestamps; {len(timestamps)} were given.")
        self.size = VideoSize(width=width, height=height, num_frames=count, timestamps=timestamps, duration=duration)

    def digest(self) -> bytes:
        return digest_of(*self._digests) if isinstance(self._frames, list) else digest_of(self._frames)

    def load(self) -> Video:
        return self._video(lambda picture, _: picture.load())

    def load_unchanged(self, digest: bytes) -> Video:
        if not isinstance(self._frames, list):
            return super().load_unchanged(digest)
        return self._video(lambda picture, index: picture.load_unchanged(self._digests[index]))

    @cached_property
    def _digests(self) -> list[bytes]:
        return [picture.digest() for picture in self._frames]

    def _video(self, load: Callable[[Source[Image, ImageSize], int], Image]) -> Video:
        size, frames = self.size, self._frames
        if isinstance(frames, list):
            pictures, frames = frames, np.empty((size.num_frames, size.height, size.width, 3), np.uint8)
            for index, picture in enumerate(pictures):
                current_work().check()
                pixels_of(load(picture, index), frames[index])
        return Video(frames, size.timestamps, size.duration)


def _asked_for(settings: VideoSettings, clip: Clip) -> FrameChoice | None:
    most = clip.num_frames if settings.num_frames in (None, -1) else min(settings.num_frames or 1, clip.num_frames)
    if settings.fps is None:
        return None if settings.num_frames is None else FrameChoice(count=most)
    count = max(math.floor(min(clip.duration * settings.fps, most + 1) + 0.5), 1)
    return FrameChoice(count=most) if count > most else FrameChoice(count=count, stop=(count - 1) / settings.fps)


def _check_room(count: int, width: int, height: int, limits: MediaLimits) -> None:
    size = count * width * height * 3
    finding = f"{count} frames of {width}x{height} take {size} bytes"
    limits.require("max_download_bytes", size, finding, "Take fewer with fps or num_frames")


def _number(value: Any, name: str) -> float | None:
    value = as_numpy(value).tolist() if is_array(value) else value
    number: float | None = checked(f"the video's {name}", value, float | None)
    return number


def _numbers(values: Any) -> tuple[float, ...]:
    listed = list(values) if isinstance(values, range) or is_array(values) else values
    plain = [as_numpy(v).tolist() if is_array(v) else v for v in listed] if isinstance(listed, list | tuple) else listed
    return tuple(checked("the video's timing", plain, list[float]))


def _frames_of(source: Any, settings: MediaSettings) -> NDArray[np.uint8] | list[Source[Image, ImageSize]]:
    """An array that serves as it is, or pictures that are not yet decoded."""
    if is_array(source):
        source = as_numpy(source)
        if source.ndim != 4:
            raise InputError(f"a video must be [frames, height, width, 3], not {list(source.shape)}.")
        if source.dtype == np.uint8 and source.shape[3] == 3 and source.size:
            return np.asarray(source)
    elif not isinstance(source, list | tuple):
        raise InputError(f"a video must be a file, an array or a list of pictures, not {type(source).__name__}.")
    frames = [open_images(frame, settings, every_page=False)[0] for frame in source]
    if not frames:
        raise InputError("the video has no frames.")
    sizes = [(frame.size.width, frame.size.height) for frame in frames]
    for index, size in enumerate(sizes):
        if size != sizes[0]:
            raise InputError(f"frame {index} has the size {size} and frame 0 {sizes[0]}. Resize them alike.")
    return frames
