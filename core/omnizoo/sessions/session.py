"""`Session` and `AsyncSession`: append messages as they come, and ask for an answer at any time."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from functools import cache, partial
from typing import Any, Self

from omnizoo.frontend import Frontend, checks_keywords
from omnizoo.outputs import LoRARequest, RequestOutput
from omnizoo.prompt.inputs import MessageInput
from omnizoo.sampling_params import SamplingParams
from omnizoo.sessions.context import Generated
from omnizoo.sessions.conversation import Conversation
from omnizoo.work import off_loop

Outputs = AsyncGenerator[RequestOutput, None]


class Session:
    """Made by `LLM.session`. A call that fails or is interrupted leaves it as it was."""

    def __init__(
        self,
        front: Frontend,
        mm_processor_kwargs: Mapping[str, Any] | None,
        lora_request: LoRARequest | None,
        chat_template_kwargs: Mapping[str, Any] | None,
    ) -> None:
        self._front = front
        front.variant(lora_request)
        self._conversation = Conversation(front, mm_processor_kwargs, lora_request, chat_template_kwargs)
        self._lock = threading.Lock()

    def append(self, message: Mapping[str, Any]) -> None:
        """Encode and prefill one chat message. It continues the turn of an earlier one with the same role."""
        conversation = self._conversation
        with self._lock, conversation.call() as call:
            draft = conversation.draft(call.held, message)
            with conversation.encoding(draft) as encoding:
                for future in encoding:
                    future.result()
            held = conversation.absorb(draft, encoding)
            self._front.handle().result(conversation.prefill(held))
            call.held = held

    @checks_keywords
    def generate(
        self, params: SamplingParams | None = None, *, modalities: Sequence[str] | None = None
    ) -> RequestOutput:
        """Answer all that has been appended. The answer becomes part of the session."""
        conversation = self._conversation
        with self._lock, conversation.call() as call:
            request = conversation.request(call.held, params, modalities)
            output = self._front.handle().result(request)
            call.held = conversation.answered(call.held, conversation.heard(Generated(), output, request.params))
            return output

    def close(self) -> None:
        self._conversation.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncSession:
    """Made by `AsyncLLM.session`. Calls take turns in their order. One that fails leaves the session as it was."""

    def __init__(
        self,
        front: Frontend,
        mm_processor_kwargs: Mapping[str, Any] | None,
        lora_request: LoRARequest | None,
        chat_template_kwargs: Mapping[str, Any] | None,
    ) -> None:
        self._front = front
        self._conversation = Conversation(front, mm_processor_kwargs, lora_request, chat_template_kwargs)
        self._lock = asyncio.Lock()
        self._handle = front.handle()
        """Of the latest answer."""
        self._paused: tuple[asyncio.Task[Any] | None, Outputs] | None = None
        """An answer that waits to be read further, and the task that reads it."""

    async def append(self, message: Mapping[str, Any] | MessageInput) -> None:
        """Encode and prefill one chat message. It continues the turn of an earlier one with the same role."""
        conversation = self._conversation
        await self._leave_own_answer()
        async with self._lock:
            with conversation.call() as call:
                draft = await off_loop(conversation.draft, call.held, message)
                with conversation.encoding(draft) as encoding:
                    for future in encoding:
                        await asyncio.wrap_future(future)
                held = await off_loop(conversation.absorb, draft, encoding)
                async for _ in self._front.handle().stream(partial(conversation.prefill, held)):
                    call.held = held

    @checks_keywords
    async def generate(
        self, params: SamplingParams | None = None, *, modalities: Sequence[str] | None = None
    ) -> Outputs:
        """Outputs as they come. Closing the generator cuts the answer short; the session keeps what was yielded."""
        await self._leave_own_answer()
        async with aclosing(self._answer(params, modalities)) as answer:
            async for output in answer:
                self._paused = paused = (asyncio.current_task(), answer)
                try:
                    yield output
                finally:
                    if self._paused is paused:
                        self._paused = None

    async def close(self) -> None:
        """An answer in progress ends with the finish reason `abort`."""
        self._conversation.close()
        self._handle.abort()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _leave_own_answer(self) -> None:
        """A task that waited for the answer which it has stopped reading would wait for ever."""
        if self._paused and self._paused[0] is asyncio.current_task():
            (_, answer), self._paused = self._paused, None
            await answer.aclose()

    async def _answer(self, params: Any, modalities: Any) -> Outputs:
        conversation, generated = self._conversation, Generated()
        async with self._lock:
            with conversation.call() as call:
                self._handle = self._front.handle()
                prepare = cache(partial(conversation.request, call.held, params, modalities))
                try:
                    async with aclosing(self._handle.stream(prepare)) as outputs:
                        async for output in outputs:
                            generated = conversation.heard(generated, output, prepare().params)
                            if not output.finished:
                                yield output
                except Exception:
                    generated = Generated()
                    raise
                finally:
                    call.held = conversation.answered(call.held, generated)
        yield output
