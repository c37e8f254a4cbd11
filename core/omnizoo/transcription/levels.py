"""What the level of a sound tells without a model: where it pauses, and whether anybody can be speaking."""

from bisect import bisect_left
from itertools import pairwise

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

_SYLLABLE_SECONDS = 0.2
_SILENCE = 1e-4
"""Of full scale: a few steps of a 16-bit sample."""
_LEAST_SECONDS = 1.0
_LEAST_LEAD_SECONDS = 3
_BAND_EDGES_HZ = np.arange(200, 4201, 400)
_RISE = 2.5
"""Chance stays below it, and speech passes it even under noise of ten times its power."""


def is_steady(samples: NDArray[np.float32], rate: int) -> bool:
    """Silence, hiss or hum: no band of speech's frequencies ever rises above its usual power."""
    if np.ptp(samples) < _SILENCE:
        return True
    if len(samples) < _LEAST_SECONDS * rate:  # too few syllables to compare
        return False
    width = int(_SYLLABLE_SECONDS * rate)
    levels = samples[: len(samples) // width * width].reshape(-1, width).var(axis=1)
    if levels.max() > 2 * _RISE * np.median(levels):  # settles most speech without a spectrum
        return False
    starts = np.linspace(0, len(samples) - width, 2 * len(samples) // width).astype(int)
    frames = sliding_window_view(samples, width)[starts] * np.hanning(width).astype(np.float32)
    power, edges = np.abs(np.fft.rfft(frames)) ** 2, _BAND_EDGES_HZ * width // rate
    bands = np.stack([power[:, low:high].sum(axis=1) for low, high in pairwise(edges)])
    floor = (_SILENCE * width / 8) ** 2  # the power of a tone that counts as silence
    return bool((bands.max(axis=1) <= _RISE * np.median(bands, axis=1) + floor).all())


def steady_lead(samples: NDArray[np.float32], rate: int) -> int:
    """How many can be passed over: all if they are steady, or else those of a long wait for the first sound."""
    if is_steady(samples, rate):
        return len(samples)
    ends = range(_LEAST_LEAD_SECONDS * rate, len(samples), rate // 2)
    if not ends or not is_steady(samples[: ends[0]], rate):
        return 0
    first_unsteady = bisect_left(ends, True, lo=1, key=lambda end: not is_steady(samples[:end], rate))
    return ends[first_unsteady - 1] - int(_SYLLABLE_SECONDS * rate)  # a word may begin too softly to count


def quietest_place(samples: NDArray[np.float32], rate: int) -> int:
    """The middle of the quietest stretch of a syllable's length."""
    width = min(int(_SYLLABLE_SECONDS * rate), len(samples))
    hop = max(width // 10, 1)
    return int(sliding_window_view(samples, width)[::hop].var(axis=1).argmin()) * hop + width // 2
