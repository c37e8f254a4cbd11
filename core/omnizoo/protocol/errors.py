"""Errors in OpenAI's shape, each naming the field at fault."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from omnizoo.types import EngineError, InputError

_TYPES = {
    401: "AuthenticationError",
    403: "PermissionDeniedError",
    404: "NotFoundError",
    422: "UnprocessableEntityError",
    429: "RateLimitError",
    503: "ServiceUnavailableError",
}
# How the engine's messages begin or speak of a field, where they do not use its name.
_OTHER_NAMES = {
    "max_completion_tokens": "max_tokens",
    "top_logprobs": "logprobs",
    "mm_processor_kwargs": "processor option",
}
_ORDINARY_WORDS = ("model", "messages", "prompt", "user", "stream")
_ABOUT_CONTENT = re.compile(r"(Message|image|video|audio) \d|The (prompt|media|first) ")


class RequestError(InputError):
    def __init__(self, message: str, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.param, self.status = param, status


@contextmanager
def in_field(param: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise RequestError(f"{param}: {error}", param, getattr(error, "status", 400)) from None


def error_response(error: Exception, request_body: Any = None) -> tuple[int, dict[str, Any]]:
    """The HTTP status and the body. `request_body` helps to name the field that the engine objected to."""
    message, param, status = str(error), None, 500
    if isinstance(error, RequestError):
        param, status = error.param, error.status
    elif isinstance(error, InputError):
        param, status = _field_at_fault(message, request_body), 400
    elif not isinstance(error, EngineError):
        message = f"The request failed with an unexpected {type(error).__name__}. The log has the details."
    kind = _TYPES.get(status, "BadRequestError" if status < 500 else "InternalServerError")
    return status, {"error": {"message": message, "type": kind, "param": param, "code": status}}


def _field_at_fault(message: str, body: Any) -> str | None:
    if not isinstance(body, dict):
        return None
    if isinstance(body.get("file"), bytes) and message.startswith("audio"):
        return "file"
    given = [name for name, value in body.items() if value is not None]
    content = next((name for name in ("messages", "prompt") if name in given), None)
    if _ABOUT_CONTENT.match(message):
        return content
    spellings = [(name, name) for name in given if name.isidentifier() and name not in _ORDINARY_WORDS]
    spellings += [(other, name) for name, other in _OTHER_NAMES.items() if name in given]
    options = body.get("mm_processor_kwargs")
    spellings += [(key, "mm_processor_kwargs") for key in (options if isinstance(options, dict) else ())]
    words = f" {' '.join(re.findall(r'[A-Za-z0-9_]+', message[:1000]))} "
    if found := [(words.find(f" {word} "), name) for word, name in spellings if f" {word} " in words]:
        return str(min(found)[1])
    constraints = [name for name in given if name.startswith(("guided_", "structured_", "response_format", "tools"))]
    is_about_constraint = re.search(r"schema|regex|grammar|choice|tool", message, re.IGNORECASE)
    return constraints[0] if constraints and is_about_constraint else content
