"""From samples to rows: 100 spectrogram frames a second become 50 positions, and those 25 rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from omnizoo.layers import AudioTower, AudioTowerSpec, Linear, LogMel, Weights, separate_windows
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

_START, _TOKEN, _END = "<|audio_bos|>", "<|AUDIO|>", "<|audio_eos|>"
_TOWER_DEFAULTS = {
    "d_model": 1280,
    "encoder_layers": 32,
    "encoder_attention_heads": 20,
    "encoder_ffn_dim": 5120,
    "num_mel_bins": 128,
}


@dataclass(frozen=True, kw_only=True, eq=False)
class Clip(Piece):
    num_positions: int


class SoundEncoder(Encoder):
    def __init__(self, spec: AudioTowerSpec, hidden_size: int, weights: Weights) -> None:
        self.tower = AudioTower(weights / "audio_tower", spec)
        self.projector = Linear(weights / "multi_modal_projector.linear", spec.block.width, hidden_size)

    def encode(self, pieces: Sequence[Clip]) -> Sequence[Tensor]:
        # The authors run all 30 seconds and hide the padding from attention. Leaving it out gives the same rows.
        lengths = [clip.num_positions for clip in pieces]
        x = torch.cat([self.tower.stem(clip.values)[: clip.num_positions] for clip in pieces])
        x = self.tower(x, separate_windows(lengths))
        pooled = torch.cat([(rows[:-1:2] + rows[1::2]) / 2 for rows in x.split(lengths)])
        return self.projector(self.tower.norm(pooled)).split_with_sizes([length // 2 for length in lengths])


class Sounds(AudioModality[Options, Layout]):
    placeholder = _START + _TOKEN + _END
    options = Options()

    def __init__(self, checkpoint: Checkpoint, hidden_size: int) -> None:
        tower = AudioTowerSpec.from_config(_TOWER_DEFAULTS | checkpoint.config["audio_config"])
        self.encoder = partial(SoundEncoder, tower, hidden_size)
        settings = checkpoint.processor_config("feature_extractor")
        self.sample_rate = settings.get("sampling_rate", self.sample_rate)
        self.log_mel = LogMel(
            num_bins=settings.get("feature_size", tower.num_bins),
            sample_rate=self.sample_rate,
            fft_size=settings.get("n_fft", 400),
            hop=settings.get("hop_length", 160),
            max_samples=settings.get("chunk_length", 30) * self.sample_rate,
        )
        self.max_frames = self.log_mel.num_frames(self.log_mel.max_samples)
        made, taken = (self.log_mel.num_bins, self.max_frames), (tower.num_bins, 2 * tower.num_positions)
        if made != taken:
            raise CheckpointError(f"The feature extractor makes {made} bins and frames, but the tower takes {taken}.")
        for key in ("dither", "padding_value", "do_normalize"):
            if settings.get(key):
                raise CheckpointError(f"The feature extractor sets {key}, which is not supported.")

    def layout(self, size: AudioSize, options: Options, budget: Budget) -> Layout:
        positions = -(-self.log_mel.num_frames(size.num_samples) // 2)
        if positions < 2:
            shortest = AudioSize(num_samples=2 * self.log_mel.hop + 1)
            raise InputError(f"a sound of {size} is too short to give a token. Pass at least {shortest}.")
        warnings = []
        if size.num_samples > self.log_mel.max_samples:
            heard, given = self.log_mel.max_samples / self.sample_rate, size.num_samples / self.sample_rate
            warnings.append(f"only the first {heard:g} s of {given:g} s are heard. Split it to have all of it heard.")
        return Layout(num_rows=positions // 2, piece_costs=(positions,), warnings=tuple(warnings))

    def replace(self, layout: Layout, index: int) -> list[str | Rows]:
        return [_START, Rows(count=layout.num_rows, token=_TOKEN), _END]

    def chat_placeholder(self, index: int) -> str:
        return f"Audio {index + 1}: {self.placeholder}\n"

    def preprocess(self, item: Audio, layout: Layout) -> Iterator[Clip]:
        (positions,) = layout.piece_costs
        # Through the two convolutions, the last position also sees the first frames of the silence that follows.
        frames = min(2 * positions + 1, self.max_frames)
        yield Clip(values=self.log_mel(item.samples[: self.log_mel.max_samples], frames), num_positions=positions)

    def dummy(self, limit: Limit, options: Options) -> list[AudioSize]:
        longest = min(limit.length or self.log_mel.max_samples, self.log_mel.max_samples)
        return [AudioSize(num_samples=longest)]
