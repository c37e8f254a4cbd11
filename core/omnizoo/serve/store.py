"""Finished responses, for `previous_response_id`. The process that has the port keeps them, for all replicas."""

import json
from collections import OrderedDict
from typing import Any, NamedTuple

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from omnizoo.protocol.errors import RequestError, in_field
from omnizoo.protocol.openai_responses import as_items, response_id_of
from omnizoo.protocol.translation import Recalled
from omnizoo.quota import Claim, Quota
from omnizoo.serve.bodies import parse_event
from omnizoo.serve.holding import Holding
from omnizoo.serve.middleware import json_response, path_of
from omnizoo.serve.request_log import tally_of
from omnizoo.serve.settings import ServerSettings
from omnizoo.work import off_loop

_QUOTA_SHARE = 4
_ENTRY_BYTES = 4096
"""Python's objects for one, with its claim."""


class _Entry(NamedTuple):
    previous_id: str | None
    turn: bytes
    """Two lists in JSON, with a comma between them: the input's items and the output's."""
    response: bytes
    claim: Claim


class ResponseStore:
    """It borrows from the memory for parsing, and gives back what a large body needs. Use it on the event loop."""

    def __init__(self, parsing: Quota, most_bytes: int) -> None:
        self.capacity = min(most_bytes, parsing.largest_claim // _QUOTA_SHARE)
        self._quota, self._num_bytes = parsing, 0
        self._entries: OrderedDict[str, _Entry] = OrderedDict()

    async def retrieve(self, response_id: str, stream: str = "false") -> Response:
        if stream.lower() != "false":
            raise RequestError("A stored response is sent whole. Leave out stream.", "stream")
        return Response(self.entry(response_id).response, media_type="application/json")

    async def delete(self, response_id: str) -> Response:
        self.entry(response_id)
        self._drop(response_id)
        return json_response({"id": response_id, "object": "response.deleted", "deleted": True})

    def entry(self, response_id: str) -> _Entry:
        if response_id not in self._entries:
            raise _not_stored(response_id)
        return self._entries[response_id]

    def turns(self, response_id: str) -> list[_Entry]:
        """Of its conversation, from the first."""
        turns = self._touch(response_id)
        if missing := (turns[-1].previous_id if turns else response_id):
            raise _not_stored(missing)
        return turns[::-1]

    def keep(self, given: bytes, response: dict[str, Any]) -> None:
        turn, whole = b"%s,%s" % (given, _as_json(response["output"])), _as_json(response)
        if (num_bytes := len(turn) + len(whole) + _ENTRY_BYTES) <= self.capacity:
            # The memory is in use already, so nothing waits for this claim. It holds back those that come after it.
            claim = self._quota.claim(num_bytes, small=False)
            self._entries[response["id"]] = _Entry(response["previous_response_id"], turn, whole, claim)
            self._num_bytes += num_bytes
            self._touch(response["id"])
            self._shrink(self.capacity)

    def make_room(self, num_bytes: int) -> None:
        """For a claim, which would otherwise wait for ever."""
        self._shrink(self._quota.largest_claim - num_bytes)

    def _shrink(self, most_bytes: int) -> None:
        while self._num_bytes > most_bytes:
            self._drop(next(iter(self._entries)))

    def _drop(self, response_id: str) -> None:
        entry = self._entries.pop(response_id)
        self._num_bytes -= entry.claim.num_bytes
        entry.claim.release()

    def _touch(self, response_id: str | None) -> list[_Entry]:
        """It and those before it, as far as they are stored. Each counts as used after its sequel, to outlast it."""
        found = []
        while response_id and (entry := self._entries.get(response_id)):
            self._entries.move_to_end(response_id)
            found.append(entry)
            response_id = entry.previous_id
        return found


def _not_stored(response_id: str) -> RequestError:
    return RequestError(
        f"The response {response_id[:100]!r} is not stored. It had store=false, was deleted, or made room for newer "
        "ones (--max-stored-bytes), or the server has restarted. Send the whole conversation as input.",
        None,
        404,
    )


class StoreMiddleware:
    """A route of the Responses API finds `recalled` in `request.state`, and leaves its response in the tally."""

    def __init__(self, app: ASGIApp, store: ResponseStore, settings: ServerSettings) -> None:
        self._app, self._store, self._settings = app, store, settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        state, given = scope.get("state", {}), None
        if not (path_of(scope).startswith("/v1/responses") and isinstance(body := state.get("body"), dict)):
            await self._app(scope, receive, send)
            return
        holding, previous = state["holding"], body.get("previous_response_id")
        if isinstance(body.get("input"), list):
            with in_field("input"):
                await self._fill_references(body["input"], holding)
        with in_field("previous_response_id"):
            turns = self._store.turns(previous) if isinstance(previous, str) else []  # the route refuses another type
        if path_of(scope) == "/v1/responses" and body.get("store") is not False:
            room = self._store.capacity - _ENTRY_BYTES - sum(entry.claim.num_bytes for entry in turns)
            given = await _copy(as_items(body.get("input")), room, holding)
        reason = f"the conversation exceeds the store's {self._store.capacity} bytes (--max-stored-bytes)"
        texts, turns = [entry.turn for entry in turns], []  # what is dropped meanwhile must not live on here
        with in_field("previous_response_id"):
            earlier = await self._read(texts, holding)
        state["recalled"] = Recalled([item for items in earlier for item in items], None if given else reason)
        earlier.clear()

        async def keeping_send(message: Message) -> None:
            nonlocal given
            if given and (response := tally_of(scope).response):  # before the client can ask for it
                self._store.keep(given, response)
                given = None
            await send(message)

        await self._app(scope, receive, keeping_send)

    async def _fill_references(self, items: list[Any], holding: Holding) -> None:
        """In place of each `item_reference`, the item of a stored response that it names."""
        ids = {
            index: str(item.get("id"))
            for index, item in enumerate(items)
            if isinstance(item, dict) and item.get("type") == "item_reference"
        }
        texts = [self._store.entry(each).response for each in dict.fromkeys(map(response_id_of, ids.values()))]
        stored = {item["id"]: item for response in await self._read(texts, holding) for item in response["output"]}
        for index, item_id in ids.items():
            if item_id not in stored:  # each is given once, since its bytes were counted once
                raise RequestError(f"input[{index}] names no stored item, or one that came before.", f"input[{index}]")
            items[index] = stored.pop(item_id)

    async def _read(self, texts: list[bytes], holding: Holding) -> list[Any]:
        """Stored JSON, which counts as part of the body."""
        if not texts:
            return []
        own_bytes, text = holding.body_bytes, b"[%s]" % b",".join(texts)
        texts.clear()
        values: list[Any] = await parse_event(text, self._settings, holding)
        holding.expect_body(own_bytes + holding.body_bytes)
        return values


async def _copy(items: Any, room: int, holding: Holding) -> bytes | None:
    """None if it would not fit. It is needed since the route lets go of the body."""
    if holding.body_bytes > room:
        return None
    async with holding.parsing():
        copy = await off_loop(_as_json, items) if holding.body_bytes else _as_json(items)
    if len(copy) > room:
        return None
    if holding.body_bytes:
        await holding.wait_for(len(copy))
    return copy


def _as_json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()
