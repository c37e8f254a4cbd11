"""Decoded pixels of any mode and depth, as a viewer shows them: upright, with square pixels, opaque, 8-bit sRGB."""

import functools
import io
import struct
from contextlib import suppress
from typing import IO, TYPE_CHECKING, Any

import numpy as np
import PIL.Image
from numpy.typing import NDArray
from PIL import ImageOps, PngImagePlugin
from PIL.ExifTags import Base as Tag
from PIL.Image import Image, Resampling

from omnizoo.media.settings import ImageSettings
from omnizoo.types import ImageSize

if TYPE_CHECKING:
    from PIL.ImageCms import ImageCmsTransform

_QUARTER_TURNS = (5, 6, 7, 8)  # EXIF orientations that exchange width and height
_FAX_DPI = range(200, 205)
_MOST_STRETCH = 5
_PNG_METADATA = (b"eXIf", b"tEXt", b"zTXt", b"iTXt")
_STRAIGHT_ALPHA = {"La": "LA", "RGBa": "RGBA"}
_STRIP_PIXELS = 1 << 20
_CODEC_BYTES = {"WEBP": 18, "AVIF": 16, "JPEG2000": 25, "TIFF": 13}
_SRGB_TOLERANCE = 2  # levels by which the many profiles that describe sRGB differ


def as_seen(image: Image, settings: ImageSettings, *, is_upright: bool = False, consume: bool = False) -> Image:
    """A new RGB image without metadata, so that nothing can turn or convert it a second time.

    With `consume`, the given one is closed as soon as it can be, so that no more than two copies exist at once.
    """
    # Pillow turns a TIFF itself, as it loads it.
    orientation = 1 if is_upright or image.format == "TIFF" else _declared_orientation(image)
    stretched = upright_size(image) if _pixel_aspect(image) != 1 else None
    image.load()
    given, profile = image, image.info.get("icc_profile")
    image, alpha = _split_alpha(image)
    image = image.copy() if image is given else image
    if consume:
        given.close()
    if settings.color_profile == "apply" and isinstance(profile, bytes) and (to_srgb := _to_srgb(profile, image.mode)):
        image = to_srgb.apply(image)
    if image.mode != "RGB":
        image = image.convert("RGB")
    if alpha is not None:
        background = PIL.Image.new("RGB", image.size, tuple(settings.rgba_background_color or (255, 255, 255)))
        background.paste(image, mask=alpha)
        image = background
        del background
    image.info = {}  # Pillow would trip over damaged metadata, so it is told the orientation alone
    image.getexif()[Tag.Orientation] = orientation
    ImageOps.exif_transpose(image, in_place=True)
    if stretched:
        image = image.resize((stretched.width, stretched.height), Resampling.BILINEAR)
    return image


def pixels_of(image: Image, target: NDArray[np.uint8] | None = None) -> NDArray[np.uint8]:
    """An RGB image's, a strip at a time: `np.asarray` would hold them twice more."""
    target = np.empty((image.height, image.width, 3), np.uint8) if target is None else target
    step = max(_STRIP_PIXELS // image.width, 1)
    for top in range(0, image.height, step):
        rows = target[top : top + step]
        rows[:] = np.asarray(image.crop((0, top, image.width, top + len(rows))))
    return target


def bytes_for_each_pixel(image: Image) -> int:
    """The most that decoding it and `as_seen` hold at once, as measured for each of Pillow's codecs."""
    is_deep_or_keyed = image.mode[0] in "IF" or "transparency" in image.info
    own = 15 if is_deep_or_keyed else 8 + image.has_transparency_data
    coefficients = 4 + 2 * len(image.getbands()) if image.info.get("progressive") else 0
    return max(own, coefficients, _CODEC_BYTES.get(str(image.format), 0))


def upright_size(image: Image) -> ImageSize:
    """The size that `as_seen` will give, read without decoding."""
    (width, height), aspect = image.size, _pixel_aspect(image)
    in_size = Tag.Orientation in getattr(image, "tag_v2", ())  # Pillow counts a TIFF's tag in, but not its XMP
    if _declared_orientation(image) in _QUARTER_TURNS:
        width, height, aspect = (width, height, 1 / aspect) if in_size else (height, width, 1 / aspect)
    return ImageSize(width=round(width * max(aspect, 1)), height=round(height / min(aspect, 1)))


def _pixel_aspect(image: Image) -> float:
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


def _split_alpha(image: Image) -> tuple[Image, Image | None]:
    """The colours in L, RGB or CMYK, and the opacity if there is any."""
    key = image.info.get("transparency")
    if image.mode[0] in "IF":
        return _grey_of_deep(image), None if key is None else PIL.Image.fromarray(np.asarray(image) != key)
    if image.mode in _STRAIGHT_ALPHA:
        image = image.convert(_STRAIGHT_ALPHA[image.mode])
    mode = "CMYK" if image.mode == "CMYK" else "L" if image.mode in ("1", "L", "LA") else "RGB"
    if mode == "CMYK" or not image.has_transparency_data:
        return image if image.mode == mode else image.convert(mode), None
    if not image.mode.endswith("A"):
        image = image.copy()  # converting writes the key into the palette
        if isinstance(key, tuple) and max(key) > 255:  # Pillow narrows 16-bit colours, but not their key
            image.info["transparency"] = tuple(value >> 8 for value in key)
    if image.mode not in ("LA", "RGBA"):
        image = image.convert("RGBA")
    return image.convert(mode), image.getchannel("A")


def _grey_of_deep(image: Image) -> Image:
    values = np.array(image, np.float32)
    tags = getattr(image, "tag_v2", {})
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        black, white = 0.0, 2.0 ** tags.get(Tag.BitsPerSample, [16])[0] - 1
    else:
        finite = np.isfinite(values)
        low, high = values.min(where=finite, initial=np.inf), values.max(where=finite, initial=-np.inf)
        black, white = _likely_range(float(low), float(high), image.mode == "F")
    values -= black
    values *= 255 / (white - black)
    grey = np.nan_to_num(values, copy=False).clip(0, 255, out=values).round(out=values).astype(np.uint8)
    return PIL.Image.fromarray(255 - grey if tags.get(Tag.PhotometricInterpretation) == 0 else grey)


def _likely_range(low: float, high: float, is_float: bool) -> tuple[float, float]:
    """32-bit samples do not say which value is white. Filters leave floats a little outside their range."""
    whites, overshoot = ((1, 255), 0.25) if is_float else ((255, 65535), 0)
    for white in whites:
        if low >= -overshoot * white and high <= (1 + overshoot) * white:
            return 0, white
    return low, high if high > low else low + abs(low)


@functools.lru_cache(maxsize=8)
def _to_srgb(profile: bytes, mode: str) -> "ImageCmsTransform | None":
    """None if the profile is sRGB already, or if viewers would ignore it: damaged, or made for another mode."""
    from PIL import ImageCms

    try:
        # Without its cache of the last pixel, a transform can serve several threads.
        flags = ImageCms.Flags.NOCACHE | (ImageCms.Flags.NOOPTIMIZE if mode == "L" else ImageCms.Flags.NONE)
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB", flags=flags)
    except (OSError, ValueError, ImageCms.PyCMSError):
        return None
    if mode == "CMYK":
        return transform
    colors = np.stack(np.meshgrid(*[np.arange(0, 256, 17, dtype=np.uint8)] * 3), axis=-1).reshape(64, 64, 3)
    probe = PIL.Image.fromarray(colors).convert(mode)
    change = np.asarray(transform.apply(probe), np.int16) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).max() > _SRGB_TOLERANCE else None
