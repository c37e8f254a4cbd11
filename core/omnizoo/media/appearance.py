"""Decoded pixels of any mode and depth, as a viewer shows them: upright, with square pixels, opaque, 8-bit sRGB."""

import functools
import io
from typing import TYPE_CHECKING

import numpy as np
import PIL.Image
from PIL.ExifTags import Base as Tag
from PIL.Image import Image, Resampling, Transpose

from omnizoo.media.image_headers import pixel_aspect, upright_size
from omnizoo.media.settings import ImageSettings

if TYPE_CHECKING:
    from PIL.ImageCms import ImageCmsTransform

_UPRIGHTING = {
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}
_STRAIGHT_ALPHA = {"La": "LA", "RGBa": "RGBA"}
_SRGB_TOLERANCE = 2  # levels by which the many profiles that describe sRGB differ


def as_seen(image: Image, orientation: int, settings: ImageSettings) -> Image:
    """A new RGB image without metadata, so that nothing can turn or convert it a second time."""
    stretched = upright_size(image) if pixel_aspect(image) != 1 else None
    image.load()
    given, profile = image, image.info.get("icc_profile")
    image, alpha = _split_alpha(image)
    if settings.color_profile == "apply" and isinstance(profile, bytes) and (to_srgb := _to_srgb(profile, image.mode)):
        image = to_srgb.apply(image)
    if image.mode != "RGB" or image is given:
        image = image.convert("RGB")
    if alpha is not None:
        background = PIL.Image.new("RGB", image.size, tuple(settings.rgba_background_color or (255, 255, 255)))
        background.paste(image, mask=alpha)
        image = background
    if orientation in _UPRIGHTING:
        image = image.transpose(_UPRIGHTING[orientation])
    if stretched:
        image = image.resize((stretched.width, stretched.height), Resampling.BILINEAR)
    image.info = {}
    return image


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
