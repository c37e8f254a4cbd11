"""What a picture's metadata says, read without decoding its pixels."""

import struct
from contextlib import suppress
from typing import IO, Any, NamedTuple

import PIL.Image
from PIL import PngImagePlugin
from PIL.ExifTags import Base as Tag
from PIL.Image import Image

from omnizoo.types import ImageSize

_QUARTER_TURNS = (5, 6, 7, 8)  # EXIF orientations that exchange width and height
_FAX_DPI = range(200, 205)
_MOST_STRETCH = 5
_PNG_METADATA = (b"eXIf", b"tEXt", b"zTXt", b"iTXt")


class Page(NamedTuple):
    """One picture in a file: where the decoder finds it, and its upright size."""

    frame: int
    size: ImageSize


class Contents(NamedTuple):
    pages: list[Page]
    warning: str | None = None


def only_first_page(count: int) -> str | None:
    return f"only the first of its {count} pages is used. A chat message takes them all." if count > 1 else None


def only_first_frame(image: Image) -> str | None:
    # The further pictures in a camera's JPEG are previews, depth maps and gain maps.
    if image.format == "MPO" or not getattr(image, "is_animated", False):
        return None
    return "only the first of its frames is used. Pass an animation as a video, or each frame as an image."


def orientation_of(image: Image) -> int:
    """The EXIF orientation that is still to be applied once Pillow has loaded the pixels."""
    return 1 if image.format == "TIFF" else _declared_orientation(image)


def upright_size(image: Image) -> ImageSize:
    """With square pixels."""
    (width, height), aspect = image.size, pixel_aspect(image)
    in_size = Tag.Orientation in getattr(image, "tag_v2", ())  # Pillow counts a TIFF's tag in, but not its XMP
    if _declared_orientation(image) in _QUARTER_TURNS:
        width, height, aspect = (width, height, 1 / aspect) if in_size else (height, width, 1 / aspect)
    return ImageSize(width=round(width * max(aspect, 1)), height=round(height / min(aspect, 1)))


def pixel_aspect(image: Image) -> float:
    """A stored pixel's width over its height. Outside TIFF, unequal resolutions are junk unless they are a fax's.

    An image without a format has been worked on since it was read, and its resolution may no longer hold.
    """
    with suppress(TypeError, ValueError, ArithmeticError):
        across, down = map(float, image.info.get("dpi") or image.info.get("resolution", (1, 1)))
        is_meant = image.format == "TIFF" or (image.format and round(across) in _FAX_DPI)
        if is_meant and 1 / _MOST_STRETCH <= down / across <= _MOST_STRETCH and abs(down / across - 1) > 0.01:
            return down / across
    return 1


def _declared_orientation(image: Image) -> int:
    with suppress(Exception):  # viewers show a picture whose metadata is damaged
        if isinstance(image, PngImagePlugin.PngImageFile):  # whose own `getexif` decodes the pixels
            stand_in = PIL.Image.new("1", (1, 1))
            stand_in.info = image.info | (_png_metadata(image.fp) if image.tile and image.fp else {})
            image = stand_in
        return int(image.getexif().get(Tag.Orientation, 1))
    return 1


def _png_metadata(file: IO[bytes]) -> dict[Any, Any]:
    """It may follow the pixels, so step over those."""
    position, chunks = file.tell(), PngImagePlugin.PngStream(file)
    file.seek(8)
    with suppress(struct.error, SyntaxError, OSError, ValueError):
        while (chunk := chunks.read())[0] != b"IEND":
            kind, start, length = chunk
            if kind in _PNG_METADATA:
                chunks.call(kind, start, length)
            file.seek(start + length + 4)
    file.seek(position)
    return chunks.im_info
