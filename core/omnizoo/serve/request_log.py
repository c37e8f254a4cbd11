"""One line for each request. It never holds what a client sent."""

import queue
import re
import threading
import time
from collections.abc import AsyncGenerator, Collection
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from omnizoo.log import logger
from omnizoo.outputs import Transcription
from omnizoo.serve.middleware import path_of
from omnizoo.sessions.session import Outputs

Transcriptions = AsyncGenerator[Transcription, None]

_PROBES = ("/health", "/ping", "/metrics", "/page/count", "/page/markdown")
_CLIENT_LEFT = 499
_MOST_WAITING_LINES = 10_000


@dataclass
class Tally:
    """What a route tells the layers round it, also from a replica: first of all, for its request's line."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    first_token_time: float | None = None
    audio_seconds: float | None = None
    num_events: int = 0
    """Where they are numbered."""
    response: dict[str, Any] | None = None
    """Once it is finished, for the store."""

    async def counted(self, stream: Outputs) -> Outputs:
        is_first = True
        async with aclosing(stream):
            async for output in stream:
                self.prompt_tokens += len(output.prompt_token_ids) * is_first
                self.completion_tokens += sum(len(answer.token_ids) for answer in output.outputs)
                self.first_token_time = self.first_token_time or getattr(output.metrics, "first_token_time", None)
                is_first = False
                yield output

    async def counted_transcription(self, growing: Transcriptions) -> Transcriptions:
        async with aclosing(growing):
            async for heard in growing:
                self.prompt_tokens, self.completion_tokens = heard.num_prompt_tokens, heard.num_generated_tokens
                self.audio_seconds = heard.seconds_done
                yield heard


def tally_of(scope: Scope) -> Tally:
    tally: Tally = scope.setdefault("state", {}).setdefault("tally", Tally())
    return tally


class RequestLogMiddleware:
    """A thread writes the lines, so that a log which nobody reads stops no request."""

    def __init__(self, app: ASGIApp, paths: Collection[str]) -> None:
        self._app, self._paths = app, {*paths, *_PROBES}
        self._lines: queue.Queue[str] = queue.Queue(_MOST_WAITING_LINES)
        threading.Thread(target=self._write, name="omnizoo-log", daemon=True).start()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, tally, status, is_whole = time.time(), tally_of(scope), _CLIENT_LEFT, False
        path = re.sub(r"(?<=^/v1/responses/)resp_\w+$", "{response_id}", path_of(scope))

        async def noting_send(message: Message) -> None:
            nonlocal status, is_whole
            status = 101 if message["type"] == "websocket.accept" else message.get("status", status)
            is_whole = not message.get("more_body") and message["type"] != "http.response.start"
            await send(message)

        try:
            await self._app(scope, receive, noting_send)
        finally:
            route = path if path in self._paths else "(another path)"
            line = f"{scope.get('method', 'WebSocket')} {route} {status if is_whole else _CLIENT_LEFT}"
            line += f" seconds={time.time() - started:.3f}"
            if tally.first_token_time:
                line += f" first_token_seconds={tally.first_token_time - started:.3f}"
            if tally.audio_seconds:
                line += f" audio_seconds={tally.audio_seconds:.1f}"
            if tally.first_token_time or tally.audio_seconds:
                line += f" prompt_tokens={tally.prompt_tokens} completion_tokens={tally.completion_tokens}"
            if status != 200 or path not in _PROBES:
                with suppress(queue.Full):
                    self._lines.put_nowait(line)

    def _write(self) -> None:
        while True:
            logger.info("%s", self._lines.get())
