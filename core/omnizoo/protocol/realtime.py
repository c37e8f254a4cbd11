"""OpenAI's Realtime protocol: its settings and items as they are read, and a response as the events that tell it."""

import base64
import uuid
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field

from omnizoo.outputs import RequestOutput
from omnizoo.prompt.inputs import PromptInput
from omnizoo.prompt.messages import read_chat
from omnizoo.protocol.body import Body, only
from omnizoo.protocol.errors import RequestError
from omnizoo.protocol.requests import NO_BUDGET
from omnizoo.protocol.sound import PCM_RATE, from_pcm16, to_pcm16
from omnizoo.protocol.spoken import DEFAULT_VOICE, voice_warnings
from omnizoo.sampling_params import SamplingParams

Event = dict[str, Any]

FIXED_SETTINGS = ("instructions", "mm_processor_kwargs", "chat_template_kwargs")
"""Once the conversation has begun."""
_FORMAT = {"type": "audio/pcm", "rate": PCM_RATE}
_ENDINGS = {
    "stop": ("completed", None),
    "length": ("incomplete", "max_output_tokens"),
    "abort": ("cancelled", "client_cancelled"),
}


def new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex[:24]}"


class ClientEvent(Body):
    """Its content is read when its turn comes, so that errors keep their order."""

    type: Any = None
    event_id: Any = None
    response_id: Any = None
    previous_item_id: Any = None
    audio: Any = None
    item: Any = {}
    session: Any = {}
    response: Any = {}


class _Audio(Body, extra="forbid"):
    format: Any = only(_FORMAT, {"type": _FORMAT["type"]})


class _InputAudio(_Audio):
    turn_detection: Any = only(because="the server does not detect turns, and answers at response.create")


class _OutputAudio(_Audio):
    voice: Any = None
    speed: Any = only(1)


class _ResponseAudio(Body, extra="forbid"):
    output: _OutputAudio = _OutputAudio()


class _SessionAudio(_ResponseAudio):
    input: _InputAudio | None = None


class _Options(Body, extra="forbid"):
    output_modalities: Any = only(["text"], ["audio"], ["text", "audio"], ["audio", "text"])
    max_output_tokens: Annotated[int | None, BeforeValidator(lambda limit: None if limit == "inf" else limit)] = None
    temperature: Any = None
    thinking_token_budget: Any = None
    audio: _ResponseAudio = _ResponseAudio()
    tools: Any = only([])
    tool_choice: Any = only("auto", "none")

    def warnings(self, prefix: str = "") -> list[str]:
        return voice_warnings(self.audio.output.voice)


class ResponseOptions(_Options):
    metadata: dict[str, Any] | None = None
    conversation: Any = only("auto")


class SessionOptions(_Options):
    type: Literal["realtime"] = "realtime"
    id: Any = None
    object: Any = None
    model: str | None = None
    instructions: str | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    audio: _SessionAudio = _SessionAudio()
    truncation: Any = only("disabled")
    include: Any = only([])


class _Part(Body):
    type: Literal["input_text", "output_text", "input_image", "input_audio"] | None = None
    text: str | None = None
    image_url: str | None = None
    detail: str | None = None
    audio: str | None = None

    def for_chat(self) -> dict[str, Any]:
        if self.type == "input_image":
            return {"type": self.type, "image_url": self.image_url, "detail": self.detail}
        if self.type != "input_audio":
            return {"type": "text", "text": self.text}
        if len(pcm := read_pcm(self.audio)) % 2:
            raise RequestError("audio ends in half a sample. Send 16-bit samples.", "item")
        return {"type": "audio", "audio": from_pcm16(pcm)}


class _Item(Body):
    type: Literal["message"] = "message"
    id: str | None = None
    role: Literal["user", "system", "assistant"] | None = None
    content: list[_Part] = Field([], fail_fast=True)


@dataclass(frozen=True, kw_only=True)
class SessionSettings:
    """A session's, or with its overrides one response's."""

    model: str
    params: SamplingParams
    spoken: bool
    instructions: str
    mm_processor_kwargs: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def updated(self, options: ResponseOptions | SessionOptions) -> Self:
        params, modalities = self.params, options.output_modalities
        if "max_output_tokens" in options.model_fields_set:
            params = replace(params, max_tokens=options.max_output_tokens)
        if options.temperature is not None:
            params = replace(params, temperature=options.temperature)
        if options.thinking_token_budget not in (None, NO_BUDGET):
            params = replace(params, thinking_token_budget=options.thinking_token_budget)
        given = {name: getattr(options, name) for name in options.model_fields_set & set(FIXED_SETTINGS)}
        return replace(self, **given, params=params, spoken="audio" in modalities if modalities else self.spoken)

    def described(self) -> Event:
        return {
            "type": "realtime",
            "object": "realtime.session",
            "model": self.model,
            "instructions": self.instructions,
            "output_modalities": ["audio" if self.spoken else "text"],
            "max_output_tokens": self.params.max_tokens or "inf",
            "audio": {
                "input": {"format": _FORMAT, "turn_detection": None},
                "output": {"format": _FORMAT, "voice": DEFAULT_VOICE},
            },
        }


def read_pcm(audio: Any) -> bytes:
    """Its last sample may be continued by the next event."""
    try:
        return base64.b64decode(audio or "?", validate=True)
    except (TypeError, ValueError):
        raise RequestError(f"audio must be base64 of 16-bit mono samples at {PCM_RATE} Hz.", "audio") from None


def read_item(given: Any) -> tuple[PromptInput, Event]:
    """A chat of one message, whose images are not yet vetted, and the item as events show it: without its media."""
    item = _Item.read(given, "item")
    if not item.role or not item.content:
        raise RequestError("item needs a role, and a list of parts as content.", "item")
    message = {"role": item.role, "content": [part.for_chat() for part in item.content]}
    shown = [part.model_dump(include={"type", "text"}, exclude_unset=True) for part in item.content]
    return read_chat([message]), message_item(item.id or new_id("item"), item.role, shown)


def message_item(item_id: str, role: str, content: list[Event], status: str = "completed") -> Event:
    return {
        "id": item_id,
        "object": "realtime.item",
        "type": "message",
        "role": role,
        "status": status,
        "content": content,
    }


class ResponseEvents:
    """Use one for each response: `opening`, `deltas` for each output, and `closing`."""

    def __init__(
        self, response_id: str, settings: SessionSettings, metadata: Any, previous_item_id: str | None
    ) -> None:
        self.item_id, self._previous_item_id, self._spoken = new_id("item"), previous_item_id, settings.spoken
        shown = settings.described()
        self._response = {"id": response_id, "object": "realtime.response", "metadata": metadata}
        self._response |= {name: shown[name] for name in ("output_modalities", "max_output_tokens")}
        self._of_item = {"response_id": response_id, "output_index": 0}
        self._of_part = {**self._of_item, "item_id": self.item_id, "content_index": 0}
        self._words_event = "response.output_audio_transcript" if settings.spoken else "response.output_text"
        self._text, self._finish_reason = "", "abort"
        self._num_prompt_tokens = self._num_new_tokens = self._num_reasoning_tokens = 0

    def opening(self) -> list[Event]:
        item = message_item(self.item_id, "assistant", [], "in_progress")
        return [
            {"type": "response.created", "response": {**self._response, "status": "in_progress", "output": []}},
            {"type": "response.output_item.added", **self._of_item, "item": item},
            {"type": "conversation.item.added", "previous_item_id": self._previous_item_id, "item": item},
            {"type": "response.content_part.added", **self._of_part, "part": self._part()},
        ]

    def deltas(self, output: RequestOutput) -> list[Event]:
        answer = output.outputs[0]
        self._text += answer.text
        self._finish_reason = answer.finish_reason or self._finish_reason
        self._num_prompt_tokens = len(output.prompt_token_ids)
        self._num_new_tokens += len(answer.token_ids)
        self._num_reasoning_tokens += answer.num_reasoning_tokens
        news = {
            self._words_event: answer.text,
            "response.output_audio": base64.b64encode(to_pcm16(answer.audio)).decode(),
        }
        events = [{"type": f"{name}.delta", **self._of_part, "delta": delta} for name, delta in news.items() if delta]
        # The protocol has no event for thoughts, and strict clients refuse a new one, though not a new field.
        thought = {"type": f"{self._words_event}.delta", **self._of_part, "delta": "", "reasoning": answer.reasoning}
        return [thought, *events] if answer.reasoning else events

    def closing(self, error: Event | None = None) -> list[Event]:
        """An answer that has not finished counts as cancelled."""
        status, reason = ("failed", None) if error else _ENDINGS[self._finish_reason]
        content = {**self._part(), "type": "output_audio" if self._spoken else "output_text"}
        item = message_item(
            self.item_id, "assistant", [content], "completed" if status == "completed" else "incomplete"
        )
        usage = {"input_tokens": self._num_prompt_tokens, "output_tokens": self._num_new_tokens}
        details = {"reasoning_tokens": self._num_reasoning_tokens}
        response = {
            **self._response,
            "status": status,
            "status_details": None if status == "completed" else {"type": status, "reason": reason, "error": error},
            "output": [item],
            "usage": {**usage, "total_tokens": sum(usage.values()), "output_token_details": details},
        }
        return [
            *([{"type": "response.output_audio.done", **self._of_part}] if self._spoken else []),
            {**self._part(), "type": f"{self._words_event}.done", **self._of_part},
            {"type": "response.content_part.done", **self._of_part, "part": self._part()},
            {"type": "response.output_item.done", **self._of_item, "item": item},
            {"type": "conversation.item.done", "previous_item_id": self._previous_item_id, "item": item},
            {"type": "response.done", "response": response},
        ]

    def _part(self) -> Event:
        return {"type": "audio", "transcript": self._text} if self._spoken else {"type": "text", "text": self._text}
