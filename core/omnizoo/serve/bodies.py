"""A request's body: read once there is memory for it, and parsed within limits."""

import asyncio
import codecs
import json
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

import pydantic_core
from starlette.requests import Request

from omnizoo.protocol.errors import RequestError
from omnizoo.serve.holding import Holding, busy
from omnizoo.serve.settings import ServerSettings
from omnizoo.work import off_loop

_MOST_DEPTH = 64
_MOST_VALUES = 1 << 20
_SMALL_BYTES = 1 << 16
"""So little is read without a claim, and parsed on the event loop."""
_PASSING_COPIES = 2
"""The bytes and their parsed strings exist at once, and then those strings, a part's URL and its decoded file."""
# What Python keeps, from the parsed JSON down to the prompt.
_VALUE_BYTES, _CONTAINER_BYTES = 64, 768


async def read_body(request: Request, settings: ServerSettings, holding: Holding) -> Any:
    """It waits unread for as long as an upload may take."""
    data, reserved = bytearray(), int(request.headers.get("content-length", 0))
    async with _within_time(settings, holding):
        await _reserve(0, reserved, settings, holding)
    async with _within_time(settings, holding):
        async for chunk in request.stream():
            if (length := len(data) + len(chunk)) > reserved:
                await _reserve(reserved, length, settings, holding)
                reserved = length
            data += chunk
    return await _parse_json(data, settings, holding)


async def parse_event(data: bytes, settings: ServerSettings, holding: Holding) -> Any:
    async with _within_time(settings, holding):
        await _reserve(0, len(data), settings, holding)
    return await _parse_json(data, settings, holding)


async def _reserve(before: int, length: int, settings: ServerSettings, holding: Holding) -> None:
    if length > (most := settings.max_body_bytes):
        raise RequestError(f"The body exceeds --max-body-bytes ({most}). Send media by URL, or less.", None, 413)
    if (more := length - max(before, _SMALL_BYTES)) > 0:
        await holding.wait_for(more, _PASSING_COPIES * more)


@asynccontextmanager
async def _within_time(settings: ServerSettings, holding: Holding) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(seconds := settings.max_body_seconds):
            yield
    except TimeoutError:
        too_slow = RequestError(f"The upload took longer than --max-body-seconds ({seconds:g}).", None, 408)
        raise busy() if holding.is_waiting else too_slow from None


async def _parse_json(data: bytes | bytearray, settings: ServerSettings, holding: Holding) -> Any:
    if len(data) <= _SMALL_BYTES:
        return _parse(data, json.loads)
    async with _within_time(settings, holding):
        return await off_loop(_parse_large, data, holding)


def _parse_large(data: bytes | bytearray, holding: Holding) -> Any:
    if (num_values := data.count(b",")) > _MOST_VALUES:  # parsing them would hold the interpreter's lock for seconds
        raise RequestError(f"The body has more than {_MOST_VALUES} values or commas. Send less.", None, 413)
    num_containers = min(data.count(b"{") + data.count(b"["), _MOST_DEPTH * (num_values + 1))
    if (num_bytes := num_values * _VALUE_BYTES + num_containers * _CONTAINER_BYTES) > len(data):
        holding.take(num_bytes)
    # `json.loads` would first make one string of it all, which a single emoji makes four times as large.
    return _parse(data.removeprefix(codecs.BOM_UTF8) if data[:3] == codecs.BOM_UTF8 else data, pydantic_core.from_json)


def _parse(data: bytes | bytearray, loads: Callable[[bytes | bytearray], Any]) -> Any:
    try:
        level = [body := loads(data)]
    except ValueError as error:
        if "recursion limit" not in str(error):
            raise RequestError(f"The body is not valid JSON: {error}.") from None
    except RecursionError:
        pass
    else:
        for _ in range(_MOST_DEPTH + 1):
            nested = [value for value in level if isinstance(value, dict | list)]
            if not nested:
                return body
            level = [entry for value in nested for entry in (value.values() if isinstance(value, dict) else value)]
    raise RequestError(f"The body is nested more than {_MOST_DEPTH} levels deep.")
