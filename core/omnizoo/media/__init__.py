"""Paths, URLs, bytes and arrays, as images, video and audio."""

from omnizoo.media.images import load_image
from omnizoo.types import Audio, Video

__all__ = ["Audio", "Video", "load_image"]
