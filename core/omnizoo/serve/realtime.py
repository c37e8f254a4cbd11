"""`/v1/realtime`: one WebSocket, as one of the engine's sessions."""

import asyncio
import json
import reprlib
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from starlette.websockets import WebSocket, WebSocketDisconnect

from omnizoo.protocol import RequestError
from omnizoo.protocol.realtime import (
    FIXED_SETTINGS,
    ClientEvent,
    Event,
    ResponseEvents,
    ResponseOptions,
    SessionOptions,
    SessionSettings,
    message_item,
    new_id,
    read_item,
    read_pcm,
)
from omnizoo.protocol.sound import PCM_RATE, from_pcm16
from omnizoo.sampling_params import DefaultLimit, RequestOutputKind
from omnizoo.serve.bodies import parse_event
from omnizoo.serve.holding import Holding
from omnizoo.serve.media import MediaGuard
from omnizoo.serve.metrics import Metrics
from omnizoo.serve.middleware import explain, run_until
from omnizoo.serve.models import ServedModels
from omnizoo.serve.request_log import tally_of
from omnizoo.serve.settings import ServerSettings
from omnizoo.sessions.session import AsyncSession
from omnizoo.work import off_loop

_SECOND_BYTES = 2 * PCM_RATE
_SHORTEST_BYTES = _SECOND_BYTES // 10
"""An encoder makes nothing of a few samples, so silence fills a turn's last piece up to this."""
_LEAST_EVENT_BYTES = 1024
"""What a waiting event counts for at least, so that their number is bounded too."""
_SPEAKING_INSTRUCTIONS = "You are a helpful assistant."


@dataclass
class _Response:
    """From the arrival of its `response.create`, so that it can be cancelled before it begins."""

    id: str = field(default_factory=lambda: new_id("resp"))
    stop: asyncio.Event = field(default_factory=asyncio.Event)


class RealtimeConnection:
    """Events take effect in order, so those that come during a response wait for its end. Only a cancel overtakes."""

    def __init__(
        self, socket: WebSocket, models: ServedModels, server: ServerSettings, guard: MediaGuard, metrics: Metrics
    ) -> None:
        self._socket, self._models, self._guard, self._metrics = socket, models, guard, metrics
        model = socket.query_params.get("model") or models.names[0]
        self._adapter = models.adapter(model)
        params = replace(models.front.default_params, output_kind=RequestOutputKind.DELTA)
        if isinstance(params.max_tokens, DefaultLimit):
            params = replace(params, max_tokens=None)
        instructions = _SPEAKING_INSTRUCTIONS if models.speaks else ""
        self._settings = SessionSettings(model=model, params=params, spoken=models.speaks, instructions=instructions)
        self._id = new_id("sess")
        self._session: AsyncSession | None = None
        self._responses: list[_Response] = []
        """Those not yet done, in order. All but the last are cancelled."""
        self._last_item_id: str | None = None
        self._unheard = bytearray()
        self._has_heard = False
        """Whether the model has some of the audio that is not yet committed."""
        self._waiting: asyncio.Queue[tuple[ClientEvent, int, Holding]] = asyncio.Queue()
        self._holding: Holding
        """Of the event that is being handled."""
        self._server = server
        self._room_bytes = max(server.max_body_bytes, _LEAST_EVENT_BYTES)
        self._handlers: dict[str, Callable[[ClientEvent], Awaitable[None]]] = {
            "session.update": self._update,
            "input_audio_buffer.append": self._append_audio,
            "input_audio_buffer.commit": self._commit_audio,
            "input_audio_buffer.clear": self._clear_audio,
            "conversation.item.create": self._create_item,
            "response.create": self._respond,
        }

    async def run(self) -> None:
        offered = self._socket.scope["subprotocols"]  # a browser hangs up unless one of them is chosen
        await self._socket.accept("realtime" if "realtime" in offered else next(iter(offered), None))
        await self._send_settings("session.created")
        worker = asyncio.create_task(self._work())
        try:
            while (message := await self._socket.receive())["type"] == "websocket.receive":
                await self._take(message.get("bytes") or (message.get("text") or "").encode())
        finally:
            worker.cancel()
            await asyncio.wait([worker])
            while not self._waiting.empty():
                self._waiting.get_nowait()[2].close()
            if self._session:
                await self._session.close()

    async def _take(self, data: bytes) -> None:
        event, holding = None, Holding(self._models.front.config.budgets.request_quotas, self._server.max_body_seconds)
        try:
            event = ClientEvent.read(await parse_event(data, self._server, holding))
            kind, size = str(event.type), max(len(data), _LEAST_EVENT_BYTES)
            if kind == "response.cancel":
                if not self._responses or event.response_id not in (None, self._responses[-1].id):
                    raise RequestError("No such response is in progress.", "response_id")
                self._responses[-1].stop.set()
                holding.close()
                return
            if kind not in self._handlers:
                known = ", ".join([*self._handlers, "response.cancel"])
                raise RequestError(
                    f"The event {reprlib.repr(event.type)} is not supported. These are: {known}.", "type"
                )
            if size > self._room_bytes:
                raise RequestError(
                    "The events that wait exceed --max-body-bytes. Send this one again later.", None, 429
                )
            if kind == "response.create":
                if self._responses and not self._responses[-1].stop.is_set():
                    raise RequestError("A response is in progress. Wait for response.done, or cancel it.")
                self._responses.append(_Response())
            self._room_bytes -= size
            self._waiting.put_nowait((event, size, holding))
        except BaseException as error:
            holding.close()
            if not isinstance(error, Exception):
                raise
            await self._report(error, event)

    async def _work(self) -> None:
        while True:
            event, size, self._holding = await self._waiting.get()
            self._room_bytes += size
            try:
                await self._handlers[event.type](event)
            except Exception as error:
                await self._report(error, event)
            finally:
                self._holding.close()
                del event

    async def _update(self, event: ClientEvent) -> None:
        options = SessionOptions.read(event.session, "session")
        old, new = self._settings, self._settings.updated(options)
        if options.model not in (None, old.model):
            raise RequestError("model cannot change. Connect again, and name it in the URL.", "session.model")
        for name in FIXED_SETTINGS:
            if self._session and getattr(new, name) != getattr(old, name):
                raise RequestError(f"{name} cannot change once the conversation has begun.", f"session.{name}")
        if new.spoken:
            self._models.require_speech("session.output_modalities")
        self._settings = new
        await self._send_settings("session.updated", warnings=options.warnings())

    async def _append_audio(self, event: ClientEvent) -> None:
        self._unheard += await off_loop(read_pcm, event.audio)
        while len(self._unheard) >= _SECOND_BYTES:
            await self._hear(_SECOND_BYTES)

    async def _commit_audio(self, _: ClientEvent) -> None:
        if not self._unheard and not self._has_heard:
            raise RequestError("The audio buffer is empty. Send input_audio_buffer.append first.")
        if self._unheard:
            await self._hear(len(self._unheard))
        self._has_heard = False
        item = message_item(new_id("item"), "user", [{"type": "input_audio"}])
        await self._send(
            {"type": "input_audio_buffer.committed", "item_id": item["id"], "previous_item_id": self._last_item_id}
        )
        await self._announce(item)

    async def _clear_audio(self, _: ClientEvent) -> None:
        warnings = ["The model has already heard the buffer's whole seconds. Only the rest was cleared."]
        await self._send({"type": "input_audio_buffer.cleared", "warnings": warnings if self._has_heard else []})
        self._unheard.clear()
        self._has_heard = False

    async def _hear(self, num_bytes: int) -> None:
        pcm = self._unheard[:num_bytes].ljust(max(num_bytes + num_bytes % 2, _SHORTEST_BYTES), b"\0")
        del self._unheard[:num_bytes]
        try:
            session = await self._opened()
            await session.append({"role": "user", "content": [{"type": "audio", "audio": from_pcm16(pcm)}]})
        except Exception:
            self._unheard.clear()  # or it would grow for as long as the session refuses it
            raise
        self._has_heard = True

    async def _create_item(self, event: ClientEvent) -> None:
        if event.previous_item_id not in (None, self._last_item_id):
            raise RequestError("Items can only be added at the end. Leave out previous_item_id.", "previous_item_id")
        chat, item = await off_loop(read_item, event.item)
        (message,) = (await self._guard.vet(chat, self._holding)).messages
        session = await self._opened(with_instructions=message.role != "system")
        await session.append(message)
        await self._announce(item)

    async def _opened(self, with_instructions: bool = True) -> AsyncSession:
        """Not before it is needed, so that `session.update` can still say how."""
        if self._session is None:
            settings = self._settings
            options = settings.mm_processor_kwargs, self._adapter, settings.chat_template_kwargs
            self._session = session = AsyncSession(self._models.front, *options)
            if settings.instructions and (with_instructions or settings.instructions != _SPEAKING_INSTRUCTIONS):
                try:
                    await session.append({"role": "system", "content": settings.instructions})
                except Exception:
                    self._session = None
                    await session.close()
                    raise
        return self._session

    async def _respond(self, event: ClientEvent) -> None:
        response = self._responses[0]
        try:
            options = ResponseOptions.read(event.response, "response")
            settings, warnings = self._settings.updated(options), options.warnings()
            if settings.spoken:
                self._models.require_speech("response.output_modalities")
            if self._unheard or self._has_heard:
                await self._commit_audio(event)
            session = await self._opened()
            events = ResponseEvents(response.id, settings, options.metadata, self._last_item_id)
            await self._send(*events.opening())
            answer = await run_until(self._answer(session, settings, events, warnings), response.stop.wait())
        finally:
            del self._responses[0]
        error = None if answer.cancelled() else answer.exception()
        failure = await self._report(error, event) if isinstance(error, Exception) else None
        *parts, done = events.closing(failure)
        self._last_item_id = events.item_id
        await self._send(*parts, {**done, "warnings": list(dict.fromkeys(warnings))})

    async def _answer(
        self, session: AsyncSession, settings: SessionSettings, events: ResponseEvents, warnings: list[str]
    ) -> None:
        stream = session.generate(settings.params, modalities=["text", "audio"] if settings.spoken else None)
        async with aclosing(self._metrics.counted(tally_of(self._socket.scope).counted(stream), 1)) as outputs:
            async for output in outputs:
                warnings += output.warnings
                await self._send(*events.deltas(output))

    async def _announce(self, item: Event) -> None:
        shared = {"previous_item_id": self._last_item_id, "item": item}
        self._last_item_id = item["id"]
        await self._send({"type": "conversation.item.added", **shared}, {"type": "conversation.item.done", **shared})

    async def _send_settings(self, kind: str, **extras: Any) -> None:
        await self._send({"type": kind, "session": {"id": self._id, **self._settings.described()}, **extras})

    async def _report(self, error: Exception, event: ClientEvent | None) -> Event:
        status, body = explain(error, None)
        cause = event.event_id if event else None
        failure: Event = body["error"] | {
            "type": "invalid_request_error" if status < 500 else "server_error",
            "code": str(status),
            "event_id": cause if isinstance(cause, str) else None,
        }
        await self._send({"type": "error", "error": failure})
        return failure

    async def _send(self, *events: Event) -> None:
        with suppress(WebSocketDisconnect, RuntimeError):  # the client has left, which `run` is about to learn
            for event in events:
                await self._socket.send_text(json.dumps({"event_id": new_id("event"), **event}))
