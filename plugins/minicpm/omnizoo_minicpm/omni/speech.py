"""MiniCPM-o's speech: text and a voice become codes in rounds, and each round becomes sound."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import torch
from tokenizers import Tokenizer
from torch import Tensor

from omnizoo.layers import Weights
from omnizoo.plugin import Checkpoint, CheckpointError, Speaker, Speech
from omnizoo_minicpm.omni.speech_decoder import ROUND, Segment, SpeechConfig, SpeechDecoder
from omnizoo_minicpm.omni.speech_text import Script
from omnizoo_minicpm.omni.waveform import SAMPLE_RATE, SAMPLES_PER_FRAME, Dvae, Vocos

_OpenFile = Callable[[str], tuple[Weights, Mapping[str, tuple[int, ...]]]]

_TOKENIZER, _VOCODER = "assets/chattts_tokenizer/tokenizer.json", "assets/Vocos.pt"
_OVERLAP_FRAMES = 4
_OVERLAP = _OVERLAP_FRAMES * SAMPLES_PER_FRAME


def speech(checkpoint: Checkpoint) -> Speech | None:
    if not checkpoint.config.get("init_tts", True):
        return None
    return Speech(
        sample_rate=SAMPLE_RATE,
        state_token="<|spk|>",
        end_token="<|tts_eos|>",
        prompt_options={"use_tts_template": True},
        load=lambda weights, open_file: partial(_Speaker, _Stages(checkpoint, weights, open_file)),
        layers=partial(_layers, checkpoint),
    )


def _layers(checkpoint: Checkpoint, weights: Weights, open_file: _OpenFile) -> tuple[Vocos, SpeechDecoder, Dvae]:
    vocos = Vocos(*open_file(_VOCODER))
    return vocos, SpeechDecoder(weights / "tts", SpeechConfig.read(checkpoint.config)), Dvae(weights / "tts.dvae")


class _Stages:
    def __init__(self, checkpoint: Checkpoint, weights: Weights, open_file: _OpenFile) -> None:
        self.tokenizer = _read_tokenizer(checkpoint)
        if (start_id := self.tokenizer.token_to_id("[Stts]")) is None:
            raise CheckpointError(f"{_TOKENIZER} has no [Stts]. Check that it belongs to this model.")
        self.start_id = start_id
        self.vocos, self.decoder, self.dvae = _layers(checkpoint, weights, open_file)

    def samples(self, frames: Sequence[Sequence[int]]) -> Tensor:
        return self.vocos(self.dvae(frames)).cpu()


def _read_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    source = checkpoint.files.text(_TOKENIZER)
    try:
        tokenizer = Tokenizer.from_str(source)
    except Exception as error:  # the library raises nothing narrower
        raise CheckpointError(f"{_TOKENIZER} cannot be read ({error}). Download or copy it again.") from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.encode_special_tokens = True  # a text that spells out a control token stays text
    return tokenizer


class _Speaker(Speaker):
    def __init__(self, stages: _Stages, voice: Tensor, temperature: float | None, seed: int) -> None:
        self._stages, decoder = stages, stages.decoder
        self._config = decoder.config
        self._script = Script(stages.tokenizer, self._config.streaming_text_reserved_len)
        header = torch.cat([decoder.embed_text([stages.start_id]), decoder.embed_voice(voice)])
        self._new_segment = partial(Segment, decoder, header, temperature, torch.Generator().manual_seed(seed % 2**64))
        self._segment: Segment | None = None
        self._start = 0
        """The segment's first token."""
        self._last_frames: list[list[int]] = []
        self._held = torch.empty(0)

    def say(self, text: str) -> Iterator[Tensor]:
        self._script.set_whole(text)
        frames: list[list[int]] = []
        for new, ends_segment in self._rounds():
            frames += new
            yield self._stages.samples(frames) if ends_segment and frames else torch.empty(0)
            frames = [] if ends_segment else frames

    def add(self, text: str) -> Iterator[Tensor]:
        self._script.add(text)
        return (self._blend(frames) for frames, _ in self._rounds() if frames)

    def finish(self) -> Iterator[Tensor]:
        self._script.close()
        yield from (self._blend(frames) for frames, _ in self._rounds() if frames)
        yield self._held

    def _rounds(self) -> Iterator[tuple[list[list[int]], bool]]:
        """All that the text so far allows: each round's frames, and whether its segment ends with them."""
        script, config = self._script, self._config
        while self._start < len(script.token_ids):
            end, done = script.segment_end(self._start), len(self._segment.frames) if self._segment else 0
            text = script.token_ids[self._start : end]
            if end is None and len(text) < config.visible_text(done + ROUND - 1):
                return
            slots = text if end is None else [*text, config.text_eos_token_id]
            segment = self._segment = self._segment or self._new_segment()
            while not segment.is_finished and len(segment.frames) < done + ROUND:
                segment.step(slots)
            if segment.is_finished:  # text that the decoder stopped short of seeing opens the next segment
                self._start += min(segment.num_read, len(text))
                self._segment = None
            yield segment.frames[done:], segment.is_finished

    def _blend(self, frames: list[list[int]]) -> Tensor:
        """Each round repeats the last frames of the one before, whose samples were held back to fade into it."""
        frames = self._last_frames + frames
        samples = self._stages.samples(frames)
        if self._last_frames:
            steps = torch.arange(_OVERLAP)
            samples[:_OVERLAP] = ((_OVERLAP - steps) * self._held + (steps + 1) * samples[:_OVERLAP]) / (_OVERLAP + 1)
        self._last_frames, self._held = frames[-_OVERLAP_FRAMES:], samples[-_OVERLAP:]
        return samples[:-_OVERLAP]
