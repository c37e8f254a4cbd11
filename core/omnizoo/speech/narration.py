"""One request's speech. It stands between the engine and the caller, and adds audio to the outputs."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from omnizoo.engine.request import Request
from omnizoo.outputs import RequestOutput
from omnizoo.plugin import Speaker
from omnizoo.sampling_params import RequestOutputKind
from omnizoo.types import Audio, EngineError, InputError


class Narration:
    """`hear` and `abort` run on the engine's thread and never wait for sound. Turns run on the speech thread."""

    def __init__(
        self,
        make_speaker: Callable[[Tensor], Speaker],
        state_position: int,
        schedule: Callable[[Callable[[EngineError | None], bool]], None],
        sample_rate: int,
        script: str | None,
        end_token: int | None,
    ) -> None:
        self.awaited_state: int | None = state_position
        self._make_speaker, self._schedule = make_speaker, schedule
        self._sample_rate, self._script, self._end_token = sample_rate, script, end_token
        self._lock = threading.RLock()
        self._request: Request | None = None
        """From the engine's first output until the caller has the last."""
        self._latest: RequestOutput
        self._unsaid: deque[str | None] = deque()
        """None marks the end of the text."""
        self._num_heard = 0
        self._is_listening = script is None
        self._is_scheduled = False
        self._sound: Iterator[Tensor | None] | None = None
        self._error: Exception | None = None
        self._audio: Audio | None = None
        self._pieces: list[NDArray[np.float32]] = []

    def take_state(self, state: Tensor) -> None:
        self._state, self.awaited_state = state, None

    def hear(self, request: Request, output: RequestOutput) -> None:
        with self._lock:
            if self._error:  # the caller has been told, and this has the engine drop the request
                request.error = self._error
                return
            self._request, self._latest = request, output
            if output.error or (output.finished and output.outputs[0].finish_reason == "abort"):
                self._end(output)
                return
            if not output.outputs:
                return
            answer, only_new = output.outputs[0], request.params.output_kind is RequestOutputKind.DELTA
            self._is_listening &= self._end_token not in answer.token_ids[-1:]
            if self._is_listening and (new := answer.text[0 if only_new else self._num_heard :]):
                self._unsaid.append(new)
            self._num_heard = len(answer.text)
            if output.finished:
                self._unsaid.append(None)
            self._send(output, None)
            if only_new:
                told = replace(answer, text="", token_ids=[], tool_calls=[], logprobs=answer.logprobs and [])
                told = replace(told, num_reasoning_tokens=0, num_accepted_tokens=0, num_rejected_tokens=0)
                self._latest = replace(output, outputs=[replace(told, reasoning=None)])
            if self._unsaid and not self._is_scheduled:
                self._is_scheduled = True
                self._schedule(self._take_turn)

    def abort(self) -> None:
        """Once the text is finished. Before that, the engine's last output says so."""
        with self._lock:
            if self._request:
                answer = replace(self._latest.outputs[0], finish_reason="abort", stop_reason=None)
                self._end(replace(self._latest, outputs=[answer]))

    def _take_turn(self, stopped: EngineError | None) -> bool:
        """Make one piece of sound. Returns whether there may be more to do at once."""
        if self._request is None:
            return False
        try:
            if stopped:
                raise EngineError(*stopped.args)
            sound = self._sound = self._sound or self._speak()
            piece = next(sound)
            samples = None if piece is None else piece.float().cpu().numpy()
        except StopIteration:
            with self._lock:
                self._end(self._latest)
            return False
        except Exception as error:
            self._fail(error)
            return False
        with self._lock:
            if samples is None:
                self._is_scheduled = bool(self._unsaid)
            elif len(samples):
                self._send(self._latest, samples)
            return self._is_scheduled

    def _speak(self) -> Iterator[Tensor | None]:
        """None where it waits for text."""
        speaker = self._make_speaker(self._state)
        if self._script is not None:
            yield from speaker.say(self._script)
            return
        while True:
            if not self._unsaid:
                yield None
            elif (text := self._unsaid.popleft()) is not None:
                yield from speaker.add(text)
            else:
                yield from speaker.finish()
                return

    def _fail(self, error: Exception) -> None:
        if not isinstance(error, InputError | EngineError):
            cause, error = error, EngineError(f"Speech failed with {type(error).__name__}: {error}")
            error.__cause__ = cause
        with self._lock:
            self._error = error
            self._end(replace(self._latest, outputs=[], error=error))

    def _send(self, output: RequestOutput, samples: NDArray[np.float32] | None) -> None:
        if (request := self._request) is None:
            return
        kind = request.params.output_kind
        if kind is RequestOutputKind.DELTA:
            audio = None if samples is None else Audio(samples, self._sample_rate)
        else:
            self._pieces += [] if samples is None else [samples]
            if kind is RequestOutputKind.FINAL_ONLY:
                return
            audio = self._audio = self._audio if samples is None else self._all_audio()
        answer = replace(output.outputs[0], audio=audio, finish_reason=None, stop_reason=None)
        request.deliver(replace(output, outputs=[answer], finished=False))

    def _end(self, output: RequestOutput) -> None:
        request, self._request, self._sound = self._request, None, None
        if request is None:
            return
        audio = None if request.params.output_kind is RequestOutputKind.DELTA else self._all_audio()
        answers = [replace(answer, audio=audio) for answer in output.outputs]
        metrics = replace(request.metrics, finished_time=time.time())
        request.deliver(replace(output, outputs=answers, finished=True, metrics=metrics))

    def _all_audio(self) -> Audio:
        return Audio(np.concatenate([np.empty(0, np.float32), *self._pieces]), self._sample_rate)
