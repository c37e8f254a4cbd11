"""What every request passes before its route: the key, the queue and the body's limits. It also shapes errors."""

import asyncio
import hashlib
import hmac
import json
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from omnizoo.log import logger
from omnizoo.protocol.anthropic_messages import error_body
from omnizoo.protocol.errors import RequestError, error_response
from omnizoo.quota import BusyError
from omnizoo.serve.bodies import BodyReader
from omnizoo.serve.holding import Holding
from omnizoo.serve.settings import ServerSettings

WARNINGS_HEADER = "X-Omnizoo-Warnings"
_MOST_HEADER_WARNINGS = 8
_KEY_PROTOCOL = "openai-insecure-api-key."
"""With the key after it, this WebSocket subprotocol stands in for the header that browsers cannot set."""
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def json_response(body: Any, status: int = 200) -> Response:
    """In ASCII, which holds even a lone surrogate that an error quotes."""
    return Response(json.dumps(body), status, _ERROR_HEADERS.get(status), "application/json")


def warnings_header(warnings: Sequence[str]) -> dict[str, str]:
    """For a response that is not JSON."""
    return {WARNINGS_HEADER: json.dumps(warnings[:_MOST_HEADER_WARNINGS])} if warnings else {}


def explain(error: Exception, request_body: Any) -> tuple[int, dict[str, Any]]:
    error = RequestError(str(error), None, 429) if isinstance(error, BusyError) else error
    status, body = error_response(error, request_body)
    if status == 500:
        logger.error("A request failed.", exc_info=error)
    return status, body


def path_of(scope: Scope) -> str:
    return str(scope["path"]).removeprefix(scope.get("root_path", ""))


def failure(error: Exception, scope: Scope) -> tuple[int, dict[str, Any]]:
    """The status and the body, in the shape of the route's API."""
    status, body = explain(error, scope.get("state", {}).get("body"))
    return status, error_body(body["error"]) if "/v1/messages" in scope["path"] else body


class ErrorMiddleware:
    """What the app raises before its response begins becomes the response."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = False

        async def noting_send(message: Message) -> None:
            nonlocal started
            started = True
            await send(message)

        try:
            await self._app(scope, receive, noting_send)
        except ClientDisconnect:
            pass
        except Exception as error:
            if started:
                raise
            status, body = failure(error, scope)
            await json_response(body, status)(scope, receive, send)


class AdmissionMiddleware:
    """A POST's route finds its parsed `body` and its `holding` in `request.state`. It ends when its client leaves."""

    def __init__(
        self,
        app: ASGIApp,
        settings: ServerSettings,
        new_holding: Callable[[], Holding],
        is_open: Callable[[str], bool],
        body_readers: Mapping[str, BodyReader],
    ) -> None:
        self._app, self._settings, self._is_open, self._body_readers = app, settings, is_open, body_readers
        self._key_digests = [_digest(key.encode()) for key in settings.api_key or ()]
        self._new_holding, self._num_requests = new_holding, 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._connect if scope["type"] == "websocket" else self._admit)(scope, receive, send)

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, is_post = Headers(scope=scope), scope["method"] == "POST"
        path = path_of(scope)
        if is_post or not self._is_open(path):
            self._require_key(headers.get("authorization", ""), headers.get("x-api-key", ""))
        if is_post and headers.get("sec-fetch-site") in ("cross-site", "same-site"):
            self._require_allowed(headers.get("origin"))
        if is_post and (read_body := self._body_readers.get(path)):
            await self._post(scope, receive, send, read_body)
        else:  # any other POST is refused by the router, whatever its body is
            await self._app(scope, receive, send)

    async def _connect(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        keys = [name.removeprefix(_KEY_PROTOCOL) for name in scope["subprotocols"] if name.startswith(_KEY_PROTOCOL)]
        self._require_key(f"Bearer {keys[0]}" if keys else headers.get("authorization", ""))
        # Not every browser sends Sec-Fetch-Site with a handshake, but all send Origin.
        origin = headers.get("origin")
        if origin is not None and origin.partition("://")[2].lower() != headers.get("host", "").lower():
            self._require_allowed(origin)
        with self._place():
            await self._app(scope, receive, send)

    def _require_key(self, authorization: str, bare_key: str = "") -> None:
        """Anthropic's clients send it bare."""
        scheme, _, key = authorization.partition(" ")
        given = [_digest(each.strip().encode("latin-1")) for each in (key * (scheme.lower() == "bearer"), bare_key)]
        matches = [hmac.compare_digest(each, digest) for each in given for digest in self._key_digests]
        if matches and not any(matches):
            message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
            raise RequestError(message, None, 401)

    def _require_allowed(self, foreign_origin: str | None) -> None:
        """Any page that the user visits could otherwise post to a server on their own machine."""
        if not {"*", foreign_origin} & {*(self._settings.allowed_origins or ())}:
            raise RequestError(
                "Pages of other sites may call this server only if --allowed-origins lists them.", None, 403
            )

    @contextmanager
    def _place(self) -> Iterator[None]:
        if self._num_requests >= (most := self._settings.max_concurrent_requests):
            raise RequestError(f"The server holds {most} requests (--max-concurrent-requests). Retry soon.", None, 429)
        self._num_requests += 1
        try:
            yield
        finally:
            self._num_requests -= 1

    async def _post(self, scope: Scope, receive: Receive, send: Send, read_body: BodyReader) -> None:
        with self._place(), self._new_holding() as holding:
            request = Request(scope, receive)
            request.state.holding = holding
            request.state.body = await read_body(request, self._settings, holding)
            # After the body, the only message is the disconnect.
            route = await run_until(self._app(scope, receive, send), receive())
        if not route.cancelled():
            route.result()


async def run_until(work: Awaitable[None], interruption: Awaitable[object]) -> asyncio.Future[None]:
    """Returns the task of `work`, which has ended by itself or been cancelled."""
    task, rival = asyncio.ensure_future(work), asyncio.ensure_future(interruption)
    try:
        await asyncio.wait([task, rival], return_when=asyncio.FIRST_COMPLETED)
    finally:
        rival.cancel()
        task.cancel()
        await asyncio.wait([task])
    return task


def _digest(key: bytes) -> bytes:
    """Digests are equally long, so comparing them does not tell a key's length."""
    return hashlib.sha256(key).digest()
