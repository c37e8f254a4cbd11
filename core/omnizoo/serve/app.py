"""The routes."""

import asyncio
import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from importlib import metadata
from typing import Any

from fastapi import FastAPI, Request, Response, WebSocket
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import Receive, Scope, Send

from omnizoo.outputs import RequestOutput
from omnizoo.protocol import Call, Reply, RequestError, error_reply, read_chat_request, read_completion_request
from omnizoo.protocol.fields import Fields
from omnizoo.protocol.requests import read_speech_request
from omnizoo.protocol.sound import encode, media_type
from omnizoo.protocol.spoken import Transcripts
from omnizoo.serve.gate import Gate, json_response
from omnizoo.serve.media import MediaGuard
from omnizoo.serve.metrics import Metrics
from omnizoo.serve.models import ServedLLM
from omnizoo.serve.page import add_page, is_page_file
from omnizoo.serve.realtime import Connection
from omnizoo.serve.settings import ServerSettings
from omnizoo.serve.streams import EventStream, merged

_POST_ROUTES = {
    "/v1/chat/completions": "chat",
    "/v1/completions": "complete",
    "/v1/audio/speech": "speak",
    "/tokenize": "tokenize",
    "/detokenize": "detokenize",
}
_MOST_CHOICES = 1024
_WARNINGS_HEADER = "X-Omnizoo-Warnings"
_MOST_HEADER_WARNINGS = 8


def build_app(llm: ServedLLM, settings: ServerSettings, guard: MediaGuard) -> FastAPI:
    app = build_routes(llm, settings, guard)
    add_guards(app, settings)
    return app


def build_routes(llm: ServedLLM, settings: ServerSettings, guard: MediaGuard, engine_number: int = 0) -> FastAPI:
    routes = _Routes(llm, settings, guard, Metrics(llm.names[0], engine_number))
    app = FastAPI(openapi_url=None, exception_handlers={HTTPException: _as_api_error})
    app.router.default = _not_served
    for path, name in _POST_ROUTES.items():
        app.post(path)(getattr(routes, name))
    app.websocket("/v1/realtime")(routes.realtime)
    app.get("/v1/models")(routes.models)
    app.get("/v1/models/{name:path}")(routes.model)
    app.api_route("/health", methods=["GET", "HEAD"])(routes.health)
    app.get("/ping")(routes.health)
    app.get("/version")(routes.version)
    app.get("/metrics")(routes.metrics)
    add_page(app, llm)
    return app


def add_guards(app: FastAPI, settings: ServerSettings) -> None:
    app.add_middleware(Gate, settings=settings, is_open=_needs_no_key, post_paths=_POST_ROUTES.keys())
    if settings.allowed_origins:
        origins = settings.allowed_origins
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=[_WARNINGS_HEADER],
        )


def _needs_no_key(path: str) -> bool:
    return path == "/health" or is_page_file(path)


async def _not_served(scope: Scope, receive: Receive, send: Send) -> None:
    served = ", ".join(path for path in _POST_ROUTES if path.startswith("/v1/"))
    raise RequestError(
        f"{scope.get('method', 'WebSocket')} {scope['path'][:200]} is not served here. The API's base URL ends in /v1, "
        f"and it has {served}, /v1/realtime and /v1/models. Files go inside a chat message.",
        None,
        404,
    )


async def _as_api_error(request: Request, error: HTTPException) -> Response:
    message = f"{request.method} {request.scope['path'][:200]}: {error.detail}."
    return json_response(error_reply(RequestError(message, None, error.status_code))[1], error.status_code)


class _Routes:
    def __init__(self, llm: ServedLLM, settings: ServerSettings, guard: MediaGuard, metrics: Metrics) -> None:
        self._llm, self._settings, self._guard, self._metrics = llm, settings, guard, metrics
        self._defaults = llm.get_default_sampling_params()
        self._transcripts = Transcripts()

    async def chat(self, request: Request) -> Response:
        return await self._answer(await self._read(request.state.body, is_chat=True))

    async def complete(self, request: Request) -> Response:
        return await self._answer(await self._read(request.state.body, is_chat=False))

    async def speak(self, request: Request) -> Response:
        self._require_engine()
        if self._llm.adapter(Fields(request.state.body).get("model", str)):
            raise RequestError("A given text is spoken without adapters. Name the base model.", "model")
        self._llm.require_speech("model")
        call = await asyncio.to_thread(read_speech_request, request.state.body, self._transcripts)
        await self._guard.vet(call.messages or [])
        audio = await self._llm.speak(call.text, call.messages, **call.keywords)
        data = await asyncio.to_thread(encode, audio, call.audio_format)
        headers = {_WARNINGS_HEADER: json.dumps(call.warnings[:_MOST_HEADER_WARNINGS])} if call.warnings else None
        return Response(data, headers=headers, media_type=media_type(call.audio_format))

    async def realtime(self, socket: WebSocket) -> None:
        self._require_engine()
        await Connection(socket, self._llm, self._settings, self._guard, self._counted).run()

    async def tokenize(self, request: Request) -> Response:
        fields, own = Fields(request.state.body), ("return_token_strs", "add_special_tokens")
        is_chat = fields.any("messages") is not None
        if not is_chat and fields.get("prompt", str) is None:
            raise RequestError("Give prompt, as a string, or messages.", "prompt")
        if is_chat:
            fields.refuse("add_special_tokens", False, because="the chat template writes them")
        with_strings, with_special = fields.get(own[0], bool) is True, fields.get(own[1], bool) is not False
        call = await self._read({k: v for k, v in request.state.body.items() if k not in own}, is_chat)
        return json_response(await asyncio.to_thread(self._llm.tokenize, call, with_special, with_strings))

    async def detokenize(self, request: Request) -> Response:
        fields = Fields(request.state.body)
        self._llm.adapter(fields.get("model", str))
        text = await asyncio.to_thread(self._llm.detokenize, fields.any("tokens"))
        return json_response({"prompt": text, "warnings": fields.warnings()})

    async def models(self) -> Response:
        return json_response({"object": "list", "data": self._llm.cards()})

    async def model(self, name: str) -> Response:
        self._llm.adapter(name)
        return json_response(next(card for card in self._llm.cards() if card["id"] == (name or self._llm.names[0])))

    async def health(self) -> Response:
        self._require_engine()
        return json_response({"status": "ok"})

    async def version(self) -> Response:
        return json_response({"version": metadata.version("omnizoo")})

    async def metrics(self) -> Response:
        of_engine = [] if self._llm.errored else await self._llm.get_metrics()
        return Response(self._metrics.render(of_engine), media_type=CONTENT_TYPE_LATEST)

    def _require_engine(self) -> None:
        if self._llm.errored:
            raise RequestError("The engine has stopped. Its log says why; restart the server.", None, 503)

    async def _read(self, body: Any, is_chat: bool) -> Call:
        self._require_engine()
        self._llm.adapter(Fields(body).get("model", str))
        if not is_chat:
            return await asyncio.to_thread(read_completion_request, body, self._defaults)
        allowed = self._llm.config.args.enable_mm_embeds
        call = await asyncio.to_thread(
            read_chat_request, body, self._defaults, allow_torch_save=allowed, transcripts=self._transcripts
        )
        if call.audio_format:
            self._llm.require_speech("modalities")
        await self._guard.vet(call.prompts[0])
        return call

    async def _answer(self, call: Call) -> Response:
        if len(call.prompts) * call.params.n > _MOST_CHOICES:
            raise RequestError(f"prompt and n ask for more than {_MOST_CHOICES} choices. Split the request.", "prompt")
        call.include_usage |= self._settings.enable_force_include_usage
        reply = Reply(call, call.model or self._llm.names[0], self._llm.detokenize, self._transcripts)
        outputs = merged([self._run(call, prompt) for prompt in call.prompts])
        if call.stream:
            return EventStream(outputs, reply)
        async with aclosing(outputs):
            by_prompt = {number: output async for news in outputs for number, output in news}
        finished = [by_prompt[number] for number in sorted(by_prompt)]
        # Compressing sound takes long enough to hold up other requests.
        return json_response(
            await asyncio.to_thread(reply.whole, finished) if call.audio_format else reply.whole(finished)
        )

    async def _run(self, call: Call, prompt: Any) -> AsyncGenerator[RequestOutput, None]:
        start = self._llm.chat if call.is_chat else self._llm.generate
        stream = start(prompt, call.params, lora_request=self._llm.adapter(call.model), **call.keywords)
        async with aclosing(self._counted(stream, call.params.n)) as outputs:
            async for output in outputs:
                yield output

    async def _counted(
        self, stream: AsyncGenerator[RequestOutput, None], n: int
    ) -> AsyncGenerator[RequestOutput, None]:
        lengths, num_running = [0] * n, n
        try:
            async with aclosing(stream):
                async for output in stream:
                    for answer in output.outputs:
                        lengths[answer.index] += len(answer.token_ids)
                        if answer.finish_reason:
                            self._metrics.count_answers(answer.finish_reason)
                            num_running -= 1
                    if output.finished:
                        self._metrics.observe(output, lengths)
                    yield output
        except (asyncio.CancelledError, GeneratorExit):
            self._metrics.count_answers("abort", num_running)
            raise
