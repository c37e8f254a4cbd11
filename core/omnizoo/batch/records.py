"""What passes between the stages. Plain data, so that a stage may run in another process."""

import hashlib
import json
import re
from dataclasses import dataclass, field
from typing import Any, Literal

from omnizoo.types import Kind

_DIGITS = 16
FINGERPRINT = re.compile(rf"(?P<key>[0-9a-f]{{{_DIGITS}}})-(?P<digest>[0-9a-f]{{{_DIGITS}}})")


@dataclass(frozen=True, kw_only=True)
class Job:
    """One input: a media file, or a line of a batch file."""

    source: str
    """Unique within its batch."""
    kind: Kind | None = None
    path: str | None = None
    custom_id: str | None = None
    url: Any = None
    body: Any = None
    error: str | None = None
    """Why it cannot be answered."""
    num_bytes: int = field(default=0, compare=False)
    """Of its line."""

    @property
    def key(self) -> str:
        return _short_hash(self.source)

    def digest(self) -> str | None:
        """Of its content, for which a file is read. None if that fails."""
        if self.path is None:
            return _short_hash(json.dumps([self.url, self.body], sort_keys=True))
        if self.error:
            return None
        try:
            with open(self.path, "rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()[:_DIGITS]
        except OSError:
            return None

    def fingerprint(self) -> str:
        """Ties a row to its input, even after a spreadsheet has made 7 of the source 007."""
        return f"{self.key}-{self.digest() or '0' * _DIGITS}"


@dataclass(frozen=True, kw_only=True)
class Question:
    """What is asked of every media file."""

    prompt: str
    system: str | None = None
    schema: dict[str, Any] | None = None


@dataclass(frozen=True, kw_only=True)
class Listening:
    """How every recording is transcribed."""

    task: Literal["transcribe", "translate"] = "transcribe"
    language: str | None = None
    initial_prompt: str | None = None
    timestamps: bool | None = None
    """Whether rows hold their segments."""


Assignment = Question | Listening | None
"""What is done with each job. None where each holds its own request."""


@dataclass(frozen=True, kw_only=True)
class Result:
    source: str
    fingerprint: str
    custom_id: str | None = None
    answer: Any = None
    reasoning: Any = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    warnings: list[str] = field(default_factory=list)
    error: str | None = None
    status_code: int = 200
    body: dict[str, Any] | None = None
    """What a server would have sent: the response, or the error."""


def _short_hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:_DIGITS]
