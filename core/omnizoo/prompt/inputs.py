"""What users pass to `generate`, read into one record that `chat` fills too."""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypedDict

from PIL.Image import Image

from omnizoo.fields import refuse_unknown, require_mapping
from omnizoo.media.arrays import is_array, is_tensor
from omnizoo.media.audio import has_rate
from omnizoo.media.blobs import name_of
from omnizoo.media.videos import has_timing
from omnizoo.prompt.tokenizer import require_unicode
from omnizoo.prompt.tools import ToolSettings
from omnizoo.types import KINDS, InputError, Kind


class _PromptExtras(TypedDict, total=False):
    multi_modal_data: dict[str, Any] | list[dict[str, Any]]
    mm_processor_kwargs: dict[str, Any]
    media_io_kwargs: dict[str, Any]
    multi_modal_uuids: dict[str, Any]
    cache_salt: str


class TextPrompt(_PromptExtras):
    prompt: str


class TokensPrompt(_PromptExtras):
    prompt_token_ids: list[int]


@dataclass(frozen=True, kw_only=True, eq=False)
class MediaInput:
    kind: Kind
    payload: Any
    embedded: bool = False
    """Precomputed embeddings, perhaps of several items."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """A chat part's own keys."""
    uuid: str | None = None
    """With one, the payload may be None."""
    pages: Any = None
    """Of a document, in place of the image settings' choice."""
    filename: str | None = None

    def label(self, index: int) -> str:
        """How messages point to it, as the `index`-th item of its kind."""
        name = name_of(self.filename or self.payload)
        return f"{self.kind} {index} ({name})" if name else f"{self.kind} {index}"

    @property
    def use_audio(self) -> bool:
        """A video that becomes units of a frame and its sound."""
        return self.kind == "video" and not self.embedded and self.options.get("use_audio") is True

    @property
    def wants_low_detail(self) -> bool:
        return self.kind == "image" and not self.embedded and str(self.options.get("detail")) == "low"


@dataclass(frozen=True, kw_only=True)
class MessageInput:
    role: str
    parts: Sequence[str | MediaInput]
    fields: Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class ChatSettings:
    template: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    tools: ToolSettings | None = None


@dataclass(frozen=True, kw_only=True)
class PromptInput:
    """One of `text`, `token_ids` and `messages` is given."""

    text: str | None = None
    token_ids: list[int] | None = None
    messages: Sequence[MessageInput] = ()
    media: Sequence[MediaInput] = ()
    option_layers: Sequence[Mapping[str, Any]] = ()
    chat: ChatSettings = ChatSettings()
    media_io_kwargs: Any = None
    cache_salt: str = ""
    is_for_cross_attention: bool = False
    """It came as `encoder_prompt` and `decoder_prompt`."""

    def __post_init__(self) -> None:
        if not isinstance(self.cache_salt, str):
            raise InputError(f"cache_salt must be a string, not {type(self.cache_salt).__name__}.")

    @property
    def involves_tools(self) -> bool:
        return self.chat.tools is not None or any("tool_calls" in message.fields for message in self.messages)


def is_token_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], numbers.Integral)


def _is_token(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value).bit_length() < 64


def _as_dict(prompt: Any, name: str) -> Mapping[str, Any]:
    if isinstance(prompt, str):
        return {"prompt": prompt}
    if is_token_list(prompt):
        return {"prompt_token_ids": prompt}
    if not isinstance(prompt, Mapping):
        raise InputError(f"{name} must be a string, a list of token ids or a dict, not {type(prompt).__name__}.")
    return prompt


def _joined(pair: Mapping[str, Any]) -> dict[str, Any]:
    """vLLM's explicit form as one prompt: the encoder's media with the decoder's text."""
    refuse_unknown("key of such a prompt", pair, ("encoder_prompt", "decoder_prompt", "mm_processor_kwargs"))
    heard = dict(_as_dict(pair.get("encoder_prompt"), "encoder_prompt"))
    if heard.pop("prompt", None) or len(heard.pop("prompt_token_ids", None) or ()):
        raise InputError('An encoder takes only multi_modal_data. Move its text to decoder_prompt, and leave "".')
    written = _as_dict("" if (given := pair.get("decoder_prompt")) is None else given, "decoder_prompt")
    refuse_unknown("key of decoder_prompt", written, ("prompt", "prompt_token_ids"))
    layers = (require_mapping("mm_processor_kwargs", each.get("mm_processor_kwargs")) for each in (pair, heard))
    return {**heard, **written, "mm_processor_kwargs": {key: layer[key] for layer in layers for key in layer}}


def read_prompt(prompt: Any, mm_processor_kwargs: Mapping[str, Any] | None) -> PromptInput:
    prompt = _as_dict(prompt, "A prompt")
    if prompt.keys() & {"encoder_prompt", "decoder_prompt"}:
        return replace(read_prompt(_joined(prompt), mm_processor_kwargs), is_for_cross_attention=True)
    if "role" in prompt:
        raise InputError("This is a chat message, not a prompt. Pass messages to chat.")
    refuse_unknown("key of a prompt", prompt, {*TextPrompt.__annotations__, *TokensPrompt.__annotations__})
    text, token_ids, salt = prompt.get("prompt"), prompt.get("prompt_token_ids"), prompt.get("cache_salt")
    if token_ids is not None:
        token_ids = token_ids.tolist() if is_array(token_ids) else token_ids
        if not is_token_list(token_ids) or not all(map(_is_token, token_ids)):
            raise InputError("prompt_token_ids must be a flat list of token ids, and not empty.")
        text, token_ids = None, [int(token) for token in token_ids]
    elif not isinstance(text, str):
        raise InputError('A prompt dict needs a string under "prompt", or a list under "prompt_token_ids".')
    layers = [mm_processor_kwargs, prompt.get("mm_processor_kwargs")]
    return PromptInput(
        text=None if text is None else require_unicode(text),
        token_ids=token_ids,
        media=read_media(prompt.get("multi_modal_data"), prompt.get("multi_modal_uuids")),
        media_io_kwargs=prompt.get("media_io_kwargs"),
        option_layers=[require_mapping("mm_processor_kwargs", layer) for layer in layers],
        cache_salt="" if salt is None else salt,
    )


def read_media(multi_modal_data: Any, multi_modal_uuids: Any = None) -> list[MediaInput]:
    if isinstance(multi_modal_data, list | tuple):
        if multi_modal_uuids is not None:
            raise InputError("With multi_modal_uuids, give multi_modal_data as one dict, with a list for each kind.")
        entries = [require_mapping("Each entry of multi_modal_data", entry) for entry in multi_modal_data]
        return sorted((item for entry in entries for item in read_media(entry)), key=lambda i: KINDS.index(i.kind))
    data = require_mapping("multi_modal_data", multi_modal_data)
    names = require_mapping("multi_modal_uuids", multi_modal_uuids)
    refuse_unknown("kind of media", [*data, *names], KINDS)
    media = []
    for kind in KINDS:
        value, uuids = data.get(kind), names.get(kind)
        uuids = None if uuids is None else list(uuids) if isinstance(uuids, list | tuple) else [uuids]
        if _is_embeddings(value):  # always known by their content, which is at hand
            media.append(MediaInput(kind=kind, payload=value, embedded=True))
            continue
        items = [None] * len(uuids or ()) if value is None else list(value) if is_several(kind, value) else [value]
        if uuids is not None and len(uuids) != len(items):
            raise InputError(f"multi_modal_uuids has {len(uuids)} id(s) for {len(items)} {kind}(s). Give one each.")
        for item, uuid in zip(items, uuids or [None] * len(items), strict=True):
            media.append(MediaInput(kind=kind, payload=item, embedded=isinstance(item, Mapping), uuid=uuid))
    return media


def _is_embeddings(value: Any) -> bool:
    """vLLM's rule: a dict, a 3-D tensor, or a list of 2-D ones. But integers, or up to 4 columns, are media."""
    if isinstance(value, list) and value:
        return all(is_tensor(entry) and entry.ndim == 2 and _could_be_features(entry) for entry in value)
    if is_tensor(value) and value.ndim == 3:
        return _could_be_features(value)
    return isinstance(value, Mapping)


def _could_be_features(tensor: Any) -> bool:
    return bool(tensor.is_floating_point() and tensor.shape[-1] > 4)


def is_several(kind: Kind, value: Any) -> bool:
    if is_array(value):
        return bool(value.ndim == {"image": 4, "video": 5, "audio": 3}[kind])
    if not isinstance(value, list | tuple):
        return False
    if not value or kind == "image":
        return True
    if kind == "audio":
        return not has_rate(value) and not isinstance(value[0], numbers.Real)
    is_frame = isinstance(value[0], Image) or (is_array(value[0]) and value[0].ndim == 3)
    return not is_frame and not has_timing(value)
