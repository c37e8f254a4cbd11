"""A request that both sides of a comparison can run, and what a reference made of it at each stage."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL.Image import fromarray
from torch import Tensor

from omnizoo.media.audio import open_audio
from omnizoo.media.images import open_images
from omnizoo.media.settings import MediaSettings
from omnizoo.prompt.inputs import PromptInput, read_prompt
from omnizoo.prompt.messages import read_chat, read_prompt_or_chat
from omnizoo.types import InputError


@dataclass(frozen=True, kw_only=True, eq=False)
class Case:
    """Its media are decoded once, so that both sides start from the same pixels and samples."""

    request: str | list[dict[str, Any]]
    """A raw prompt, or messages in which `{"type": "image"}` and `{"type": "audio"}` stand for the next item."""
    media: Mapping[str, Sequence[NDArray[Any]]]
    sample_rate: int | None
    options: Mapping[str, Any]

    def items(self) -> dict[str, list[Any]]:
        """As `multi_modal_data` takes them."""
        return {
            kind: [fromarray(array) if kind == "image" else (array, self.sample_rate) for array in arrays]
            for kind, arrays in self.media.items()
        }

    def prompt_input(self) -> PromptInput:
        if isinstance(self.request, str):
            return read_prompt({"prompt": self.request, "multi_modal_data": self.items()}, self.options)
        waiting = {kind: iter(items) for kind, items in self.items().items()}

        def filled(part: dict[str, Any]) -> dict[str, Any]:
            return part if (kind := part["type"]) == "text" else {**part, kind: next(waiting[kind])}

        messages = [{**message, "content": [filled(part) for part in message["content"]]} for message in self.request]
        return read_chat(messages, None, self.options)


@dataclass(frozen=True, kw_only=True, eq=False)
class Trace:
    token_ids: Tensor
    """`[tokens]`."""
    embeddings: Tensor
    """`[tokens, hidden]`, as they enter the decoder."""
    top_ids: Tensor
    top_logprobs: Tensor
    """`[steps, k]`, the likeliest first, along the greedy answer."""
    positions: Tensor | None = None
    """`[tokens, axes]`."""
    image_values: Tensor | None = None
    audio_values: Tensor | None = None
    """What the processor gives the encoders, in its own shapes."""


def read_case(request: Any, sample_rate: int | None, options: Mapping[str, Any] | None) -> Case:
    given = read_prompt_or_chat(request, options)
    if given.token_ids is not None or given.media_io_kwargs:
        raise InputError("A reference takes neither prompt_token_ids nor media_io_kwargs. Give text and plain media.")
    media: dict[str, list[NDArray[Any]]] = {}
    for entry in given.media:
        if entry.embedded or entry.options:
            raise InputError("A reference takes neither embeddings nor a part's own options. Use mm_processor_kwargs.")
        if entry.kind == "image":
            array = np.array(open_images(entry.payload, MediaSettings(), every_page=False)[0].load())
        elif entry.kind == "audio" and sample_rate:
            array = np.array(open_audio(entry.payload, sample_rate, MediaSettings()).load().samples)
        else:
            raise InputError(
                f"This {entry.kind} cannot be compared. Give text, images, or audio if the processor takes it."
            )
        media.setdefault(entry.kind, []).append(array)
    messages = [
        {
            **message.fields,
            "role": message.role,
            "content": [{"type": "text", "text": p} if isinstance(p, str) else {"type": p.kind} for p in message.parts],
        }
        for message in given.messages
    ]
    merged = {key: value for layer in given.option_layers for key, value in layer.items()}
    return Case(request=messages or given.text or "", media=media, sample_rate=sample_rate, options=merged)
