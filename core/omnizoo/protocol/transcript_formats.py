"""A transcription as text, subtitles or JSON."""

import html
import json
import math
import re
from typing import Any, Literal

from omnizoo.outputs import Abilities, Segment, Transcription

Format = Literal["json", "text", "verbose_json", "srt", "vtt"]
SUBTITLES = ("srt", "vtt")

_SRT_MARKUP = re.compile(r"[<{\\&]|--(?=>)")
_WORD_JOINER = "\u2060"
"""SRT has no escapes. This shows as nothing, and keeps players from finding a tag or a time."""


class TranscriptWriter:
    """Follows one growing transcription."""

    def __init__(self, form: Format, abilities: Abilities) -> None:
        self._form, self._abilities = form, abilities
        self._opening = "WEBVTT\n\n" if form == "vtt" else ""
        self._num_characters = self._num_segments = self._num_cues = 0

    def more(self, heard: Transcription) -> str:
        """What the file has gained since the last call."""
        if self._form == "text":
            return self.new_text(heard) + "\n" * heard.finished
        if self._form not in SUBTITLES:
            return json.dumps(self.body(heard), ensure_ascii=False) + "\n" if heard.finished else ""
        cues = [self._cue(segment) for segment in heard.segments[self._num_segments :] if segment.text.strip()]
        opening, self._opening, self._num_segments = self._opening, "", len(heard.segments)
        return opening + "".join(cues)

    def new_text(self, heard: Transcription) -> str:
        start, self._num_characters = self._num_characters, len(heard.text)
        return heard.text[start:]

    def body(self, heard: Transcription) -> dict[str, Any]:
        body: dict[str, Any] = {"text": heard.text}
        if self._form == "verbose_json":
            name = self._abilities.languages.get(heard.language or "", heard.language or "")
            segments = segment_bodies(heard) if self._abilities.timestamps else None
            body |= {"language": name.lower(), "duration": heard.duration, "segments": segments}
        return body | {"usage": {"type": "duration", "seconds": math.ceil(heard.duration)}, "warnings": heard.warnings}

    def _cue(self, segment: Segment) -> str:
        text = " ".join(segment.text.split())  # a blank line would end the cue
        start = round(1000 * segment.start)
        end = max(round(1000 * segment.end), start + 1)  # players drop a cue that takes no time
        if self._form == "vtt":
            return f"{_clock(start, '.')} --> {_clock(end, '.')}\n{html.escape(text, quote=False)}\n\n"
        self._num_cues += 1
        text = _SRT_MARKUP.sub(lambda markup: markup[0] + _WORD_JOINER, text)
        return f"{self._num_cues}\n{_clock(start, ',')} --> {_clock(end, ',')}\n{text}\n\n"


def segment_bodies(heard: Transcription) -> list[dict[str, Any]]:
    return [
        {
            "id": number,
            "seek": round(100 * segment.window_start),
            "start": segment.start,
            "end": segment.end,
            "text": segment.text,
            "tokens": segment.token_ids,
            "temperature": segment.temperature,
            "avg_logprob": segment.avg_logprob,
            "compression_ratio": segment.compression_ratio,
            "no_speech_prob": segment.no_speech_prob,
        }
        for number, segment in enumerate(heard.segments)
    ]


def _clock(milliseconds: int, point: str) -> str:
    minutes, rest = divmod(milliseconds, 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{rest // 1000:02}{point}{rest % 1000:03}"
