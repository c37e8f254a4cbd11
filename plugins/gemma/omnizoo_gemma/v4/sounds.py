"""From samples to rows: 100 frames a second of a log-mel spectrogram become 25 rows.

NumPy without its matrix product, because this runs beside the engine and must not start a team of threads.
"""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from omnizoo.plugin import (
    Audio,
    AudioModality,
    AudioSize,
    Budget,
    Checkpoint,
    InputError,
    Layout,
    Limit,
    Options,
    Piece,
    Rows,
    require_values,
)
from omnizoo_gemma.v4.conformer import FRAMES_PER_ROW, AudioSpec, SoundEncoder

_MAX_SAMPLES = 480_000
_PLAIN = {"dither": 0, "preemphasis": 0, "input_scale_factor": 1, "per_bin_mean": None, "per_bin_stddev": None}


class Sounds(AudioModality[Options, Layout]):
    placeholder = "<|audio|>"
    options = Options()

    def __init__(self, checkpoint: Checkpoint, hidden_size: int) -> None:
        tower = AudioSpec.from_config(checkpoint.config["audio_config"])
        settings = checkpoint.processor_config("feature_extractor")
        require_values(settings, "the feature extractor", feature_size=tower.num_bins, **_PLAIN)
        self.encoder = partial(SoundEncoder, tower, hidden_size)
        self.sample_rate = settings.get("sampling_rate", self.sample_rate)
        self.frame_length: int = settings.get("frame_length", round(self.sample_rate * 0.02))
        self.hop: int = settings.get("hop_length", round(self.sample_rate * 0.01))
        doublings = (self.frame_length - 1).bit_length() + bool(settings.get("fft_overdrive"))
        self.fft_size: int = settings.get("fft_length", 2**doublings)
        self.floor: float = settings.get("mel_floor", 1e-3)
        self.filters = _mel_filters(np.fft.rfftfreq(self.fft_size, 1 / self.sample_rate), tower.num_bins, settings)
        # Half a frame of silence comes first, and a frame counts only if one more sample follows it.
        self.shortest = self.frame_length - self.frame_length // 2 + 1

    def layout(self, size: AudioSize, options: Options, budget: Budget) -> Layout:
        if size.num_samples < self.shortest:
            raise InputError(f"a sound of {size} is too short to give a token. Pass at least {self.shortest} samples.")
        warnings = []
        if size.num_samples > _MAX_SAMPLES:
            heard, given = _MAX_SAMPLES / self.sample_rate, size.num_samples / self.sample_rate
            warnings.append(f"only the first {heard:g} s of {given:g} s are heard. Split it to have all of it heard.")
        frames = (min(size.num_samples, _MAX_SAMPLES) - self.shortest) // self.hop + 1
        rows = -(-frames // FRAMES_PER_ROW)
        return Layout(num_rows=rows, piece_costs=(rows,), warnings=tuple(warnings))

    def replace(self, layout: Layout, index: int) -> list[str | Rows]:
        return ["<|audio>", Rows(count=layout.num_rows, token=self.placeholder), "<audio|>"]

    def preprocess(self, item: Audio, layout: Layout) -> Iterator[Piece]:
        samples = np.pad(item.samples[:_MAX_SAMPLES], (self.frame_length // 2, 0))
        frames = sliding_window_view(samples[:-1], self.frame_length)[:: self.hop]
        magnitudes = np.abs(np.fft.rfft(frames * np.hanning(self.frame_length + 1)[:-1], self.fft_size))
        bands = np.einsum("tf,bf->tb", magnitudes, self.filters)
        yield Piece(values=torch.from_numpy(np.log(bands + self.floor).astype(np.float32)))

    def dummy(self, limit: Limit, options: Options) -> list[AudioSize]:
        return [AudioSize(num_samples=min(limit.length or _MAX_SAMPLES, _MAX_SAMPLES))]


def _mel_filters(hertz: NDArray[Any], num_bins: int, settings: Mapping[str, Any]) -> NDArray[np.float64]:
    """Triangles of height 1 on HTK's mel scale, which is the logarithm of 700 Hz more than the frequency."""
    lowest, highest = settings.get("min_frequency", 0.0), settings.get("max_frequency", 8000.0)
    edges = np.geomspace(700 + lowest, 700 + highest, num_bins + 2) - 700
    return np.stack([np.interp(hertz, corners, (0, 1, 0)) for corners in sliding_window_view(edges, 3)])
