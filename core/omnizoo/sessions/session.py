"""`Session` and `AsyncSession`: append messages as they come, and ask for an answer at any time."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import aclosing
from functools import partial
from queue import SimpleQueue
from typing import Any, Self

from omnizoo.engine.failures import raise_failure
from omnizoo.engine.request import Request
from omnizoo.frontend import Frontend, checks_keywords
from omnizoo.outputs import LoRARequest, RequestOutput
from omnizoo.sampling_params import RequestOutputKind, SamplingParams
from omnizoo.sessions.context import Reply
from omnizoo.sessions.conversation import Conversation

Outputs = AsyncGenerator[RequestOutput, None]


class Session:
    """Made by `LLM.session`. A call that fails or is interrupted leaves it as it was."""

    def __init__(
        self, front: Frontend, mm_processor_kwargs: Mapping[str, Any] | None, lora_request: LoRARequest | None
    ) -> None:
        self._front = front
        front.variant(lora_request)
        self._conversation = Conversation(front, mm_processor_kwargs, lora_request)
        self._lock = threading.Lock()

    def append(self, message: Mapping[str, Any]) -> None:
        """Encode and prefill one chat message. It continues the turn of an earlier one with the same role."""
        conversation = self._conversation
        with self._lock, conversation.call() as call:
            draft = conversation.draft(call.held, message)
            with conversation.encoding(draft) as futures:
                held = conversation.absorb(draft, [future.result() for future in futures])
            self._run(conversation.prefill(held, self._front.next_id()))
            call.held = held

    @checks_keywords
    def generate(
        self, params: SamplingParams | None = None, *, modalities: Sequence[str] | None = None
    ) -> RequestOutput:
        """Answer all that has been appended. The answer becomes part of the session."""
        conversation = self._conversation
        with self._lock, conversation.call() as call:
            request = conversation.request(call.held, params, modalities, self._front.next_id())
            output = self._run(request)
            call.held = conversation.answered(call.held, conversation.heard(Reply(), output, request.params))
            return output

    def close(self) -> None:
        self._conversation.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, request: Request) -> RequestOutput:
        finished: SimpleQueue[RequestOutput] = SimpleQueue()
        request.params.output_kind, request.deliver = RequestOutputKind.FINAL_ONLY, finished.put
        try:
            self._front.submit([request])
            output = finished.get()
        except BaseException:  # Ctrl-C too
            self._front.abort([request])
            raise
        raise_failure(output)
        return output


class AsyncSession:
    """Made by `AsyncLLM.session`. Calls take turns in their order. One that fails leaves the session as it was."""

    def __init__(
        self,
        front: Frontend,
        stream: Callable[[Callable[[str], Request]], Outputs],
        mm_processor_kwargs: Mapping[str, Any] | None,
        lora_request: LoRARequest | None,
    ) -> None:
        self._front = front
        self._stream = stream
        self._conversation = Conversation(front, mm_processor_kwargs, lora_request)
        self._lock = asyncio.Lock()
        self._closed = False
        self._request: Request | None = None
        """Of the answer in progress."""
        self._paused: tuple[asyncio.Task[Any] | None, Outputs] | None = None
        """An answer that waits to be read further, and the task that reads it."""

    async def append(self, message: Mapping[str, Any]) -> None:
        """Encode and prefill one chat message. It continues the turn of an earlier one with the same role."""
        conversation = self._conversation
        await self._leave_own_answer()
        async with self._lock:
            with conversation.call() as call:
                draft = await asyncio.to_thread(conversation.draft, call.held, message)
                with conversation.encoding(draft) as futures:
                    results = [await asyncio.wrap_future(future) for future in futures]
                held = await asyncio.to_thread(conversation.absorb, draft, results)
                async for _ in self._stream(partial(conversation.prefill, held)):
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
        self._closed = True
        self._conversation.close()
        self._front.abort([self._request] if self._request else [])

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
        conversation, reply = self._conversation, Reply()
        made: list[Request] = []
        async with self._lock:
            with conversation.call() as call:

                def prepare(request_id: str) -> Request:
                    made.append(conversation.request(call.held, params, modalities, request_id))
                    self._request = made[0]
                    return made[0]

                try:
                    async with aclosing(self._stream(prepare)) as outputs:
                        async for output in outputs:
                            if self._closed:  # perhaps before the engine knew of the request
                                self._front.abort(made)
                            reply = conversation.heard(reply, output, made[0].params)
                            if not output.finished:
                                yield output
                except Exception:
                    reply = Reply()
                    raise
                finally:
                    self._request = None
                    call.held = conversation.answered(call.held, reply)
        yield output
