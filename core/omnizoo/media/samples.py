"""Sound handed over as samples."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omnizoo.fields import shown
from omnizoo.media.arrays import as_numpy, is_array
from omnizoo.media.source import Source, digest_array
from omnizoo.types import Audio, AudioSize, InputError

_MOST_CHANNELS = 16
_RATES = range(1000, 768_001)


class Samples(Source[Audio, AudioSize]):
    """From an `Audio`, `(samples, rate)`, or bare samples that are taken to be at the model's rate."""

    def __init__(self, source: Any, rate: int) -> None:
        given_rate = rate
        if isinstance(source, Audio):
            source, given_rate = source.samples, source.sample_rate
        elif has_rate(source):
            source, given_rate = source
        self._samples, self._given_rate, self._rate = _mono(source), checked_rate(given_rate), rate
        self.size = AudioSize(num_samples=resampled_length(len(self._samples), self._given_rate, rate))

    def digest(self) -> bytes:
        return digest_array(self._samples, self._given_rate, self._rate)

    def load(self) -> Audio:
        return Audio(resample(self._samples, self._given_rate, self._rate), self._rate)


class JoinedSounds(Source[Audio, AudioSize]):
    def __init__(self, parts: Sequence[Source[Audio, AudioSize]]) -> None:
        self._parts = parts
        self.size = AudioSize(num_samples=sum(part.size.num_samples for part in parts))

    def digest(self) -> bytes:
        return digest_array(np.frombuffer(b"".join(part.digest() for part in self._parts), np.uint8))

    def load(self) -> Audio:
        sounds = [part.load() for part in self._parts]
        return Audio(np.concatenate([sound.samples for sound in sounds]), sounds[0].sample_rate)


def has_rate(source: Any) -> bool:
    pair = isinstance(source, tuple | list) and len(source) == 2
    return pair and isinstance(source[1], numbers.Real) and not isinstance(source[0], numbers.Real)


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


def resampled_length(count: int, rate: int, new_rate: int) -> int:
    return math.ceil(count * (new_rate / rate))


def resample(samples: NDArray[np.float32], rate: int, new_rate: int) -> NDArray[np.float32]:
    """What `librosa.resample` gives, from the library that it calls, without the seconds that librosa takes to load."""
    if rate == new_rate:
        return samples
    import soxr

    result = np.zeros(resampled_length(len(samples), rate, new_rate), np.float32)
    resampled = soxr.resample(samples, rate, new_rate, quality="HQ")[: len(result)]
    result[: len(resampled)] = resampled
    return result


def _mono(source: Any) -> NDArray[np.float32]:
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
    if array.ndim not in (1, 2) or (array.ndim == 2 and min(array.shape) > _MOST_CHANNELS):
        raise InputError(f"audio must be [samples] or [samples, channels], not {list(array.shape)}.")
    if array.dtype.kind != "f" and array.dtype.itemsize == 8:
        raise InputError("the full scale of 64-bit integer samples is unknown. Pass floats from -1 to 1, or int16.")
    samples = checked_finite(unit_scale(array))
    return samples if samples.ndim == 1 else samples.mean(axis=int(np.argmin(samples.shape)))
