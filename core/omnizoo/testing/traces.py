"""A request that both sides of a comparison can run, and what a reference made of it at each stage."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL.Image import fromarray
from torch import Tensor

from omnizoo.media.audio import open_audio
from omnizoo.media.frame_selection import FrameChoice
from omnizoo.media.images import open_images
from omnizoo.media.settings import MediaSettings
from omnizoo.media.videos import open_video
from omnizoo.prompt.inputs import PromptInput, read_prompt
from omnizoo.prompt.messages import read_chat, read_prompt_or_chat
from omnizoo.testing.sketches import Values
from omnizoo.types import InputError, Video

_USUAL_FPS, _TICKS_PER_SECOND = 2, 1000


@dataclass(frozen=True, kw_only=True, eq=False)
class Case:
    """Its media are decoded once, so that both sides start from the same pixels and samples."""

    request: str | list[dict[str, Any]]
    """A raw prompt, or messages in which a part such as `{"type": "image"}` stands for the next item of its kind."""
    media: Mapping[str, Sequence[NDArray[Any]]]
    sample_rate: int | None
    options: Mapping[str, Any]
    video_metadata: Sequence[Mapping[str, Any]] = ()
    """Each video's timing, as both sides take it."""

    def items(self) -> dict[str, list[Any]]:
        """As `multi_modal_data` takes them."""
        items: dict[str, list[Any]] = {
            "image": [fromarray(array) for array in self.media.get("image", ())],
            "video": list(zip(self.media.get("video", ()), self.video_metadata, strict=True)),
            "audio": [(array, self.sample_rate) for array in self.media.get("audio", ())],
        }
        return {kind: items[kind] for kind in self.media}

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
    top_ids: Tensor
    top_logprobs: Tensor
    """`[steps, k]`, the likeliest first, along the greedy answer."""
    positions: Tensor | None = None
    """`[tokens, axes]`."""
    values: Mapping[str, Values] = field(default_factory=dict)
    """What the processor gives the encoders, by kind of media."""
    embeddings: Tensor | None = None
    """`[tokens, hidden]`, as they enter the decoder. Or else there is their sketch."""
    embedding_sketch: Tensor | None = None
    stream_sketches: Tensor | None = None
    """Of the first layer's input and then each layer's output: `[1 + layers, tokens, columns]`."""


def read_case(request: Any, sample_rate: int | None, options: Mapping[str, Any] | None) -> Case:
    given = read_prompt_or_chat(request, options)
    if given.token_ids is not None or given.media_io_kwargs:
        raise InputError("A reference takes neither prompt_token_ids nor media_io_kwargs. Give text and plain media.")
    media: dict[str, list[NDArray[Any]]] = {}
    merged, timing = {key: value for layer in given.option_layers for key, value in layer.items()}, []
    for entry in given.media:
        if entry.embedded or entry.options:
            raise InputError("A reference takes neither embeddings nor a part's own options. Use mm_processor_kwargs.")
        if entry.kind == "image":
            array = np.array(open_images(entry.payload, MediaSettings(), every_page=False)[0].load())
        elif entry.kind == "video":
            video = open_video(entry.payload, MediaSettings(), lambda clip: FrameChoice(count=clip.num_frames)).load()
            array = np.array(video.frames)
            timing.append(_metadata(video, merged.get("fps") or _USUAL_FPS))
        elif sample_rate:
            array = np.array(open_audio(entry.payload, sample_rate, MediaSettings()).load().samples)
        else:
            raise InputError("transformers' processor for this model takes no audio. Leave it out.")
        media.setdefault(entry.kind, []).append(array)
    messages = [
        {
            **message.fields,
            "role": message.role,
            "content": [{"type": "text", "text": p} if isinstance(p, str) else {"type": p.kind} for p in message.parts],
        }
        for message in given.messages
    ]
    request = messages or given.text or ""
    return Case(request=request, media=media, sample_rate=sample_rate, options=merged, video_metadata=timing)


def _metadata(video: Video, fps: float) -> dict[str, Any]:
    """transformers knows no timestamps, but the numbers of frames at a rate. `fps` serves where there are none."""
    if video.timestamps is None:
        numbers, total = list(range(len(video.frames))), len(video.frames)
    else:
        fps, numbers = _TICKS_PER_SECOND, [round(time * _TICKS_PER_SECOND) for time in video.timestamps]
        pace = (numbers[-1] - numbers[0]) / (len(numbers) - 1) if len(numbers) > 1 else fps / _USUAL_FPS
        total = round(video.duration * fps if video.duration else numbers[-1] + pace)
    return {"fps": fps, "frames_indices": numbers, "total_num_frames": total, "duration": total / fps}
