"""Animated WebP as video. FFmpeg does not read it, and Pillow does."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from PIL.Image import Image
from PIL.WebPImagePlugin import WebPImageFile

from omnizoo.media.appearance import as_seen
from omnizoo.media.containers import check_seconds, open_content
from omnizoo.media.image_headers import orientation_of, upright_size
from omnizoo.media.settings import ImageSettings, MediaLimits
from omnizoo.types import ImageSize

_UNTIMED_MS = 100  # how long browsers show a frame that gives no duration


def is_webp(content: Path | bytes) -> bool:
    with open_content(content) as file:
        start = file.read(12)
    return bool(start[:4] == b"RIFF" and start[8:] == b"WEBP")


def scan_webp(content: Path | bytes, limits: MediaLimits) -> tuple[ImageSize, list[float]]:
    """The size, and when each frame begins and the last one ends, in seconds."""
    with _opened(content) as image:
        limits.require_pixels(*image.size)
        milliseconds = [0]
        for number in range(image.n_frames):
            image.seek(number)
            image.load()  # only now is its duration known
            milliseconds.append(milliseconds[-1] + (image.info.get("duration") or _UNTIMED_MS))
            check_seconds(milliseconds[-1] / 1000, limits.max_video_seconds, "video")
        return upright_size(image), [time / 1000 for time in milliseconds]


def webp_frames(content: Path | bytes, numbers: Sequence[int]) -> Iterator[Image]:
    with _opened(content) as image:
        for number in numbers:
            image.seek(number)
            yield as_seen(image, orientation_of(image), ImageSettings())


@contextmanager
def _opened(content: Path | bytes) -> Iterator[WebPImageFile]:
    with open_content(content) as file:
        yield WebPImageFile(file)
