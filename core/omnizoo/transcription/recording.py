"""A sound of any length, of which one window at a time is decoded and put to the engine."""

import math
import random
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omnizoo.engine.lease import Lease
from omnizoo.frontend import Frontend
from omnizoo.media.audio import SAMPLE_BYTES, AudioFile, GivenSamples, open_audio
from omnizoo.media.blobs import name_of
from omnizoo.media.decoders.audio import NoAudioTrackError
from omnizoo.media.settings import MediaLimits, MediaSettings
from omnizoo.outputs import CompletionOutput
from omnizoo.plugin import Attempt, AudioModality, LogitRule
from omnizoo.prompt.inputs import MediaInput, MessageInput, PromptInput
from omnizoo.prompt.items import about
from omnizoo.sampling_params import SamplingParams
from omnizoo.startup.config import EngineConfig
from omnizoo.transcription.levels import steady_lead
from omnizoo.transcription.order import Order
from omnizoo.types import Audio, EngineError, InputError
from omnizoo.work import current_work

_DEFAULT_SECONDS = 7 * 86400.0
"""In place of the default of `max_audio_seconds`, which is for sounds that are held whole."""


def open_sound(config: EngineConfig, source: Any) -> AudioFile | GivenSamples:
    """Its length is then known, and within the limits. No model is needed, but one that hears must be configured."""
    if isinstance(source, AudioFile | GivenSamples):
        return source
    modality = config.items.modalities["audio"]
    assert isinstance(modality, AudioModality)
    limits = MediaLimits(**{"max_audio_seconds": _DEFAULT_SECONDS, **(config.args.media_limits or {})})
    with about(_label(source)):
        try:
            return open_audio(source, modality.sample_rate, MediaSettings(limits=limits, room=config.budgets.requests))
        except NoAudioTrackError:
            raise InputError("it has no sound track, so there is nothing to transcribe.") from None


def _label(source: Any) -> str:
    return f"audio ({name})" if (name := name_of(source)) else "audio"


class OpenRecording:
    """The contract's `Recording`. Its methods wait, and end when the current work is cancelled."""

    def __init__(self, front: Frontend, source: Any, order: Order) -> None:
        sound = open_sound(front.config, source)
        self.num_samples, self.sample_rate = sound.size.num_samples, sound.rate
        self.max_model_len = front.config.plan.max_model_len
        self.num_prompt_tokens = self.num_generated_tokens = 0
        self._front, self._order, self._label, self._read = front, order, _label(source), sound.reader()
        self.warnings = [f"{self._label}: {warning}" for warning in sound.warnings]
        """Of the file, and of the requests so far."""
        self._start, self._window = 0, np.zeros(0, np.float32)
        self._lease: Lease | None = None

    def move_to(self, start: int, stop: int) -> NDArray[np.float32]:
        known, stop = self._start + len(self._window), min(stop, self.num_samples)
        if not self._start <= start <= known:
            raise EngineError(f"The plugin moves its window to sample {start}, outside {self._start} to {known}.")
        self.release()
        window = self._window[start - self._start :]
        if stop > known:
            budget, work = self._front.config.budgets.media, current_work()
            cost = min(2 * SAMPLE_BYTES * (stop - known), budget.largest_claim)  # the worker's, and ours
            with about(self._label), budget.claim(cost, work.priority) as claim:
                work.wait_for(claim)
                window = np.concatenate([window, self._read(stop - known)])
        self._start, self._window = start, window
        return window

    def steady_lead(self) -> int:
        return steady_lead(self._window, self.sample_rate)

    def generate(self, prompt: Sequence[int], temperature: float, max_tokens: int, rule: LogitRule) -> Attempt:
        return self._attempt(self._prompt(prompt), temperature, max_tokens, rule)

    def choose(self, prompt: Sequence[int], tokens: Sequence[int]) -> tuple[int, float]:
        params = SamplingParams(temperature=0, max_tokens=1, logprobs=0, allowed_token_ids=list(tokens))
        answer = self._run(self._prompt(prompt), params, None)
        return answer.token_ids[0], math.exp(answer.cumulative_logprob or 0)

    def ask(self, text: str, audio_first: bool, length: int, temperature: float, max_tokens: int) -> Attempt:
        """In chat, about the window's first `length` samples."""
        sound = self._sound(length)
        message = MessageInput(role="user", parts=[sound, text] if audio_first else [text, sound], fields={})
        given = PromptInput(messages=[message], media=[sound])
        return self._attempt(given, temperature, max_tokens, self._front.config.family.logit_rule)

    def release(self) -> None:
        """Give up the window's encoding."""
        lease, self._lease = self._lease, None
        if lease:
            with suppress(EngineError):  # an engine that has stopped holds nothing
                self._front.thread.post(lambda engine: engine.media.discard(lease))

    def _sound(self, length: int | None = None) -> MediaInput:
        return MediaInput(kind="audio", payload=Audio(self._window[:length], self.sample_rate))

    def _prompt(self, token_ids: Sequence[int]) -> PromptInput:
        return PromptInput(token_ids=list(token_ids), media=[self._sound()])

    def _attempt(self, given: PromptInput, temperature: float, max_tokens: int, rule: LogitRule | None) -> Attempt:
        seed = random.Random(f"{self._order.seed} {self._start} {temperature}").getrandbits(63)
        params = SamplingParams(temperature=temperature, max_tokens=max_tokens, seed=seed, logprobs=0)
        answer = self._run(given, params, rule)
        is_cut = answer.finish_reason == "length"
        return Attempt(
            text=answer.text,
            token_ids=answer.token_ids if is_cut else answer.token_ids[:-1],
            temperature=temperature,
            avg_logprob=(answer.cumulative_logprob or 0) / len(answer.token_ids),
            is_cut=is_cut,
        )

    def _run(self, given: PromptInput, params: SamplingParams, rule: LogitRule | None) -> CompletionOutput:
        front, order = self._front, self._order
        request = front.prepare(front.next_id(), given, params, order.lora_request, order.priority)
        request.lease = self._lease = self._lease or Lease(order.priority)
        request.completions[0].rule, request.completions[0].is_scored_under_rule = rule, True
        handle = front.handle()
        with current_work().interrupted_by(handle.abort):
            output = handle.result(request)
        self.warnings += [warning for warning in output.warnings if warning not in self.warnings]
        self.num_prompt_tokens += len(output.prompt_token_ids)
        self.num_generated_tokens += len(output.outputs[0].token_ids)
        return output.outputs[0]
