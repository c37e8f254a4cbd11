"""Pictures, upright and in RGB."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import PIL.Image
from PIL import ExifTags, ImageOps

from omnizoo.media.arrays import is_array, rgb_pixels
from omnizoo.media.blobs import Blob, is_blob, open_blob
from omnizoo.media.settings import MediaLimits, MediaSettings
from omnizoo.media.source import Source, digest_array
from omnizoo.types import Image, ImageSize, InputError

_QUARTER_TURNS = (5, 6, 7, 8)  # EXIF orientations that exchange width and height


def load_image(source: Any) -> Image:
    """An upright RGB picture from a path, URL, data URL, bytes, file object, PIL image or array."""
    return open_image(source).load()


def open_images(source: Any, settings: MediaSettings, *, every_page: bool) -> list[Source[Image, ImageSize]]:
    return [open_image(source)]


def open_image(source: Any) -> Source[Image, ImageSize]:
    if isinstance(source, Image):
        return _DecodedImage(source)
    if is_array(source):
        return _DecodedImage(PIL.Image.fromarray(rgb_pixels(source)))
    if is_blob(source):
        return _ImageFile(open_blob(source, MediaLimits(), "max_image_bytes"))
    raise InputError(f"an image must be a path, URL, bytes, PIL image or array, not {type(source).__name__}.")


class _DecodedImage(Source[Image, ImageSize]):
    def __init__(self, image: Image) -> None:
        self._image = image
        with _decoding():
            self.size = _upright_size(image)

    def digest(self) -> bytes:
        return digest_array(np.asarray(self.load()))

    def load(self) -> Image:
        with _decoding():
            return _as_seen(self._image)


class _ImageFile(Source[Image, ImageSize]):
    def __init__(self, blob: Blob) -> None:
        self._blob = blob
        with blob.open() as file, _decoding():
            self.size = _upright_size(PIL.Image.open(file))

    def digest(self) -> bytes:
        return hashlib.sha256(b"image file" + self._blob.digest()).digest()

    def load(self) -> Image:
        with self._blob.open() as file, _decoding():
            return _as_seen(PIL.Image.open(file))


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except PIL.UnidentifiedImageError:
        raise InputError("it is not an image in a known format, such as JPEG, PNG, WebP, GIF, BMP or TIFF.") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise InputError(f"the image cannot be decoded: {error}. Check that the file is whole.") from None


def _upright_size(image: Image) -> ImageSize:
    width, height = image.size
    if width == 0 or height == 0:
        raise InputError(f"the image is empty ({width}x{height}).")
    if image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS:
        width, height = height, width
    return ImageSize(width=width, height=height)


def _as_seen(image: Image) -> Image:
    image.load()
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.has_transparency_data:
        image = PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
