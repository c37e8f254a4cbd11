"""The web page: its static files, and the one route that tells it about the model."""

import json
from pathlib import Path
from typing import Any

from fastapi import FastAPI, HTTPException, Response

from omnizoo.frontend import Frontend
from omnizoo.startup.description import describe_options
from omnizoo.startup.memory import parts_of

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


def is_page_file(path: str) -> bool:
    """Whether `path` is the same on every server, so that it needs no API key."""
    return path == "/" or path.startswith("/static/")


def add_page(app: FastAPI, front: Frontend, max_body_bytes: int) -> None:
    """Serve `/`, `/static/*` and `/info`. The app's API key must guard all but the paths of `is_page_file`."""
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

    for path, endpoint in (("/", index), ("/static/{name}", static_file), ("/info", info)):
        app.add_api_route(path, endpoint, methods=["GET", "HEAD"], include_in_schema=False)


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
