"""Pixels and samples handed over as arrays or tensors."""

import numbers
import sys
from typing import Any

import numpy as np
import PIL.Image
from numpy.typing import NDArray
from PIL.Image import Image

from omnizoo.fields import shown
from omnizoo.media.settings import MediaLimits
from omnizoo.types import InputError

_CHANNEL_COUNTS = (1, 3, 4)
_MOST_AUDIO_CHANNELS = 16
_RATES = range(1000, 768_001)


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")  # if it was never imported, this is no tensor
    return torch is not None and isinstance(value, torch.Tensor)


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or is_tensor(value)


def as_numpy(value: Any) -> NDArray[Any]:
    if is_tensor(value):
        value = (value.float() if value.is_floating_point() else value).numpy(force=True)
    return np.asarray(value)


def picture_of(source: Any, limits: MediaLimits) -> Image:
    """From grey, RGB or RGBA values with the channels first or last."""
    array = _channels_last(as_numpy(source))
    limits.require_pixels(array.shape[1], array.shape[0])
    pixels = _eight_bits(array)
    return PIL.Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _channels_last(array: NDArray[Any]) -> NDArray[Any]:
    shape = list(array.shape)
    if array.ndim == 2:
        return array[..., None]
    if array.ndim == 4 and shape[0] == 1:
        return _channels_last(array[0])
    first, last = (array.ndim == 3 and shape[axis] in _CHANNEL_COUNTS for axis in (0, -1))
    is_rgb_strip = shape[-1:] == [3] and shape[0] != 3  # far likelier than a grey or RGBA picture three pixels wide
    if first and last and not is_rgb_strip:
        raise InputError(f"an array of shape {shape} could have its channels first or last. Pass a PIL image.")
    if first and not last:
        return np.moveaxis(array, 0, 2)
    if last or (array.ndim == 3 and shape[2] == 2):  # grey and alpha
        return array
    raise InputError(f"a picture must be [height, width, channels] with 1, 3 or 4 channels, not {shape}.")


def _eight_bits(array: NDArray[Any]) -> NDArray[np.uint8]:
    if array.dtype == np.uint8:
        return array
    if array.dtype.kind not in "biuf":
        raise InputError(f"pixels must be numbers, not {array.dtype}.")
    low, high = array.min(), array.max()
    if array.dtype.kind == "u" and array.dtype.itemsize == 2:
        white = 65535
    else:
        white = 1 if array.dtype.kind in "bf" and high <= 1 else 255
    whole = white != 255 or array.dtype.kind != "f" or np.array_equal(array, array.round())
    if not (low >= 0 and high <= white and whole):
        raise InputError(
            f"pixels from {low} to {high} are neither whole numbers from 0 to 255 nor floats from 0 to 1. "
            "Pass them as uint8, not normalised."
        )
    return np.asarray(np.rint(array.astype(np.float32) * (255 / white)), np.uint8)


def mono_of(source: Any) -> NDArray[np.float32]:
    try:
        array = as_numpy(source) if is_array(source) or isinstance(source, list | tuple) else None
    except ValueError:
        array = None
    if array is None or array.dtype.kind not in "iuf":
        raise InputError(
            f"audio must be a path, URL, bytes, (samples, rate) or an array of samples, not {type(source).__name__}."
        )
    if array.size == 0:
        raise InputError("the audio has no samples.")
    if array.ndim not in (1, 2) or (array.ndim == 2 and min(array.shape) > _MOST_AUDIO_CHANNELS):
        raise InputError(f"audio must be [samples] or [samples, channels], not {list(array.shape)}.")
    if array.dtype.kind != "f" and array.dtype.itemsize == 8:
        raise InputError("the full scale of 64-bit integer samples is unknown. Pass floats from -1 to 1, or int16.")
    samples = checked_finite(unit_scale(array))
    return samples if samples.ndim == 1 else samples.mean(axis=int(np.argmin(samples.shape)))


def checked_rate(rate: Any) -> int:
    if not isinstance(rate, numbers.Real) or rate not in _RATES:
        raise InputError(f"the sample rate must be a whole number from 1000 to 768000, not {shown(rate)}.")
    return round(float(rate))


def checked_finite(samples: NDArray[np.float32]) -> NDArray[np.float32]:
    if not np.isfinite(samples).all():
        raise InputError("the audio has samples that are NaN or infinite.")
    return samples


def unit_scale(array: NDArray[Any]) -> NDArray[np.float32]:
    """Integers as floats from -1 to 1."""
    if array.dtype.kind != "f":
        array = array.astype(np.float32) / 2.0 ** (8 * array.dtype.itemsize - 1) - (array.dtype.kind == "u")
    return array.astype(np.float32, copy=False)
