"""The media in a conversation, found by the engine's own reader, so that no spelling of a part is overlooked."""

from dataclasses import dataclass
from typing import Any

from omnizoo.prompt.inputs import ChatSettings, MediaInput
from omnizoo.prompt.messages import read_chat


@dataclass(frozen=True)
class MediaPart:
    param: str
    media: MediaInput
    _content: list[Any]
    _place: int

    def replace(self, payload: Any) -> None:
        """Rewrite the part in the one spelling in which no other key can be taken for its source."""
        key = f"{self.media.kind}_{'embeds' if self.media.embedded else 'url'}"
        self._content[self._place] = {**self.media.options, "type": key, key: payload, "uuid": self.media.uuid}


def media_parts(messages: Any) -> list[MediaPart]:
    """Nothing is opened. Raises `InputError` if the messages are malformed."""
    read = read_chat(messages, ChatSettings(), None).messages
    return [
        MediaPart(f"messages[{number}].content[{place}]", part, messages[number]["content"], place)
        for number, message in enumerate(read)
        for place, part in enumerate(message.parts)
        if isinstance(part, MediaInput)
    ]
