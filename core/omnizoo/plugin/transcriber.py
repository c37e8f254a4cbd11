"""How a family turns a recording of any length into text. Provisional."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from omnizoo.outputs import Segment
from omnizoo.plugin.logit_rule import LogitRule


@dataclass(frozen=True, kw_only=True)
class TranscriptionPrompts:
    """What a chat model is asked with each piece of a recording. `{language}` stands for an English name."""

    transcribe: str = "Write down exactly what is said in this recording, in its own language, and nothing else."
    transcribe_language: str = "Write down exactly what is said in this {language} recording, and nothing else."
    translate: str | None = None
    """Into English. None if the model has not learnt to, and is then not asked."""
    audio_first: bool = True
    max_seconds: float = 30.0
    """Of one piece."""


@dataclass(frozen=True, kw_only=True)
class TranscriptionTask:
    """What the user asks for. Whatever the `Transcriber` does not declare has been refused."""

    language: str | None
    """A code. None asks for it to be detected."""
    translates: bool
    prompt: str
    temperatures: tuple[float, ...]
    """To try in turn, until a window comes out well."""
    timestamps: bool


@dataclass(frozen=True, kw_only=True)
class Attempt:
    """One answer to a window."""

    text: str
    token_ids: list[int]
    """Without the token that ends it."""
    temperature: float
    avg_logprob: float
    """Among the tokens that the rule leaves."""
    is_cut: bool
    """Whether it ran out of tokens."""

    @property
    def compression_ratio(self) -> float:
        data = self.text.encode()
        return len(data) / len(zlib.compress(data))

    @property
    def loops(self) -> bool:
        """Speech does not compress this well."""
        return self.compression_ratio > 2.4


@dataclass(frozen=True, kw_only=True)
class Passage:
    """What follows the passage before it."""

    stop: int
    """The sample up to which the recording is now done."""
    text: str = ""
    """With its leading space."""
    language: str | None = None
    segments: Sequence[Segment] = ()
    warnings: Sequence[str] = ()


class Recording(Protocol):
    """A sound at the model's rate, and the engine. Each request hears the current window, which is encoded once."""

    num_samples: int
    sample_rate: int
    max_model_len: int

    def move_to(self, start: int, stop: int) -> NDArray[np.float32]:
        """Make these samples the window, as far as there are any. Neither bound may go back, nor leave a gap."""

    def steady_lead(self) -> int:
        """How many of the window's first samples to pass over as silence, hiss or hum: none, many or all."""

    def generate(self, prompt: Sequence[int], temperature: float, max_tokens: int, rule: LogitRule) -> Attempt:
        """`rule` takes the place of the family's. The same call at the same place gives the same answer."""

    def choose(self, prompt: Sequence[int], tokens: Sequence[int]) -> tuple[int, float]:
        """The likeliest of these to come next, and its probability among all, under no rule."""


class Transcriber(ABC):
    """For a model that is made to transcribe."""

    translates: bool = False
    gives_timestamps: bool = False
    takes_prompt: bool = False

    @property
    def languages(self) -> Collection[str]:
        """The codes that a task may name."""
        return ()

    @property
    def default_language(self) -> str | None:
        """A code or an English name, for when the user gives none. None leaves it to be detected."""
        return None

    @abstractmethod
    def transcribe(self, recording: Recording, task: TranscriptionTask) -> Iterator[Passage]:
        """A passage for each window, silent ones too. Several threads may run it at once."""
