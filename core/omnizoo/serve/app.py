"""The routes."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import asdict, replace
from functools import cache, partial
from importlib import metadata
from typing import Any

from fastapi import FastAPI, Request, Response, WebSocket
from fastapi.openapi.utils import get_openapi
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import TypeAdapter
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import Receive, Scope, Send

from omnizoo import transcription
from omnizoo.protocol import RequestError, requests
from omnizoo.protocol.anthropic_messages import CountTokensRequest, MessagesRequest
from omnizoo.protocol.openai_responses import ResponsesRequest
from omnizoo.protocol.responses import ResponseBuilder, is_large
from omnizoo.protocol.sound import encode, media_type
from omnizoo.protocol.spoken import Transcripts
from omnizoo.protocol.transcriptions import TranscriptionRequest, TranslationRequest
from omnizoo.protocol.translation import Recalled, TranslatedRequest, Translation
from omnizoo.serve.bodies import read_form, read_json
from omnizoo.serve.holding import Holding
from omnizoo.serve.media import MediaGuard, unpack
from omnizoo.serve.metrics import Metrics
from omnizoo.serve.middleware import (
    WARNINGS_HEADER,
    AdmissionMiddleware,
    ErrorMiddleware,
    failure,
    json_response,
    warnings_header,
)
from omnizoo.serve.models import ServedModels
from omnizoo.serve.page import PAGE_POST_PATHS, add_page, is_page_file
from omnizoo.serve.realtime import RealtimeConnection
from omnizoo.serve.request_log import RequestLogMiddleware, tally_of
from omnizoo.serve.retelling import retell
from omnizoo.serve.settings import ServerSettings
from omnizoo.serve.store import ResponseStore, StoreMiddleware
from omnizoo.serve.streams import EventStream, JsonInParts, News, ShutdownMiddleware, answer_events, merged
from omnizoo.serve.transcribing import respond
from omnizoo.speech.voices import audio_of
from omnizoo.startup.budgets import RequestQuotas
from omnizoo.work import off_loop

_POST_ROUTES: dict[str, tuple[str, Any]] = {
    "/v1/chat/completions": ("chat", requests.ChatCompletionRequest),
    "/v1/completions": ("complete", requests.CompletionRequest),
    "/v1/responses": ("respond", ResponsesRequest),
    "/v1/responses/input_tokens": ("count_input", ResponsesRequest),
    "/v1/messages": ("message", MessagesRequest),
    "/v1/messages/count_tokens": ("count_messages", CountTokensRequest),
    "/v1/audio/speech": ("speak", requests.SpeechRequest),
    "/v1/audio/transcriptions": ("transcribe", TranscriptionRequest),
    "/v1/audio/translations": ("translate", TranslationRequest),
    "/tokenize": ("tokenize", requests.TokenizeChatRequest | requests.TokenizeCompletionRequest),
    "/detokenize": ("detokenize", requests.DetokenizeRequest),
}
TRANSLATED_ROUTES: dict[str, type[TranslatedRequest]] = {
    path: body for path, (_, body) in _POST_ROUTES.items() if hasattr(body, "translate")
}
_STORED_PATH = "/v1/responses/{response_id}"
_UPLOAD_PATHS = ("/v1/audio/transcriptions", "/v1/audio/translations")
_OTHER_PATHS = ("/", _STORED_PATH, "/v1/realtime", "/v1/models", "/version", "/openapi.json")
_MOST_CHOICES = 1024


def build_app(models: ServedModels, settings: ServerSettings, guard: MediaGuard) -> FastAPI:
    app = build_routes(models, settings, guard)
    add_guards(app, settings, models.front.config.budgets.request_quotas)
    return app


def build_routes(models: ServedModels, settings: ServerSettings, guard: MediaGuard, engine_number: int = 0) -> FastAPI:
    routes = _Routes(models, settings, guard, Metrics(models.names[0], engine_number))
    # FastAPI's two pages would load their scripts from other sites.
    app = FastAPI(openapi_url=None if settings.disable_fastapi_docs else "/openapi.json", docs_url=None, redoc_url=None)
    app.openapi = cache(partial(_describe_api, app))  # type: ignore[method-assign]
    app.exception_handler(HTTPException)(_as_api_error)
    app.router.default = _not_served
    for path, (name, _) in _POST_ROUTES.items():
        app.post(path)(getattr(routes, name))
    app.websocket("/v1/realtime")(routes.realtime)
    app.get("/v1/models")(routes.models)
    app.get("/v1/models/{name:path}")(routes.model)
    for route in (app.get("/health"), app.head("/health"), app.get("/ping")):
        route(routes.health)
    app.get("/version")(routes.version)
    app.get("/metrics")(routes.metrics)
    add_page(app, models.front, settings.max_body_bytes, routes._parse)
    return app


def add_guards(app: FastAPI, settings: ServerSettings, quotas: RequestQuotas) -> None:
    """And the store of responses. Both belong to the process that has the port."""
    body_readers = {path: read_form if path in _UPLOAD_PATHS else read_json for path in _POST_ROUTES}
    body_readers |= dict.fromkeys(PAGE_POST_PATHS, read_json)
    store = ResponseStore(quotas.parsing, settings.max_stored_bytes)
    app.get(_STORED_PATH)(store.retrieve)
    app.delete(_STORED_PATH)(store.delete)
    app.add_middleware(StoreMiddleware, store, settings)
    new_holding = partial(Holding, quotas, settings.max_body_seconds, store.make_room)
    app.add_middleware(AdmissionMiddleware, settings, new_holding, _needs_no_key, body_readers)
    app.add_middleware(ErrorMiddleware)
    app.add_middleware(ShutdownMiddleware)
    if settings.logs_requests:
        app.add_middleware(RequestLogMiddleware, {*_POST_ROUTES, *_OTHER_PATHS})
    if settings.allowed_origins:
        origins = settings.allowed_origins
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=[WARNINGS_HEADER],
        )


def _needs_no_key(path: str) -> bool:
    return path == "/health" or is_page_file(path)


def _describe_api(app: FastAPI) -> dict[str, Any]:
    """Bodies are read by the middleware, within its limits, so FastAPI does not know their types."""
    document = get_openapi(title="omnizoo", version=metadata.version("omnizoo"), routes=app.routes)
    for path, (_, body) in _POST_ROUTES.items():
        schema = TypeAdapter(body).json_schema(ref_template="#/components/schemas/{model}")
        document["components"]["schemas"] |= schema.pop("$defs", {})
        encoding = "multipart/form-data" if path in _UPLOAD_PATHS else "application/json"
        document["paths"][path]["post"]["requestBody"] = {"content": {encoding: {"schema": schema}}}
    return document


async def _not_served(scope: Scope, receive: Receive, send: Send) -> None:
    served = ", ".join(path for path in _POST_ROUTES if path.startswith("/v1/"))
    raise RequestError(
        f"{scope.get('method', 'WebSocket')} {scope['path'][:200]} is not served here. The API's base URL ends in /v1, "
        f"which Anthropic's clients add themselves, and it has {served}, /v1/realtime and /v1/models. "
        "Files go inside a chat message.",
        None,
        404,
    )


async def _as_api_error(request: Request, error: HTTPException) -> Response:
    message = f"{request.method} {request.scope['path'][:200]}: {error.detail}."
    return json_response(failure(RequestError(message, None, error.status_code), request.scope)[1], error.status_code)


class _Routes:
    def __init__(self, models: ServedModels, settings: ServerSettings, guard: MediaGuard, metrics: Metrics) -> None:
        self._models, self._settings, self._guard, self._metrics = models, settings, guard, metrics
        self._front, self._tokenizer = models.front, models.front.builder.tokenizer
        allow_torch_save = models.front.config.args.enable_mm_embeds
        self._policy = requests.Policy(models.front.default_params, Transcripts(), allow_torch_save, _MOST_CHOICES)

    async def chat(self, request: Request) -> Response:
        return await self._generate(request, requests.ChatCompletionRequest.read(request.state.body))

    async def complete(self, request: Request) -> Response:
        return await self._generate(request, requests.CompletionRequest.read(request.state.body))

    async def respond(self, request: Request) -> Response:
        return await self._retell(request, ResponsesRequest.read(request.state.body))

    async def count_input(self, request: Request) -> Response:
        counted = await self._count(request, ResponsesRequest.read(request.state.body))
        return json_response({"object": "response.input_tokens", **counted})

    async def message(self, request: Request) -> Response:
        return await self._retell(request, MessagesRequest.read(request.state.body))

    async def count_messages(self, request: Request) -> Response:
        return json_response(await self._count(request, CountTokensRequest.read(request.state.body)))

    async def speak(self, request: Request) -> Response:
        self._require_engine()
        front, body = self._front, requests.SpeechRequest.read(request.state.body)
        if self._models.adapter(body.model):
            raise RequestError("A given text is spoken without adapters. Name the base model.", "model")
        self._models.require_speech("model")
        async with request.state.holding.parsing():
            chat = await off_loop(lambda: unpack(body.parse(self._policy)))
            _let_go(request, body)
        chat = await self._guard.vet(chat, request.state.holding)
        script = body.input, chat.messages or None, body.temperature, body.mm_processor_kwargs
        outputs = front.handle().stream(partial(front.prepare_speech, front.next_id(), *script))
        (output,) = [output async for output in tally_of(request.scope).counted(outputs)]
        data = await off_loop(encode, audio_of(output), body.response_format)
        return Response(data, headers=warnings_header(body.warnings()), media_type=media_type(body.response_format))

    async def transcribe(self, request: Request) -> Response:
        return await self._hear(request, TranscriptionRequest.read(request.state.body))

    async def translate(self, request: Request) -> Response:
        return await self._hear(request, TranslationRequest.read(request.state.body))

    async def realtime(self, socket: WebSocket) -> None:
        self._require_engine()
        self._models.require_chat()
        await RealtimeConnection(socket, self._models, self._settings, self._guard, self._metrics).run()

    async def tokenize(self, request: Request) -> Response:
        given = request.state.body
        is_chat = isinstance(given, dict) and given.get("messages") is not None
        body = requests.TokenizeChatRequest.read(given) if is_chat else requests.TokenizeCompletionRequest.read(given)
        if not is_chat and given.get("prompt") is None:
            raise RequestError("Give prompt, as a string, or messages.", "prompt")
        parsed, with_special = await self._parse(request, body), is_chat or body.add_special_tokens
        return await off_loop(lambda: json_response(self._tokenized(parsed, with_special, body.return_token_strs)))

    async def detokenize(self, request: Request) -> Response:
        body, size = requests.DetokenizeRequest.read(request.state.body), self._front.config.family.decoder.vocab_size
        self._models.adapter(body.model)
        if not isinstance(body.tokens, list) or not all(type(id_) is int and 0 <= id_ < size for id_ in body.tokens):
            raise RequestError(f"tokens must be a list of integers from 0 to {size - 1}.", "tokens")
        text = await off_loop(partial(self._tokenizer.decode, body.tokens, skip_special_tokens=False))
        return json_response({"prompt": text, "warnings": body.warnings()})

    async def models(self) -> Response:
        return json_response({"object": "list", "data": self._models.cards()})

    async def model(self, name: str) -> Response:
        self._models.adapter(name)
        return json_response(next(card for card in self._models.cards() if not name or card["id"] == name))

    async def health(self) -> Response:
        self._require_engine()
        return json_response({"status": "ok"})

    async def version(self) -> Response:
        return json_response({"version": metadata.version("omnizoo")})

    async def metrics(self) -> Response:
        of_engine = [] if self._front.errored else await asyncio.wrap_future(self._front.metrics())
        return Response(self._metrics.render(of_engine), media_type=CONTENT_TYPE_LATEST)

    def _require_engine(self) -> None:
        if self._front.errored:
            raise RequestError("The engine has stopped. Its log says why; restart the server.", None, 503)

    def _tokenized(self, parsed: requests.ParsedRequest, with_special: bool, with_strings: bool) -> dict[str, Any]:
        """The prompt that the request would run, and what each of its media costs. Nothing is decoded."""
        prompt, tokenizer = self._front.builder.build(parsed.prompts[0]), self._tokenizer
        tokens = prompt.token_ids
        if not with_special:
            tokens = tokens[len(tokenizer.prefix) : len(tokens) - len(tokenizer.suffix)]
        return {
            "count": len(tokens),
            "max_model_len": self._front.config.plan.max_model_len,
            "tokens": tokens,
            "token_strs": [tokenizer.backend.id_to_token(token) for token in tokens] if with_strings else None,
            "items": [asdict(item) for item in prompt.items],
            "warnings": [*parsed.warnings, *prompt.warnings],
        }

    async def _parse(self, request: Request, body: requests.GenerationRequest) -> requests.ParsedRequest:
        self._require_engine()
        self._models.adapter(body.model)
        async with request.state.holding.parsing():
            parsed = await off_loop(self._unpacked, body)
            _let_go(request, body)
        if parsed.audio_format:
            self._models.require_speech("modalities")
        return replace(parsed, prompts=[await self._guard.vet(p, request.state.holding) for p in parsed.prompts])

    def _unpacked(self, body: requests.GenerationRequest) -> requests.ParsedRequest:
        parsed = body.parse(self._policy)
        return replace(parsed, prompts=[unpack(prompt) for prompt in parsed.prompts])

    async def _translate(self, request: Request, body: TranslatedRequest) -> tuple[Translation, requests.ParsedRequest]:
        self._models.require_chat()
        recalled, can_think = _recalled(request), self._front.builder.reasoning_format is not None
        async with request.state.holding.parsing():
            chat, as_chat = await off_loop(body.translate, recalled, can_think)
            for copy in (chat.messages, recalled.items, *map(request.state.body.get, ("input", "messages"))):
                if isinstance(copy, list):
                    copy.clear()
        with chat.in_own_words():
            parsed = await self._parse(request, as_chat)
        return chat, replace(parsed, warnings=[*chat.warnings, *parsed.warnings])

    async def _count(self, request: Request, body: TranslatedRequest) -> dict[str, Any]:
        chat, parsed = await self._translate(request, body)
        with chat.in_own_words():
            counted = await off_loop(self._tokenized, parsed, True, False)
        warnings = list(map(chat.reworded, counted["warnings"]))
        return {"input_tokens": counted["count"], "items": counted["items"], "warnings": warnings}

    async def _retell(self, request: Request, body: TranslatedRequest) -> Response:
        chat, parsed = await self._translate(request, body)
        with chat.in_own_words():
            outputs, builder = self._start(request, parsed)
        return await retell(outputs, builder, chat, body.reteller(_recalled(request)), tally_of(request.scope))

    def _start(
        self, request: Request, parsed: requests.ParsedRequest
    ) -> tuple[AsyncGenerator[News, None], ResponseBuilder]:
        body, tally = parsed.body, tally_of(request.scope)
        settings = parsed.params, self._models.adapter(body.model), body.priority
        streams = [self._front.stream(prompt, *settings, modalities=body.modalities) for prompt in parsed.prompts]
        outputs = merged([self._metrics.counted(tally.counted(stream), parsed.params.n) for stream in streams])
        model = body.model or self._models.names[0]
        return outputs, ResponseBuilder(parsed, model, self._tokenizer, self._policy.transcripts)

    async def _generate(self, request: Request, body: requests.GenerationRequest) -> Response:
        self._models.require_chat()
        outputs, builder = self._start(request, await self._parse(request, body))
        if body.stream:
            with_usage = body.stream_options.include_usage or self._settings.enable_force_include_usage
            return EventStream(answer_events(outputs, builder, with_usage))
        async with aclosing(outputs):
            by_prompt = {number: output async for news in outputs for number, output in news}
        finished = [by_prompt[number] for number in sorted(by_prompt)]
        if is_large(finished):
            return await off_loop(JsonInParts, builder.whole_text(finished))
        return json_response(builder.whole(finished))

    async def _hear(self, request: Request, body: TranscriptionRequest) -> Response:
        self._require_engine()
        order = body.order(self._front.abilities, self._models.adapter(body.model))
        growing = tally_of(request.scope).counted_transcription(transcription.stream(self._front, body.file, order))
        return await respond(self._metrics.counted_transcription(growing), body, self._front.abilities)


def _recalled(request: Request) -> Recalled:
    return getattr(request.state, "recalled", Recalled())


def _let_go(request: Request, body: Any) -> None:
    """Once a chat has been read and unpacked, its JSON is a second copy of its files."""
    for messages in (request.state.body.get("messages"), getattr(body, "messages", None)):
        if isinstance(messages, list):
            messages.clear()
