"""Several prompts' outputs as one stream, and that stream as server-sent events."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing
from typing import Any

from fastapi.sse import EventSourceResponse, format_sse_event
from starlette.types import Receive, Scope, Send

from omnizoo.outputs import RequestOutput
from omnizoo.protocol.responses import ResponseBuilder
from omnizoo.serve.middleware import explain

News = list[tuple[int, RequestOutput]]
"""All that has come since the last look, each with its prompt's number."""


async def merged(streams: Sequence[AsyncGenerator[RequestOutput, None]]) -> AsyncGenerator[News, None]:
    """Nothing comes until every prompt has an output, so that a bad one fails before the response begins."""
    news: News = []
    silent = set(range(len(streams)))
    errors: list[Exception] = []
    changed = asyncio.Event()
    num_unfinished = len(streams)

    async def follow(number: int) -> None:
        try:
            async with aclosing(streams[number]) as stream:
                async for output in stream:
                    news.append((number, output))
                    silent.discard(number)
                    changed.set()
        except Exception as error:
            errors.append(error)
            changed.set()

    tasks = [asyncio.create_task(follow(number)) for number in range(len(streams))]
    try:
        while num_unfinished:
            await changed.wait()
            changed.clear()
            if errors:
                raise errors[0]
            if not silent:
                taken, news[:] = news[:], []
                num_unfinished -= sum(output.finished for _, output in taken)
                yield taken
    finally:
        for task in tasks:
            task.cancel()


class EventStream(EventSourceResponse):
    """Unlike that of a route that yields, its status waits for the first token, so an earlier error gets its own."""

    def __init__(self, outputs: AsyncGenerator[News, None], builder: ResponseBuilder, with_usage: bool) -> None:
        super().__init__((), headers={"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})
        self._outputs, self._builder, self._with_usage = outputs, builder, with_usage

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._outputs):
            self.body_iterator = self._events(await anext(self._outputs), scope["state"]["body"])
            await self.stream_response(send)

    async def _events(self, news: News, request_body: Any) -> AsyncIterator[bytes]:
        try:
            while news:
                yield _encoded([chunk for number, output in news for chunk in self._builder.chunks(number, output)])
                news = await anext(self._outputs, [])
            ending = [self._builder.usage_chunk()] if self._with_usage else []
        except Exception as error:
            ending = [explain(error, request_body)[1]]
        yield last_events(ending)


def last_events(bodies: Sequence[Any]) -> bytes:
    return _encoded(bodies) + format_sse_event(data_str="[DONE]")


def _encoded(bodies: Sequence[Any]) -> bytes:
    return b"".join(format_sse_event(data_str=json.dumps(body)) for body in bodies)
