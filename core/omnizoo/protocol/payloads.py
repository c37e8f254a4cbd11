"""Paths and URLs stay in a parsed chat as they came. A caller that serves strangers must replace them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from omnizoo.prompt.inputs import MediaInput, PromptInput
from omnizoo.protocol.errors import in_field


def replace_payloads(chat: PromptInput, payload_for: Callable[[MediaInput], Any]) -> PromptInput:
    """An `InputError` of `payload_for` gets the part's place as its field."""
    messages, media = [], []
    for number, message in enumerate(chat.messages):
        parts = list(message.parts)
        for place, part in enumerate(parts):
            if isinstance(part, MediaInput):
                with in_field(f"messages[{number}].content[{place}]"):
                    media.append(replace(part, payload=payload_for(part)))
                parts[place] = media[-1]
        messages.append(replace(message, parts=parts))
    return replace(chat, messages=messages, media=media)
