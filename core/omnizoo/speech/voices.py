"""An engine's speech: checking what is asked for, loading on first use, and the thread that speaks."""

import random
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import torch

from omnizoo.engine.request import Request
from omnizoo.engine.thread import EngineThread
from omnizoo.fields import checked, refuse_unknown
from omnizoo.kernels import Kernels
from omnizoo.log import logger
from omnizoo.model.device import made_current
from omnizoo.outputs import RequestOutput
from omnizoo.plugin import Speech
from omnizoo.prompt.inputs import PromptInput
from omnizoo.prompt.tokenizer import PromptTokenizer, require_unicode
from omnizoo.speech.loading import MakeSpeaker, load_speech
from omnizoo.speech.narration import Narration
from omnizoo.startup.config import EngineConfig
from omnizoo.types import Audio, CheckpointError, EngineError, InputError


def wants_audio(modalities: Any) -> bool:
    if modalities is None:
        return False
    if not isinstance(modalities, list | tuple) or not modalities or not all(isinstance(m, str) for m in modalities):
        raise InputError(f'modalities must be ["text"] or ["text", "audio"], not {modalities!r}.')
    refuse_unknown("output modality", modalities, ["text", "audio"])
    return "audio" in modalities


def check_script(text: Any, temperature: Any) -> None:
    if not isinstance(text, str) or not require_unicode(text).strip():
        raise InputError(f"The text to speak must be a string that is not blank, not {text!r}.")
    if temperature is not None and checked("temperature", temperature, float) < 0:
        raise InputError(f"temperature must be at least 0, or None, not {temperature!r}.")


def audio_of(output: RequestOutput) -> Audio:
    for warning in output.warnings:
        logger.warning("%s", warning)
    assert output.outputs[0].audio is not None
    return output.outputs[0].audio


class Voices:
    """Its methods may be called from any thread."""

    def __init__(
        self, config: EngineConfig, tokenizer: PromptTokenizer, kernels: Kernels, engine: EngineThread
    ) -> None:
        self._config, self._tokenizer, self._kernels, self._engine = config, tokenizer, kernels, engine
        self._make_speaker: MakeSpeaker | None = None
        self._loading = threading.Lock()
        self._seeds = random.Random(config.args.seed)
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="omnizoo-speech")

    @property
    def speech(self) -> Speech:
        family = self._config.family
        if family.speech is None:
            raise InputError(f"{family.name} cannot speak. Ask for text alone, or use a model with speech output.")
        if family.decoder_module is not None:
            raise InputError(f"{family.name} cannot speak: a decoder module of its own gives no hidden state.")
        if not self._config.sizing.has_room_for_speech:
            raise InputError("The plan has no room for the speech weights. Raise memory, or lower max_model_len.")
        return family.speech

    def with_header(self, given: PromptInput) -> PromptInput:
        return replace(given, option_layers=[self.speech.prompt_options, *given.option_layers])

    def attach(self, request: Request, script: str | None = None, temperature: float | None = None) -> None:
        """Have the request's answer spoken, or `script` in its place."""
        speech, params, tokenizer = self.speech, request.params, self._tokenizer
        if params.n != 1 or not params.detokenize:
            raise InputError("Audio is made from the text of one answer. Pass n=1 and detokenize=True.")
        make_speaker = self._loaded()
        token_ids, state_id = request.prompt.token_ids, tokenizer.added_token_id(speech.state_token)
        if state_id not in token_ids:
            raise InputError(
                f"Audio needs {speech.state_token} in the prompt. Keep the model's own chat template and generation "
                f"prompt, and leave {', '.join(speech.prompt_options) or 'its options'} unset."
            )
        if script is None and params.temperature == 0:
            temperature = 0
        seed = self._seeds.getrandbits(63) if params.seed is None else params.seed
        request.listener = Narration(
            lambda state: make_speaker(state, temperature, seed),
            len(token_ids) - 1 - token_ids[::-1].index(state_id),
            self._schedule,
            speech.sample_rate,
            script,
            tokenizer.added_token_id(speech.end_token) if speech.end_token else None,
        )

    def close(self) -> None:
        with self._loading:
            self._make_speaker = None

    def _loaded(self) -> MakeSpeaker:
        with self._loading, made_current(self._kernels.device):
            if self._make_speaker is None:
                try:
                    self._make_speaker = load_speech(self.speech, self._config, self._kernels)
                except CheckpointError as error:
                    raise InputError(f"This checkpoint cannot speak. {error}") from None
                finally:
                    self._kernels.release_threads()
            return self._make_speaker

    def _schedule(self, turn: Callable[[EngineError | None], bool]) -> None:
        """Repeat `turn`, behind those of other requests, for as long as it has more to do."""

        def run() -> None:
            with torch.inference_mode(), made_current(self._kernels.device):
                if turn(self._engine.stopped):
                    self._schedule(turn)
                else:
                    self._kernels.release_threads()

        try:
            self._worker.submit(run)
        except RuntimeError:  # the interpreter is exiting
            turn(EngineError("The engine was shut down."))
