"""vLLM's fetch functions. They take a URL, data URL or path, within the default `media_limits`."""

import warnings
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from omnizoo.media.audio import AudioFile
from omnizoo.media.blobs import open_blob
from omnizoo.media.frame_selection import FrameChoice
from omnizoo.media.images import open_images
from omnizoo.media.settings import MediaSettings
from omnizoo.media.source import Source
from omnizoo.media.videos import VideoFile, open_video

__all__ = ["fetch_audio", "fetch_image", "fetch_video"]

_NUM_FRAMES = 32
Media = TypeVar("Media")


def fetch_image(image_url: str, image_io_kwargs: Mapping[str, Any] | None = None) -> Image:
    settings = MediaSettings().updated({"image": image_io_kwargs})
    return _loaded(open_images(image_url, settings, every_page=False)[0])


def fetch_audio(audio_url: str, audio_io_kwargs: Mapping[str, Any] | None = None) -> tuple[NDArray[np.float32], int]:
    """Mono samples at the file's own rate, and that rate."""
    settings = MediaSettings().updated({"audio": audio_io_kwargs})
    audio = _loaded(AudioFile(open_blob(audio_url, settings.limits, settings.room), None))
    return audio.samples, audio.sample_rate


def fetch_video(
    video_url: str, video_io_kwargs: Mapping[str, Any] | None = None
) -> tuple[NDArray[np.uint8], dict[str, Any]]:
    """Frames, 32 at most unless `num_frames` or `fps` is given, and their timing. Pass both on as one video."""
    settings = MediaSettings().updated({"video": video_io_kwargs})
    source = open_video(video_url, settings, lambda clip: FrameChoice(count=_NUM_FRAMES))
    video = _loaded(source)
    if not video.timestamps or not video.duration:
        return video.frames, {}
    total = source.clip.num_frames if isinstance(source, VideoFile) else len(video.frames)
    fps = total / video.duration
    indices = [round(time * fps) for time in video.timestamps]
    return video.frames, {"fps": fps, "duration": video.duration, "total_num_frames": total, "frames_indices": indices}


def _loaded(source: Source[Media, Any]) -> Media:
    for warning in source.warnings:
        warnings.warn(warning, stacklevel=3)
    return source.load()
