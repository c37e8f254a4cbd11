"""Several prompts' outputs as one stream, and that stream as server-sent events."""

import asyncio
import json
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from omnizoo.outputs import RequestOutput
from omnizoo.protocol import Reply
from omnizoo.serve.gate import explain

Outputs = AsyncGenerator[list[tuple[int, RequestOutput]], None]
"""All that has come since the last look, each with its prompt's number."""

_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


async def merged(streams: Sequence[AsyncGenerator[RequestOutput, None]]) -> Outputs:
    """Nothing comes until every prompt has an output, so that a bad one fails before the response begins."""
    news: list[tuple[int, RequestOutput]] = []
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


class EventStream(Response):
    """The status waits for the first token, so that an earlier error is an ordinary error response."""

    def __init__(self, outputs: Outputs, reply: Reply) -> None:
        super().__init__()
        self._outputs, self._reply = outputs, reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._outputs) as outputs:
            news = await anext(outputs)
            await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
            try:
                while news:
                    chunks = [chunk for number, output in news for chunk in self._reply.chunks(number, output)]
                    await send({"type": "http.response.body", "body": _events(chunks), "more_body": True})
                    news = await anext(outputs, [])
                ending = self._reply.last_chunks()
            except Exception as error:
                ending = [explain(error, scope["state"]["body"])[1]]
        await send({"type": "http.response.body", "body": last_events(ending)})


def last_events(bodies: Sequence[Any]) -> bytes:
    return _events(bodies) + b"data: [DONE]\n\n"


def _events(bodies: Sequence[Any]) -> bytes:
    return "".join(f"data: {json.dumps(body)}\n\n" for body in bodies).encode()
