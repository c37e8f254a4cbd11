"""Video handed over as frames."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from omnizoo.fields import checked
from omnizoo.media.arrays import as_numpy, is_array
from omnizoo.media.images import load_image
from omnizoo.media.source import Source, digest_array
from omnizoo.types import InputError, Video, VideoSize


class Frames(Source[Video, VideoSize]):
    """From a `Video`, a 4-D array, a list of pictures, or one of those paired with a dict of timing."""

    def __init__(self, source: Any) -> None:
        timestamps: Any = None
        duration = None
        metadata: Mapping[str, Any] = {}
        if isinstance(source, Video):
            source, timestamps, duration = source.frames, source.timestamps, source.duration
        elif has_timing(source):
            source, metadata = source
        frames = _stack(source)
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
        self._video = Video(frames, timestamps, duration)
        self.size = VideoSize(width=width, height=height, num_frames=count, timestamps=timestamps, duration=duration)

    def digest(self) -> bytes:
        return digest_array(self._video.frames)

    def load(self) -> Video:
        return self._video


def has_timing(source: Any) -> bool:
    return isinstance(source, tuple | list) and len(source) == 2 and isinstance(source[1], Mapping)


def _number(value: Any, name: str) -> float | None:
    value = as_numpy(value).tolist() if is_array(value) else value
    number: float | None = checked(f"the video's {name}", value, float | None)
    return number


def _numbers(values: Any) -> tuple[float, ...]:
    listed = list(values) if isinstance(values, range) or is_array(values) else values
    plain = [as_numpy(v).tolist() if is_array(v) else v for v in listed] if isinstance(listed, list | tuple) else listed
    return tuple(checked("the video's timing", plain, list[float]))


def _stack(source: Any) -> Any:
    if is_array(source):
        source = as_numpy(source)
        if source.ndim != 4:
            raise InputError(f"a video must be [frames, height, width, 3], not {list(source.shape)}.")
        if source.dtype == np.uint8 and source.shape[3] == 3 and source.size:
            return source
    elif not isinstance(source, list | tuple):
        raise InputError(f"a video must be a file, an array or a list of pictures, not {type(source).__name__}.")
    frames = [load_image(frame) for frame in source]
    if not frames:
        raise InputError("the video has no frames.")
    for index, frame in enumerate(frames):
        if frame.size != frames[0].size:
            raise InputError(
                f"frame {index} has the size {frame.size} and frame 0 {frames[0].size}. Resize them alike."
            )
    return np.stack([np.asarray(frame) for frame in frames])
