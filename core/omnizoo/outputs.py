"""What a request returns, and the adapter that it may name."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from omnizoo.types import Audio, Kind


@dataclass(frozen=True)
class LoRARequest:
    """A PEFT adapter, by folder or hub name. Its content identifies it; the name and number are only labels."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    """Of the model's own distribution, before penalties, temperature and truncation."""
    rank: int
    """1 for the likeliest token."""
    decoded_token: str | None = None
    token_bytes: bytes | None = field(default=None, compare=False, repr=False)
    """The same in UTF-8, and exact where the token is only part of a character."""


Logprobs: TypeAlias = dict[int, Logprob]
FinishReason: TypeAlias = Literal["stop", "length", "abort"]


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str
    """A JSON object, as text."""


@dataclass(kw_only=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None = None
    logprobs: list[Logprobs] | None = None
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    """The stop string or the id from `stop_token_ids` that ended it. None for the model's own stop tokens."""
    lora_request: LoRARequest | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)
    """Whole calls, which are no part of `text`. A stream of deltas has each once."""
    audio: Audio | None = None
    """The text as speech, if `modalities` asks for it. A stream of deltas has only the new samples."""
    reasoning: str | None = None
    """In chat, the thoughts before the answer, which are no part of `text`. None where there are none, or none new."""
    num_reasoning_tokens: int = 0
    """How many of `token_ids` are thoughts, without the tags round them."""
    num_accepted_tokens: int = field(default=0, compare=False)
    num_rejected_tokens: int = field(default=0, compare=False)
    """Of those that were drafted. Both depend on what else the engine was running, unlike the answer."""

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(kw_only=True)
class RequestMetrics:
    """Moments in a request's life, by `time.time()`."""

    arrival_time: float
    first_scheduled_time: float | None = None
    first_token_time: float | None = None
    finished_time: float | None = None


@dataclass(frozen=True, kw_only=True)
class PromptItem:
    """An image, a video or a sound, as the model got it."""

    kind: Kind
    index: int
    """Among the prompt's items of this kind, from 0."""
    tokens: int
    width: int | None
    height: int | None
    """In pixels, after resizing. None for a sound, and where the family does not say."""


@dataclass(kw_only=True)
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    """With each placeholder expanded."""
    outputs: list[CompletionOutput]
    finished: bool
    prompt_logprobs: list[Logprobs | None] | None = None
    metrics: RequestMetrics | None = None
    lora_request: LoRARequest | None = None
    num_cached_tokens: int = 0
    warnings: list[str] = field(default_factory=list)
    """Whatever was shrunk, cut or dropped."""
    error: Exception | None = None
    """Why the request failed, under `on_error="return"`. It then has no outputs."""
    encoder_prompt: None = None
    encoder_prompt_token_ids: None = None
    items: list[PromptItem] = field(default_factory=list)
    """The prompt's media, in its order."""


@dataclass(frozen=True, kw_only=True)
class Segment:
    """A stretch of speech. Its scores are those of the whole window that it was heard in."""

    start: float
    end: float
    """In seconds from the start of the recording."""
    text: str
    """With its leading space, so that the segments join up."""
    token_ids: list[int]
    window_start: float
    temperature: float
    avg_logprob: float
    compression_ratio: float
    """Of the text, which is high where it repeats itself."""
    no_speech_prob: float


@dataclass(frozen=True, kw_only=True)
class Transcription:
    """In a stream, `text`, `segments` and `warnings` only grow."""

    text: str = ""
    language: str | None = None
    """The code of the language spoken, as given or detected. None where it is not known."""
    duration: float = 0.0
    """Of the recording, in seconds."""
    seconds_done: float = 0.0
    finished: bool = False
    segments: list[Segment] = field(default_factory=list)
    """Empty without timestamps."""
    warnings: list[str] = field(default_factory=list)
    error: Exception | None = None
    """Why it failed, under `on_error="return"`. It then has no text."""
    num_prompt_tokens: int = 0
    num_generated_tokens: int = 0
    """Both count every request that it took, retries too."""


@dataclass(frozen=True, kw_only=True)
class Abilities:
    """What a model can be asked for."""

    chats: bool
    transcribes: bool
    translates: bool
    """Speech into English text."""
    timestamps: bool
    languages: Mapping[str, str]
    """The English name of each code that `transcribe` takes as its `language`."""


@dataclass(frozen=True)
class Metric:
    name: str
    value: float
