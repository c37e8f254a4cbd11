"""Whisper's log-mel spectrogram. NumPy, because this runs beside the engine and must not start a team of threads."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import import_module
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from torch import Tensor

_SILENCE = 1e-10
_DECADES_KEPT = 8


@dataclass(frozen=True, kw_only=True)
class LogMel:
    num_bins: int
    sample_rate: int = 16000
    fft_size: int = 400
    hop: int = 160
    max_samples: int = 480000
    """The span that every sound is filled up to with silence."""

    def num_frames(self, num_samples: int) -> int:
        """How many frames are centred on one of the samples."""
        return min(-(-num_samples // self.hop), self.max_samples // self.hop)

    def __call__(self, samples: NDArray[np.float32], num_frames: int | None = None) -> Tensor:
        """Float32 `[num_bins, frames]`: the sound's own frames, or the first `num_frames` of the whole span."""
        if len(samples) > self.max_samples:
            raise ValueError(f"{len(samples)} samples do not fit in a span of {self.max_samples}.")
        margin = self.fft_size // 2
        span = np.pad(np.pad(samples, (0, self.max_samples - len(samples))), margin, mode="reflect")
        # Later frames hold only silence, so they need no transform.
        audible = self.num_frames(len(samples) + margin)
        frames = sliding_window_view(span, self.fft_size)[:: self.hop][:audible]
        spectrum = np.fft.rfft(frames * np.hanning(self.fft_size + 1)[:-1])
        power = np.ascontiguousarray((spectrum.real**2 + spectrum.imag**2).T)
        energy = np.zeros((self.num_bins, self.num_frames(self.max_samples)))
        for row, weights in zip(energy, self.filters, strict=True):
            band = weights.nonzero()[0]
            row[:audible] = np.einsum("b,bt->t", weights[band], power[band])
        floor = max(_SILENCE, energy.max() / 10**_DECADES_KEPT)
        kept = energy[:, : self.num_frames(len(samples)) if num_frames is None else num_frames]
        return torch.from_numpy((np.log10(np.maximum(kept, floor)) / 4 + 1).astype(np.float32))

    @cached_property
    def filters(self) -> NDArray[np.float64]:
        """`[num_bins, fft_size // 2 + 1]`: triangles of equal area, evenly spaced on Slaney's mel scale."""
        return _mel()(sr=self.sample_rate, n_fft=self.fft_size, n_mels=self.num_bins, dtype=np.float64)


@cache
def _mel() -> Callable[..., NDArray[np.float64]]:
    """Importing it takes seconds, which only models that hear should pay."""
    try:
        from librosa.filters import mel
    except RuntimeError:  # on a read-only system numba finds no folder for what it compiles, and `mel` needs none
        config: Any = import_module("numba").config
        with tempfile.TemporaryDirectory() as config.CACHE_DIR:
            from librosa.filters import mel
        config.CACHE_DIR = ""
    return mel
