"""A request inside the engine, and the outputs that it sends back."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from operator import attrgetter
from typing import Protocol

from torch import Tensor

from omnizoo.engine.failures import detached
from omnizoo.engine.lease import Lease
from omnizoo.model.model import Variant
from omnizoo.outputs import Logprobs, LoRARequest, RequestMetrics, RequestOutput
from omnizoo.prompt.builder import Prompt
from omnizoo.sampling.completion import Completion
from omnizoo.sampling_params import RequestOutputKind, SamplingParams

_FINISH_REASON = attrgetter("finish_reason")


class Listener(Protocol):
    """Gets every output in the caller's place, and delivers outputs of its own, perhaps after the engine is done."""

    awaited_state: int | None
    """The prompt token whose final hidden state it still waits for."""

    def take_state(self, state: Tensor) -> None: ...

    def hear(self, request: "Request", output: RequestOutput) -> None: ...

    def abort(self) -> None: ...


@dataclass(kw_only=True, eq=False)
class Request:
    """Made on the caller's thread. Once submitted, only the engine's thread touches it."""

    request_id: str
    prompt: Prompt
    params: SamplingParams
    completions: list[Completion]
    variant: Variant
    lora_request: LoRARequest | None
    priority: int
    metrics: RequestMetrics
    warnings: list[str]
    """Of the adapter and the grammar."""
    expected_tokens: str = ""
    """Of text that the answer is likely to repeat, a character for each. They are only drafted from."""
    num_cached_tokens: int = 0
    prompt_logprobs: list[Logprobs | None] = field(default_factory=lambda: [None])
    error: Exception | None = None
    listener: Listener | None = None
    lease: Lease | None = None
    deliver: Callable[[RequestOutput], None] = field(init=False)
    """Called on the engine's thread or the listener's, last with a finished output. It must not block."""

    @property
    def finished(self) -> bool:
        return self.error is not None or all(map(_FINISH_REASON, self.completions))

    @cached_property
    def is_streamed(self) -> bool:
        """Whether anybody wants an output before the last."""
        return self.params.output_kind is not RequestOutputKind.FINAL_ONLY or self.listener is not None

    @property
    def awaited_state(self) -> int | None:
        return self.listener.awaited_state if self.listener else None

    def report(self) -> None:
        """Send what is new, if the caller wants it yet."""
        kind, finished = self.params.output_kind, self.finished
        if finished:
            self.metrics.finished_time = time.time()
        elif not self.is_streamed:
            return
        only_new = kind is RequestOutputKind.DELTA
        completions = (
            [] if self.error else [completion for completion in self.completions if completion.has_news or not only_new]
        )
        scored = self.params.prompt_logprobs is not None and len(self.prompt_logprobs) == len(self.prompt.token_ids)
        deliver = partial(self.listener.hear, self) if self.listener else self.deliver
        deliver(
            RequestOutput(
                request_id=self.request_id,
                prompt=self.prompt.text,
                prompt_token_ids=self.prompt.token_ids,
                outputs=[completion.output(only_new, self.lora_request) for completion in completions],
                finished=finished,
                prompt_logprobs=self.prompt_logprobs if scored else None,
                metrics=replace(self.metrics),
                lora_request=self.lora_request,
                num_cached_tokens=self.num_cached_tokens,
                warnings=[
                    *self.prompt.warnings,
                    *self.warnings,
                    *dict.fromkeys(a.warning for a in self.completions if a.warning),
                ],
                error=self.error and detached(self.error),
                items=self.prompt.items,
            )
        )
