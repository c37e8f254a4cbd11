"""Streaming input: turns that stay open, and sounds that hear the ones before them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from omnizoo.layers import AudioTowerSpec
from omnizoo.plugin import AudioSize, Checkpoint, Encoder, InputError, Item, Message, SessionFormat, SessionState
from omnizoo_minicpm.audio import AudioSpec, Spectrogram, StreamedSpectrogram

_MOST_SAMPLES = 30 * 16000
_END = "<|im_end|>\n"


@dataclass(frozen=True, kw_only=True, eq=False)
class OmniState(SessionState):
    tower: AudioTowerSpec
    num_messages: int = 0
    turn_is_open: bool = False
    answer_ending: str = ""
    """What closes the last answer, once the user goes on."""
    cache: Tensor | None = None
    """The audio tower's keys and values. Later states write only beyond `num_steps`."""
    num_steps: int = 0

    def append(self, message: Message) -> tuple[str, Self]:
        sounds = [item for item in message.items if item.kind == "audio"]
        if len(sounds) > 1 or any(isinstance(s.size, AudioSize) and s.size.num_samples > _MOST_SAMPLES for s in sounds):
            raise InputError("A message of a session may hold one sound, of at most 30 s. Append it in several parts.")
        if message.fields:
            raise InputError(f"A message of this model's sessions has no {next(iter(message.fields))!r}. Remove it.")
        text = "".join(part.placeholder if isinstance(part, Item) else part for part in message.parts)
        state = replace(self, num_messages=self.num_messages + 1)
        if not self.num_messages:
            return f"<|im_start|>{message.role}\n{text}{_END}", state
        if message.role != "user":
            return text, replace(state, turn_is_open=False, cache=None, num_steps=0)
        opening = "" if self.turn_is_open else f"{self.answer_ending}<|im_start|>user\n"
        return opening + text, replace(state, turn_is_open=True)

    def answer_header(self) -> str:
        return f"{_END}<|im_start|>assistant\n<|spk_bos|><|spk|><|spk_eos|><|tts_bos|>"

    def answered(self, *, complete: bool) -> Self:
        ending = _END if complete else f"<|tts_eos|>{_END}"
        return replace(self, turn_is_open=False, answer_ending=ending, cache=None, num_steps=0)

    def encode(self, encoder: Encoder, pieces: Sequence[Spectrogram]) -> tuple[Tensor, Self]:
        (piece,) = pieces
        cache, first, count = self.cache, self.num_steps, -(-piece.values.shape[1] // 2)
        if cache is None or first + count >= self.tower.num_positions:
            cache, first = piece.values.new_empty(self.tower.cache_shape), 0
        streamed = StreamedSpectrogram(values=piece.values, num_rows=piece.num_rows, cache=cache, first_step=first)
        (rows,) = encoder.encode([streamed])
        # The first message holds instructions and a voice sample, which what follows does not hear.
        return rows, self if self.num_messages == 1 else replace(self, cache=cache, num_steps=first + count)


def session_format(checkpoint: Checkpoint) -> SessionFormat:
    tower = AudioSpec.from_config(checkpoint.config).tower
    return SessionFormat(
        start=OmniState(tower=tower),
        options={"max_slice_nums": 1, "use_image_id": False},
        carried_kinds=("audio",),
        carried_values=math.prod(tower.cache_shape),
    )
