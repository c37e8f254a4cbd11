"""Paths, URLs, bytes and arrays, as images, video and audio."""

from omnizoo.media.audio import load_audio
from omnizoo.media.images import load_image, load_pages
from omnizoo.media.videos import load_video
from omnizoo.types import Audio, Video

__all__ = ["Audio", "Video", "load_audio", "load_image", "load_pages", "load_video"]
