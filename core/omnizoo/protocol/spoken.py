"""What requests for speech share: the voice, and the words of earlier answers."""

import reprlib
import threading
import time
from collections import OrderedDict
from typing import Any

from omnizoo.types import InputError

DEFAULT_VOICE = "default"
_KEPT_SECONDS = 3600
_MOST_KEPT = 4096


def voice_warnings(voice: Any) -> list[str]:
    if voice in (None, DEFAULT_VOICE):
        return []
    return [
        f"The voice {reprlib.repr(voice)} was ignored: the model has no named voices. "
        f"Ask for {DEFAULT_VOICE!r}, and put a sample of the voice that you want in the conversation."
    ]


class Transcripts:
    """The words of spoken answers, for the later messages that give only `audio: {"id": ...}`."""

    def __init__(self) -> None:
        self._kept: OrderedDict[str, tuple[str, int]] = OrderedDict()
        self._lock = threading.Lock()

    def keep(self, audio_id: str, transcript: str) -> int:
        """Returns when it expires."""
        expires_at = int(time.time()) + _KEPT_SECONDS
        with self._lock:
            self._kept[audio_id] = transcript, expires_at
            self._kept.move_to_end(audio_id)
            if len(self._kept) > _MOST_KEPT:
                self._kept.popitem(last=False)
        return expires_at

    def filled_in(self, messages: list[Any]) -> list[Any]:
        filled = list(messages)
        for number, message in enumerate(messages):
            if isinstance(message, dict) and message.get("role") == "assistant" and message.get("audio") is not None:
                audio = message["audio"] if isinstance(message["audio"], dict) else {}
                filled[number] = message | {
                    "audio": None,
                    "content": message.get("content") or self._words(audio, number),
                }
        return filled

    def _words(self, audio: dict[str, Any], number: int) -> str:
        if isinstance(transcript := audio.get("transcript"), str):
            return transcript
        transcript, expires_at = self._kept.get(str(audio.get("id")), ("", 0))
        if expires_at < time.time():
            raise InputError(
                f"Message {number}: its audio id is unknown or has expired. Send the transcript as content."
            )
        return transcript
