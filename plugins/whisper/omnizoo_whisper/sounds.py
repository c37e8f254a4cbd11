"""From samples to the rows that the decoder attends to. Every sound is filled up with silence to a whole window."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from omnizoo.layers import AudioTower, AudioTowerSpec, LogMel, Weights, separate_windows
from omnizoo.plugin import (
    Audio,
    AudioModality,
    AudioSize,
    Budget,
    Checkpoint,
    CheckpointError,
    Encoder,
    InputError,
    Layout,
    Limit,
    Options,
    Piece,
    Rows,
)


class SoundEncoder(Encoder):
    def __init__(self, spec: AudioTowerSpec, weights: Weights) -> None:
        self.tower = AudioTower(weights / "model.encoder", spec)

    def encode(self, pieces: Sequence[Piece]) -> Sequence[Tensor]:
        lengths = [self.tower.spec.num_positions] * len(pieces)
        x = torch.cat([self.tower.stem(piece.values) for piece in pieces])
        return self.tower.norm(self.tower(x, separate_windows(lengths))).split_with_sizes(lengths)


class Sounds(AudioModality[Options, Layout]):
    is_cross_attended = True
    placeholder = ""
    options = Options()

    def __init__(self, checkpoint: Checkpoint, config: Mapping[str, Any]) -> None:
        self.tower = tower = AudioTowerSpec.from_config(config)
        self.encoder = partial(SoundEncoder, tower)
        settings = checkpoint.processor_config("feature_extractor")
        self.sample_rate = settings.get("sampling_rate", self.sample_rate)
        self.log_mel = LogMel(
            num_bins=settings.get("feature_size", tower.num_bins),
            sample_rate=self.sample_rate,
            fft_size=settings.get("n_fft", 400),
            hop=settings.get("hop_length", 160),
            max_samples=settings.get("chunk_length", 30) * self.sample_rate,
        )
        made = (self.log_mel.num_bins, self.log_mel.num_frames(self.log_mel.max_samples))
        if made != (taken := (tower.num_bins, 2 * tower.num_positions)):
            raise CheckpointError(f"The feature extractor makes {made} bins and frames, but the tower takes {taken}.")
        for key in ("dither", "padding_value", "do_normalize"):
            if settings.get(key):
                raise CheckpointError(f"The feature extractor sets {key}, which is not supported.")

    def layout(self, size: AudioSize, options: Options, budget: Budget) -> Layout:
        if size.num_samples > self.log_mel.max_samples:
            given, heard = size.num_samples / self.sample_rate, self.log_mel.max_samples / self.sample_rate
            raise InputError(
                f"it lasts {given:.7g} s, and Whisper hears {heard:g} s at once. "
                "Use llm.transcribe, which follows a recording of any length."
            )
        return Layout(num_rows=self.tower.num_positions, piece_costs=(self.tower.num_positions,))

    def replace(self, layout: Layout, index: int) -> list[str | Rows]:
        return []

    def preprocess(self, item: Audio, layout: Layout) -> Iterator[Piece]:
        yield Piece(values=self.log_mel(item.samples, 2 * layout.num_rows))

    def dummy(self, limit: Limit, options: Options) -> list[AudioSize]:
        return [AudioSize(num_samples=min(limit.length or self.log_mel.max_samples, self.log_mel.max_samples))]
