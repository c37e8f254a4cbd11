"""OpenAI's Realtime protocol: its settings and items as they are read, and a response as the events that tell it."""

import base64
import uuid
from dataclasses import dataclass, replace
from typing import Any

from omnizoo.outputs import RequestOutput
from omnizoo.protocol.errors import RequestError
from omnizoo.protocol.fields import Fields
from omnizoo.protocol.sound import PCM_RATE, from_pcm16, to_pcm16
from omnizoo.protocol.spoken import DEFAULT_VOICE, voice_warnings
from omnizoo.sampling_params import SamplingParams

Event = dict[str, Any]

_FORMAT = {"type": "audio/pcm", "rate": PCM_RATE}
_ENDINGS = {
    "stop": ("completed", None),
    "length": ("incomplete", "max_output_tokens"),
    "abort": ("cancelled", "client_cancelled"),
}


def new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex[:24]}"


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A session's, or with its overrides one response's."""

    model: str
    params: SamplingParams
    spoken: bool
    instructions: str
    mm_processor_kwargs: dict[str, Any] | None = None

    def for_session(self, fields: Fields) -> tuple["Settings", list[str]]:
        """The changed settings, and warnings."""
        fields.choice("type", "realtime")
        fields.refuse("model", self.model)
        fields.refuse("truncation", "disabled")
        fields.refuse("include", [])
        for echoed in ("id", "object"):
            fields.any(echoed)
        audio = fields.within("audio")
        heard = audio.within("input")
        _require_pcm(heard)
        if heard.any("turn_detection") is not None:
            message = "The server does not detect turns. Set turn_detection to null, and send response.create."
            raise RequestError(message, "session.audio.input.turn_detection")
        heard.refuse_unread()
        return replace(self, **fields.given(instructions=str, mm_processor_kwargs=dict))._changed(fields, audio)

    def for_response(self, fields: Fields) -> tuple["Settings", list[str]]:
        fields.refuse("conversation", "auto")
        return self._changed(fields, fields.within("audio"))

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

    def _changed(self, fields: Fields, audio: Fields) -> tuple["Settings", list[str]]:
        fields.refuse("tools", [])
        fields.refuse("tool_choice", "auto", "none")
        fields.refuse("output_modalities", ["text"], ["audio"], ["text", "audio"], ["audio", "text"])
        modalities, params = fields.any("output_modalities"), self.params
        if (limit := fields.any("max_output_tokens")) is not None:
            params = replace(params, max_tokens=None if limit == "inf" else fields.get("max_output_tokens", int))
        if (temperature := fields.any("temperature")) is not None:
            params = replace(params, temperature=temperature)
        said = audio.within("output")
        _require_pcm(said)
        said.refuse("speed", 1)
        warnings = voice_warnings(said.any("voice"))
        for group in (fields, audio, said):
            group.refuse_unread()
        return replace(self, params=params, spoken="audio" in modalities if modalities else self.spoken), warnings


def _require_pcm(fields: Fields) -> None:
    fields.refuse("format", _FORMAT, {"type": _FORMAT["type"]})


def read_pcm(fields: Fields) -> bytes:
    """The field `audio`, whose last sample may be continued by the next event."""
    try:
        return base64.b64decode(fields.get("audio", str) or "?", validate=True)
    except RequestError:
        raise
    except ValueError:
        raise RequestError(f"audio must be base64 of 16-bit mono samples at {PCM_RATE} Hz.", "audio") from None


def read_item(item: Fields) -> tuple[dict[str, Any], Event]:
    """A chat message whose images are not yet vetted, and the item as events show it: without its media."""
    item.choice("type", "message")
    role, content = item.choice("role", "user", "system", "assistant"), item.get("content", list)
    if not role or not content:
        raise RequestError("item needs a role, and a list of parts as content.", "item")
    parts = [_read_part(Fields(part, f"item.content[{place}].")) for place, part in enumerate(content)]
    shown = [{key: part[key] for key in ("type", "text") if key in part} for part in content]
    return {"role": role, "content": parts}, message_item(item.get("id", str) or new_id("item"), role, shown)


def _read_part(part: Fields) -> dict[str, Any]:
    kind = part.choice("type", "input_text", "output_text", "input_image", "input_audio")
    if kind == "input_image":
        return {"type": kind, **part.given(image_url=str, detail=str)}
    if kind != "input_audio":
        return {"type": "text", "text": part.get("text", str)}
    if len(pcm := read_pcm(part)) % 2:
        raise RequestError("audio ends in half a sample. Send 16-bit samples.", "item")
    return {"type": "audio", "audio": from_pcm16(pcm)}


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

    def __init__(self, response_id: str, settings: Settings, metadata: Any, previous_item_id: str | None) -> None:
        self.item_id, self._previous_item_id, self._spoken = new_id("item"), previous_item_id, settings.spoken
        shown = settings.described()
        self._response = {"id": response_id, "object": "realtime.response", "metadata": metadata}
        self._response |= {name: shown[name] for name in ("output_modalities", "max_output_tokens")}
        self._of_item = {"response_id": response_id, "output_index": 0}
        self._of_part = {**self._of_item, "item_id": self.item_id, "content_index": 0}
        self._words_event = "response.output_audio_transcript" if settings.spoken else "response.output_text"
        self._text, self._finish_reason = "", "abort"
        self._num_prompt_tokens = self._num_new_tokens = 0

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
        news = {
            self._words_event: answer.text,
            "response.output_audio": base64.b64encode(to_pcm16(answer.audio)).decode(),
        }
        return [{"type": f"{name}.delta", **self._of_part, "delta": delta} for name, delta in news.items() if delta]

    def closing(self, error: Event | None = None) -> list[Event]:
        """An answer that has not finished counts as cancelled."""
        status, reason = ("failed", None) if error else _ENDINGS[self._finish_reason]
        content = {**self._part(), "type": "output_audio" if self._spoken else "output_text"}
        item = message_item(
            self.item_id, "assistant", [content], "completed" if status == "completed" else "incomplete"
        )
        usage = {"input_tokens": self._num_prompt_tokens, "output_tokens": self._num_new_tokens}
        response = {
            **self._response,
            "status": status,
            "status_details": None if status == "completed" else {"type": status, "reason": reason, "error": error},
            "output": [item],
            "usage": {**usage, "total_tokens": sum(usage.values())},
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
