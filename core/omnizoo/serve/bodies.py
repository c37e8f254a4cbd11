"""A request's body: read once there is memory for it, and parsed within limits."""

import asyncio
import codecs
import json
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import pydantic_core
from starlette.requests import Request

from omnizoo.protocol.errors import RequestError
from omnizoo.serve.forms import boundary_of, parse_form
from omnizoo.serve.holding import Holding
from omnizoo.serve.settings import ServerSettings
from omnizoo.work import off_loop

BodyReader = Callable[[Request, ServerSettings, Holding], Awaitable[Any]]

_MOST_DEPTH = 64
_MOST_VALUES = 1 << 20
_SMALL_BYTES = 1 << 16
"""So little is read without a claim, and parsed on the event loop."""
_LEAST_SILENCE_SECONDS = 10
# What Python keeps, from the parsed JSON down to the prompt.
_VALUE_BYTES, _CONTAINER_BYTES = 64, 768
_SURROGATE_FAULTS = ("hex escape", "unicode code point")
"""As pydantic words them."""
_WIDE_COPIES = 5
"""`json.loads` first makes one string of it all, which a single emoji makes four times as large."""


class _BeyondPydanticError(Exception):
    """It is not UTF-8, or has a lone surrogate. `json.loads` takes these, as it does in a small body."""


async def read_json(request: Request, settings: ServerSettings, holding: Holding) -> Any:
    return await _parse_json(await _read(request, settings, holding), holding)


async def read_form(request: Request, settings: ServerSettings, holding: Holding) -> dict[str, Any]:
    data = await _read(request, settings, holding)
    async with holding.parsing():
        return await off_loop(parse_form, data, boundary_of(request.headers.get("content-type")))


async def _read(request: Request, settings: ServerSettings, holding: Holding) -> bytearray:
    """It waits unread for its memory, and that time does not count as its upload's."""
    data, chunks = bytearray(), request.stream()
    _expect(length := int(request.headers.get("content-length", 0)), settings, holding)
    if (reserved := max(length, _SMALL_BYTES)) > _SMALL_BYTES:
        await holding.wait_for(reserved - _SMALL_BYTES)
    left = settings.max_body_seconds
    silence = max(left / 8, _LEAST_SILENCE_SECONDS)
    while True:
        started, allowed = time.monotonic(), min(left, silence) if reserved > _SMALL_BYTES else left
        try:
            async with asyncio.timeout(allowed):
                chunk = await anext(chunks)
        except StopAsyncIteration:
            break
        except TimeoutError:
            fault = f"sent nothing for {silence:g} s, which is too long for" if allowed < left else "took longer than"
            message = f"The upload {fault} --max-body-seconds ({settings.max_body_seconds:g})."
            raise RequestError(message, None, 408) from None
        left -= time.monotonic() - started
        _expect(length := len(data) + len(chunk), settings, holding)
        if length > reserved:
            await holding.wait_for(step := holding.step_for(length - reserved, settings.max_body_bytes - reserved))
            reserved += step
        data += chunk
    holding.give_back(reserved - max(len(data), _SMALL_BYTES))
    return data


async def parse_event(data: bytes, settings: ServerSettings, holding: Holding) -> Any:
    """Unlike a body, an event stays beside the files that are decoded from it."""
    _expect(len(data), settings, holding)
    if len(data) > _SMALL_BYTES:
        await holding.wait_for(2 * (len(data) - _SMALL_BYTES))
    return await _parse_json(data, holding)


def _expect(length: int, settings: ServerSettings, holding: Holding) -> None:
    if length > (most := settings.max_body_bytes):
        raise RequestError(
            f"The body exceeds --max-body-bytes ({most}). Raise it, send less, or in chat a URL.", None, 413
        )
    holding.expect_body(max(length - _SMALL_BYTES, 0))


async def _parse_json(data: bytes | bytearray, holding: Holding) -> Any:
    if len(data) <= _SMALL_BYTES:
        return _parse(data, json.loads)
    if (num_bytes := await off_loop(_structure_bytes, data)) > len(data):
        await holding.wait_for(num_bytes)
    with suppress(_BeyondPydanticError):
        async with holding.parsing():
            return await off_loop(_parse, data, _load_in_place)
    async with holding.parsing() if await off_loop(data.isascii) else holding.parsing(_WIDE_COPIES):
        return await off_loop(_parse, data, json.loads)


def _structure_bytes(data: bytes | bytearray) -> int:
    if (num_values := data.count(b",")) > _MOST_VALUES:  # parsing them would hold the interpreter's lock for seconds
        raise RequestError(f"The body has more than {_MOST_VALUES} values or commas. Send less.", None, 413)
    num_containers = min(data.count(b"{") + data.count(b"["), _MOST_DEPTH * (num_values + 1))
    return num_values * _VALUE_BYTES + num_containers * _CONTAINER_BYTES


def _load_in_place(data: bytes | bytearray) -> Any:
    if not json.detect_encoding(data).startswith("utf-8"):
        raise _BeyondPydanticError
    try:
        return pydantic_core.from_json(data.removeprefix(codecs.BOM_UTF8) if data[:3] == codecs.BOM_UTF8 else data)
    except ValueError as error:
        if any(fault in str(error) for fault in _SURROGATE_FAULTS):
            raise _BeyondPydanticError from None
        raise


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
