"""What passes between the stages. Plain data, so that a stage may run in another process."""

import hashlib
import json
import os
import re
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal

from omnizoo.types import Kind

_DIGITS = 16
FINGERPRINT = re.compile(rf"(?P<key>[0-9a-f]{{{_DIGITS}}})-(?P<digest>[0-9a-f]{{{_DIGITS}}})")


@dataclass(frozen=True, kw_only=True)
class Job:
    """One input: a media file or one of its pages, or a line of a batch file."""

    source: str
    page: int | None = None
    prompt: str | None = None
    repeats: int = 0
    """Earlier rows of a manifest with this source and prompt. The four together are unique within a batch."""
    columns: dict[str, Any] = field(default_factory=dict)
    """What a manifest passes through."""
    kind: Kind | None = None
    path: str | None = None
    custom_id: str | None = None
    url: Any = None
    body: Any = None
    error: str | None = None
    """Why it cannot be answered."""
    warning: str | None = None
    """What listing it found, for its row."""
    num_bytes: int = field(default=0, compare=False)
    """Of its line."""

    @property
    def key(self) -> str:
        place = [self.page, self.prompt, self.repeats]
        return _short_hash(f"{self.source}\0{json.dumps(place)}" if any(place) else self.source)

    def digest(self) -> str | None:
        """Of its content, for which a file is read. None if that fails."""
        if self.path is None:
            return _short_hash(json.dumps([self.url, self.body], sort_keys=True))
        if self.error:
            return None
        try:
            now = os.stat(self.path)
            digest = _shared_hash(self.path, now.st_ctime_ns, now.st_size) if self.page else hash_file(self.path)
        except OSError:
            return None
        passed = {name: value for name, value in self.columns.items() if value != "" and name != "prompt"}
        return _short_hash(json.dumps([digest, passed], sort_keys=True)) if passed else digest

    def fingerprint(self) -> str:
        """Ties a row to its input, even after a spreadsheet has made 7 of the source 007."""
        return f"{self.key}-{self.digest() or '0' * _DIGITS}"


@dataclass(frozen=True, kw_only=True)
class Question:
    """What is asked of every media file."""

    prompt: str | None = None
    """Where a job has none. After it comes that of a family that reads documents."""
    system: str | None = None
    schema: dict[str, Any] | None = None
    # None for off, as the stored settings leave out what is None.
    row_prompts: Literal[True] | None = None
    confidence: Literal[True] | None = None
    per_page: Literal[True] | None = None
    markdown: Literal[True] | None = None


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
    page: int | None = None
    columns: dict[str, Any] = field(default_factory=dict)
    custom_id: str | None = None
    answer: Any = None
    confidence: dict[str | None, float] = field(default_factory=dict)
    """By field, and under None for the whole answer."""
    reasoning: Any = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    warnings: list[str] = field(default_factory=list)
    error: str | None = None
    status_code: int = 200
    body: dict[str, Any] | None = None
    """What a server would have sent: the response, or the error."""


def is_incomplete(warnings: str) -> bool:
    """Whether a row's warnings say that its answer was cut short or was looping. No other column tells."""
    return re.search("cut the answer short|answer was (cut at|ended after)", warnings) is not None


def hash_file(path: str | os.PathLike[str]) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:_DIGITS]


@lru_cache(maxsize=256)
def _shared_hash(path: str, *_version: int) -> str:
    """Or a book would be read whole for each of its pages."""
    return hash_file(path)


def _short_hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:_DIGITS]
