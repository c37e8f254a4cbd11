"""Responses that take time: several prompts' outputs as server-sent events, and large bodies."""

import asyncio
import json
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Sequence
from contextlib import aclosing
from typing import Any

from fastapi.sse import EventSourceResponse, format_sse_event
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from omnizoo.outputs import RequestOutput
from omnizoo.protocol.errors import RequestError
from omnizoo.protocol.openai_responses import error_event
from omnizoo.protocol.responses import ResponseBuilder, is_large
from omnizoo.serve.middleware import failure, json_response
from omnizoo.serve.request_log import tally_of
from omnizoo.work import current_work, off_loop

News = list[tuple[int, RequestOutput]]
"""All that has come since the last look, each with its prompt's number."""

_DONE = format_sse_event(data_str="[DONE]")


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
    """Unlike that of a route that yields, its status waits for the first events, so an earlier error gets its own."""

    def __init__(self, events: AsyncGenerator[bytes, None], ending: bytes = _DONE) -> None:
        super().__init__((), headers={"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})
        self._events, self._ending = events, ending

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._events):
            self.body_iterator = self._to_the_end(await anext(self._events), scope)
            await self.stream_response(send)

    async def _to_the_end(self, first: bytes, scope: Scope) -> AsyncIterator[bytes]:
        yield first
        try:
            async for events in self._events:
                yield events
            ending = self._ending
        except Exception as error:
            ending = failure_events(error, scope)
        yield ending


async def answer_events(
    outputs: AsyncGenerator[News, None], builder: ResponseBuilder, with_usage: bool
) -> AsyncGenerator[bytes, None]:
    def chunks(news: News) -> bytes:
        return as_events(chunk for number, output in news for chunk in builder.chunks(number, output))

    async with aclosing(outputs):
        async for news in outputs:
            yield await off_loop(chunks, news) if is_large([output for _, output in news]) else chunks(news)
    if with_usage:
        yield as_events([builder.usage_chunk()])


class JsonInParts(Response):
    """A large body, which is never joined, and is let go as it is sent."""

    def __init__(self, parts: Iterable[str]) -> None:
        self._parts, work = deque[bytes](), current_work()
        for part in parts:
            work.check()
            self._parts.append(part.encode())
        super().__init__(None, 200, {"Content-Length": str(sum(map(len, self._parts)))}, "application/json")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        while self._parts:
            await send({"type": "http.response.body", "body": self._parts.popleft(), "more_body": bool(self._parts)})


class ShutdownMiddleware:
    """uvicorn cancels the requests that outlast the shutdown's timeout. Each client is told so."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_begun = is_open_stream = False

        async def noting_send(message: Message) -> None:
            nonlocal has_begun, is_open_stream
            if has_begun:
                is_open_stream &= message.get("more_body", False)
            else:
                has_begun, is_open_stream = True, any(b"event-stream" in v for _, v in message.get("headers", ()))
            await send(message)

        try:
            await self._app(scope, receive, noting_send)
        except asyncio.CancelledError:
            message = "The server shut down before this request was done (--shutdown-timeout). Send it again."
            error = RequestError(message, None, 503)
            if not has_begun:
                status, body = failure(error, scope)
                await json_response(body, status)(scope, receive, send)
            elif is_open_stream:
                await send({"type": "http.response.body", "body": failure_events(error, scope)})


def as_events(bodies: Iterable[Any]) -> bytes:
    return b"".join(format_sse_event(data_str=json.dumps(body)) for body in bodies)


def as_named_events(bodies: Iterable[Any]) -> bytes:
    return b"".join(format_sse_event(data_str=json.dumps(body), event=body["type"]) for body in bodies)


def failure_events(error: Exception, scope: Scope) -> bytes:
    """The end of a stream that has failed, as the route's API has it."""
    body = failure(error, scope)[1]
    if scope["path"].endswith("/v1/responses"):
        body = error_event(body["error"], tally_of(scope).num_events)
    return as_named_events([body]) if "type" in body else as_events([body]) + _DONE
