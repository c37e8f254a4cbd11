"""The web page: its static files, and the routes that only it uses."""

import json
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from fastapi import FastAPI, HTTPException, Request, Response

from omnizoo.frontend import Frontend
from omnizoo.prompt.inputs import PromptInput
from omnizoo.prompt.items import MediaItem, num_rows
from omnizoo.protocol import RequestError
from omnizoo.protocol.body import Body
from omnizoo.protocol.requests import ChatCompletionRequest, ParsedRequest
from omnizoo.serve.markdown import MOST_CHARACTERS, blocks_of
from omnizoo.serve.middleware import json_response
from omnizoo.startup.description import describe_options
from omnizoo.startup.memory import parts_of
from omnizoo.work import off_loop

PAGE_POST_PATHS = ("/page/count", "/page/markdown")
ChatParser = Callable[[Request, ChatCompletionRequest], Awaitable[ParsedRequest]]

_FOLDER = Path(__file__).with_name("static")
# Not left to `mimetypes`: some systems call .js plain text, and a browser then refuses the module.
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src 'self' blob:",
    "media-src blob:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # with the next, the browser refuses to parse any string as HTML
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


class _MarkdownRequest(Body):
    text: str


def is_page_file(path: str) -> bool:
    """Whether `path` is the same on every server, so that it needs no API key."""
    return path == "/" or path.startswith("/static/")


def add_page(app: FastAPI, front: Frontend, max_body_bytes: int, parse: ChatParser) -> None:
    """The app's key must guard all but the paths of `is_page_file`, and the bodies of `PAGE_POST_PATHS` be read."""
    files = {file.name: file for file in _FOLDER.glob("*") if file.suffix in _MEDIA_TYPES}

    def static_file(name: str) -> Response:
        if not (file := files.get(name)):
            raise HTTPException(404, "The page has no such file.")
        return Response(file.read_bytes(), media_type=_MEDIA_TYPES[file.suffix], headers=_HEADERS)

    def index() -> Response:
        return static_file("index.html")

    def info() -> Response:
        described = _describe(front) | {"max_body_bytes": max_body_bytes}
        return Response(json.dumps(described, default=str), media_type="application/json")

    async def count(request: Request) -> Response:
        body = ChatCompletionRequest.read(request.state.body)
        given = (await parse(request, body)).prompts[0]
        return json_response(await off_loop(lambda: _count(front, front.with_voice(given, body.modalities))))

    async def markdown(request: Request) -> Response:
        text = _MarkdownRequest.read(request.state.body).text
        if len(text) > MOST_CHARACTERS:
            raise RequestError(f"text has more than {MOST_CHARACTERS} characters. Show it as it is.", "text", 413)
        return await off_loop(lambda: json_response(blocks_of(text)))

    for path, post in zip(PAGE_POST_PATHS, (count, markdown), strict=True):
        app.add_api_route(path, post, methods=["POST"], include_in_schema=False)
    for path, endpoint in (("/", index), ("/static/{name}", static_file), ("/info", info)):
        app.add_api_route(path, endpoint, methods=["GET", "HEAD"], include_in_schema=False)


def _count(front: Frontend, given: PromptInput) -> dict[str, Any]:
    """The prompt's length, even beyond the context, and the share of each part that has a `filename`."""
    by_input = front.builder.fitted_items(given)
    prompt = front.builder.assemble(given, by_input, None).prompt
    return {
        "count": len(prompt.token_ids),
        "files": {part.filename: _cost(items) for part, items in by_input.items() if part.filename},
        "warnings": prompt.warnings,
    }


def _cost(items: list[MediaItem]) -> dict[str, Any]:
    """A document has an item for each page, and a clip with its sound two for each second."""
    seen = items[0].layout.seen_size
    return {"tokens": num_rows(items), "items": len(items), "size": seen and [seen.width, seen.height]}


def _describe(front: Frontend) -> dict[str, Any]:
    config = front.config
    plan, kinds = config.plan, list(config.worst_cases)
    return {
        "family": config.family.name,
        "device": str(config.precision.device),
        "kernels": front.model.kernels.name,
        "modalities": kinds,
        "use_audio": config.family.prompt_format.unit_prefix is not None and {"image", "audio"} <= set(kinds),
        "thinks": front.builder.reasoning_format is not None,
        "chats": front.abilities.chats,
        "translates": front.abilities.translates,
        "timestamps": front.abilities.timestamps,
        "languages": dict(front.abilities.languages),
        "speaks": config.family.speech is not None,
        "options": {owner: found for owner, found in describe_options(config).items() if owner in ("prompt", *kinds)},
        "sampling": {"temperature": front.default_params.temperature},
        "max_model_len": plan.max_model_len,
        "memory": {"total_bytes": plan.total_bytes, "parts": parts_of(plan), "kv_cache_tokens": plan.kv_cache_tokens},
    }
