"""Pixels handed over as arrays or tensors."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omnizoo.types import InputError

_CHANNEL_COUNTS = (1, 3, 4)


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")  # if it was never imported, this is no tensor
    return torch is not None and isinstance(value, torch.Tensor)


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or is_tensor(value)


def as_numpy(value: Any) -> NDArray[Any]:
    if is_tensor(value):
        value = (value.float() if value.is_floating_point() else value).numpy(force=True)
    return np.asarray(value)


def rgb_pixels(source: Any) -> NDArray[np.uint8]:
    """One picture as uint8 `[height, width, 3]`, from grey, RGB or RGBA values with the channels first or last."""
    array = as_numpy(source)
    shape = list(array.shape)
    if array.ndim == 2:
        array = array[..., None]
    elif array.ndim == 3 and shape[2] not in _CHANNEL_COUNTS and shape[0] in _CHANNEL_COUNTS:
        array = np.moveaxis(array, 0, 2)
    elif array.ndim == 3 and shape[2] != 3 and shape[2] in _CHANNEL_COUNTS and shape[0] == 3:
        raise InputError(f"an array of shape {shape} could have its channels first or last. Pass a PIL image.")
    if array.ndim != 3 or array.shape[2] not in _CHANNEL_COUNTS or array.size == 0:
        raise InputError(f"a picture must be [height, width, channels] with 1, 3 or 4 channels, not {shape}.")
    pixels = _eight_bits(array)
    if pixels.shape[2] == 4:
        alpha = pixels[..., 3:].astype(np.uint16)
        return np.asarray((pixels[..., :3] * alpha + 255 * (255 - alpha) + 127) // 255, np.uint8)
    return pixels if pixels.shape[2] == 3 else pixels.repeat(3, axis=2)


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
    whole = white != 255 or np.array_equal(array, array.round())
    if not (low >= 0 and high <= white and whole):
        raise InputError(
            f"pixels from {low} to {high} are neither whole numbers from 0 to 255 nor floats from 0 to 1. "
            "Pass them as uint8, not normalised."
        )
    return np.asarray(np.rint(array.astype(np.float32) * (255 / white)), np.uint8)
