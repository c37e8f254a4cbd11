"""`AsyncLLM`: streams of outputs, for asyncio."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any, Literal

from omnizoo.base_llm import BaseLLM
from omnizoo.engine.handle import RequestHandle
from omnizoo.engine.request import Request
from omnizoo.frontend import checks_keywords
from omnizoo.outputs import LoRARequest, Metric, RequestOutput, Transcription
from omnizoo.prompt.inputs import read_prompt
from omnizoo.prompt.messages import chat_settings, read_chat
from omnizoo.sampling_params import SamplingParams
from omnizoo.sessions.session import AsyncSession
from omnizoo.speech.voices import audio_of
from omnizoo.transcription import Order, stream
from omnizoo.types import Audio, InputError
from omnizoo.work import off_loop


class AsyncLLM(BaseLLM):
    """A model and its engine. The keywords are the fields of `EngineArgs`."""

    def __init__(self, model: Any, **options: Any) -> None:
        super().__init__(model, **options)
        self._handles: dict[str, RequestHandle] = {}

    @checks_keywords
    def generate(
        self,
        prompt: Any,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Outputs as they come, the last with `finished`. Closing or cancelling the generator aborts the request."""
        read = partial(read_prompt, prompt, mm_processor_kwargs)
        return self._stream(
            lambda name: self._front.prepare(name, read(), sampling_params, lora_request, priority), request_id
        )

    @checks_keywords
    def chat(
        self,
        messages: Any,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        media_io_kwargs: Mapping[str, Any] | None = None,
        cache_salt: str | None = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool | None = None,
        enable_thinking: bool | None = None,
        reasoning_effort: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        modalities: Sequence[str] | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Like `generate`, for one conversation."""
        settings = chat_settings(
            chat_template,
            "auto",
            add_generation_prompt,
            continue_final_message,
            tools,
            chat_template_kwargs,
            tool_choice,
            parallel_tool_calls,
            enable_thinking,
            reasoning_effort,
        )
        read = partial(read_chat, messages, settings, mm_processor_kwargs, media_io_kwargs, cache_salt)
        return self._stream(
            lambda name: self._front.prepare(
                name, read(), sampling_params, lora_request, priority, modalities=modalities
            ),
            request_id,
        )

    @checks_keywords
    def transcribe(
        self,
        source: Any,
        *,
        language: str | None = None,
        task: Literal["transcribe", "translate"] = "transcribe",
        prompt: str | None = None,
        temperature: float | list[float] | None = None,
        timestamps: bool | None = None,
        seed: int = 0,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
    ) -> AsyncGenerator[Transcription, None]:
        """One recording's text as it grows, the last with `finished`. Leaving the generator ends the work."""
        order = Order(
            language=language,
            task=task,
            prompt=prompt,
            temperature=temperature,
            timestamps=timestamps,
            seed=seed,
            lora_request=lora_request,
            priority=priority,
        )
        return stream(self._front, source, order)

    @checks_keywords
    async def speak(
        self,
        text: str,
        messages: Any = None,
        temperature: float | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> Audio:
        """Say `text`, in the voice that `messages` ask for. A temperature of 0 is greedy, and None is the authors'."""
        outputs = self._stream(
            lambda name: self._front.prepare_speech(name, text, messages, temperature, mm_processor_kwargs)
        )
        (output,) = [output async for output in outputs]
        return audio_of(output)

    def session(
        self,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        lora_request: LoRARequest | None = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> AsyncSession:
        """A conversation whose parts are encoded and prefilled as they are appended."""
        return AsyncSession(self._front, mm_processor_kwargs, lora_request, chat_template_kwargs)

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Their streams end with the finish reason `abort`. Ids that are not running are passed over."""
        for name in [request_id] if isinstance(request_id, str) else request_id:
            if handle := self._handles.get(name):
                handle.abort()

    async def count_tokens(self, prompt_or_messages: Any, mm_processor_kwargs: Mapping[str, Any] | None = None) -> int:
        return await off_loop(self._front.count_tokens, prompt_or_messages, mm_processor_kwargs)

    async def get_metrics(self) -> list[Metric]:
        return await asyncio.wrap_future(self._front.metrics())

    async def reset_prefix_cache(self) -> bool:
        await asyncio.wrap_future(self._front.reset_prefix_cache())
        return True

    async def reset_mm_cache(self) -> None:
        await asyncio.wrap_future(self._front.reset_mm_cache())

    @property
    def errored(self) -> bool:
        """Whether the engine has stopped, so that every request fails."""
        return self._front.errored

    async def _stream(
        self, prepare: Callable[[str], Request], request_id: str | None = None
    ) -> AsyncGenerator[RequestOutput, None]:
        name = f"request-{self._front.next_id()}" if request_id is None else request_id
        if name in self._handles:
            raise InputError(f"A request with the id {name!r} is already running. Choose another id.")
        handle = self._handles[name] = self._front.handle()
        try:
            async with aclosing(handle.stream(partial(prepare, name))) as outputs:
                while not (output := await anext(outputs)).finished:
                    yield output
        finally:
            del self._handles[name]
        yield output


AsyncLLMEngine = AsyncLLM
