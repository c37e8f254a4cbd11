"""Sound: Whisper's encoder on windows of 30 s, each second of which hears only itself and the past."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from omnizoo.layers import MLP, AudioTower, AudioTowerSpec, LogMel, Weights
from omnizoo.plugin import (
    Audio,
    AudioModality,
    AudioSize,
    Budget,
    Embedded,
    Encoder,
    Features,
    InputError,
    Layout,
    Limit,
    Options,
    Piece,
    Rows,
    Window,
    embedding_rows,
    option,
)

_WHISPER_MEDIUM = {"d_model": 1024, "encoder_layers": 24, "encoder_attention_heads": 16, "encoder_ffn_dim": 4096}
_STEPS_PER_SECOND = 50
"""A step is one token of the tower, and stands for two frames of the spectrogram."""


@dataclass(frozen=True, kw_only=True)
class AudioSpec:
    tower: AudioTowerSpec
    chunk_steps: int
    """A step attends to its own chunk of this many steps, and to earlier ones."""
    steps_per_row: int
    output_width: int

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        tower = AudioTowerSpec.from_config(_WHISPER_MEDIUM | (config.get("audio_config") or {}))
        chunk_steps = int(_STEPS_PER_SECOND * config.get("audio_chunk_length", 1.0))
        return cls(
            tower=tower,
            chunk_steps=chunk_steps if chunk_steps > 0 else tower.num_positions,
            steps_per_row=config.get("audio_pool_step", 2),
            output_width=config["hidden_size"],
        )


@dataclass(frozen=True, kw_only=True, eq=False)
class Spectrogram(Piece):
    """One window's `[bins, frames]`, perhaps padded."""

    num_rows: int


@dataclass(frozen=True, kw_only=True, eq=False)
class StreamedSpectrogram(Spectrogram):
    """It hears all of itself and the `first_step` steps in `cache`, to which its own are added."""

    cache: Tensor
    first_step: int


class AudioEncoder(Encoder):
    def __init__(self, spec: AudioSpec, weights: Weights) -> None:
        self.spec = spec
        self.tower = AudioTower(weights / "apm", spec.tower)
        widths = (spec.tower.block.width, spec.output_width, spec.output_width)
        self.projector = MLP(weights / "audio_projection_layer", ["linear1"], "linear2", widths, "relu")

    def encode(self, pieces: Sequence[Spectrogram]) -> list[Tensor]:
        if isinstance(piece := pieces[0], StreamedSpectrogram):  # always alone
            stem = self.tower.stem(piece.values, piece.first_step)
            return [self.project(self.tower.resume(stem, piece.cache, piece.first_step), piece.num_rows)]
        stems = [self.tower.stem(piece.values) for piece in pieces]
        lengths, chunk = [len(stem) for stem in stems], self.spec.chunk_steps
        windows = [
            Window(start, min(start + chunk, last), last - length, min(start + chunk, last))
            for length, last in zip(lengths, accumulate(lengths), strict=True)
            for start in range(last - length, last, chunk)
        ]
        outputs = self.tower(torch.cat(stems), windows).split(lengths)
        return [self.project(steps, piece.num_rows) for steps, piece in zip(outputs, pieces, strict=True)]

    def project(self, steps: Tensor, num_rows: int) -> Tensor:
        """The decoder's rows for the tower's output. Steps beyond the last row are dropped."""
        projected = self.projector(self.tower.norm(steps[: num_rows * self.spec.steps_per_row]))
        return projected.view(num_rows, self.spec.steps_per_row, -1).mean(dim=1)


@dataclass(frozen=True, kw_only=True)
class SoundOptions(Options):
    chunk_input: bool = option(True, "Put markers round each second of a sound, not only round the whole.")


@dataclass(frozen=True, kw_only=True)
class SoundLayout(Layout):
    chunked: bool


class Sounds(AudioModality[SoundOptions, SoundLayout]):
    placeholder = "(<audio>./</audio>)"

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.spec = AudioSpec.from_config(config)
        self.encoder = partial(AudioEncoder, self.spec)
        self.options = SoundOptions().updated(config)
        self.log_mel = LogMel(num_bins=self.spec.tower.num_bins)

    def layout(self, size: AudioSize, options: SoundOptions, budget: Budget) -> SoundLayout:
        windows = list(self._windows(size.num_samples))
        if not windows:
            least = (2 * self.spec.steps_per_row - 2) * self.log_mel.hop + 1
            raise InputError(f"{size} is too short to hear. Pass at least {least} at {self.sample_rate} Hz.")
        layout = SoundLayout(
            num_rows=sum(rows for _, _, rows in windows),
            piece_costs=tuple(-(-frames // 2) for _, frames, _ in windows),
            chunked=options.chunk_input,
        )
        if not budget.allows(layout):
            raise InputError(
                f"{size.num_samples / self.sample_rate:.1f} s of sound take {layout.num_rows} tokens, which is more "
                "than the limits allow. Pass a shorter sound, or raise the limits."
            )
        return layout

    def replace(self, layout: SoundLayout, index: int) -> list[str | Rows]:
        group = _STEPS_PER_SECOND // self.spec.steps_per_row if layout.chunked else layout.num_rows
        parts: list[str | Rows] = []
        for start in range(0, layout.num_rows, group):
            parts += [
                "<|audio_start|>",
                Rows(count=min(group, layout.num_rows - start), token="<unk>"),
                "<|audio_end|>",
            ]
        return parts

    def preprocess(self, item: Audio, layout: SoundLayout) -> Iterator[Spectrogram]:
        for start, frames, rows in self._windows(len(item.samples)):
            values = self.log_mel(item.samples[start : start + self.log_mel.max_samples])
            yield Spectrogram(values=pad(values, (0, frames - values.shape[1])), num_rows=rows)

    def dummy(self, limit: Limit, options: SoundOptions) -> list[AudioSize]:
        return [AudioSize(num_samples=limit.length or self.log_mel.max_samples)]

    def from_embeddings(self, data: Any, options: SoundOptions) -> list[Embedded]:
        return [
            Embedded(layout=SoundLayout(num_rows=len(rows), chunked=options.chunk_input), features=Features(rows=rows))
            for rows in embedding_rows(data, "audio_embeds")
        ]

    def _windows(self, num_samples: int) -> Iterator[tuple[int, int, int]]:
        """The first sample, the frames to encode and the rows of each window that gives any rows."""
        chunk = self.spec.chunk_steps
        for start in range(0, num_samples, self.log_mel.max_samples):
            frames = self.log_mel.num_frames(num_samples - start)
            steps = -(-frames // 2)
            if start:
                # The authors pad a later window to the first one's length, and mask only the steps beyond the number
                # of frames. So the last chunk hears that much padding.
                frames = 2 * min(-(-steps // chunk) * chunk, frames, self.spec.tower.num_positions)
            if rows := steps // self.spec.steps_per_row:
                yield start, frames, rows
