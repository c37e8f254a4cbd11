"""Chat messages, in OpenAI's, vLLM's and transformers' spellings."""

import mimetypes
from collections.abc import Mapping, Sequence
from typing import Any

from PIL.Image import Image

from omnizoo.fields import refuse_unknown, require_mapping, shown, unknown_name
from omnizoo.media.arrays import is_array
from omnizoo.prompt.inputs import ChatSettings, MediaInput, MessageInput, PromptInput, read_prompt
from omnizoo.prompt.thinking import with_switches
from omnizoo.prompt.tools import read_tool_calls, read_tools
from omnizoo.types import KINDS, InputError, Kind

# Each type of part, and the keys under which its payload may stand.
_TEXT_PARTS = {
    "text": ("text",),
    "input_text": ("text",),
    "output_text": ("text",),
    "refusal": ("refusal",),
    "thinking": ("thinking",),
}
_MEDIA_PARTS: dict[str, tuple[Kind, tuple[str, ...]]] = {
    **{kind: (kind, (kind, "url", "path")) for kind in KINDS},
    **{f"{kind}_url": (kind, (f"{kind}_url",)) for kind in KINDS},
    **{f"{kind}_embeds": (kind, (f"{kind}_embeds",)) for kind in KINDS},
    "input_image": ("image", ("image_url",)),
    "image_pil": ("image", ("image_pil",)),
    "input_audio": ("audio", ("input_audio",)),
}
_FILE_PARTS = ("file", "input_file")
REASONING_KEYS = ("reasoning", "reasoning_content")


def is_conversation(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], Mapping | MessageInput)


def chat_settings(
    template: Any,
    content_format: Any,
    add_generation_prompt: bool,
    continue_final_message: bool,
    tools: Any,
    template_kwargs: Any,
    tool_choice: Any = None,
    parallel_tool_calls: Any = None,
    enable_thinking: Any = None,
    reasoning_effort: Any = None,
) -> ChatSettings:
    refuse_unknown("chat_template_content_format", [content_format], ["auto"])
    if template is not None and not isinstance(template, str):
        raise InputError(f"chat_template must be a string of Jinja, not {shown(template)}.")
    switches = {"add_generation_prompt": add_generation_prompt, "continue_final_message": continue_final_message}
    for name, value in switches.items():
        if not isinstance(value, bool):
            raise InputError(f"{name} must be true or false, not {value!r}.")
    if add_generation_prompt and continue_final_message:
        raise InputError("continue_final_message needs add_generation_prompt=False.")
    offered = read_tools(tools, tool_choice, parallel_tool_calls)
    variables = with_switches(
        require_mapping("chat_template_kwargs", template_kwargs), enable_thinking, reasoning_effort
    )
    return ChatSettings(
        template=template or None,
        add_generation_prompt=add_generation_prompt,
        continue_final_message=continue_final_message,
        template_variables={**variables, "tools": offered.descriptions} if offered else variables,
        tools=offered,
    )


def read_chat(
    messages: Any,
    settings: ChatSettings | None = None,
    mm_processor_kwargs: Mapping[str, Any] | None = None,
    media_io_kwargs: Any = None,
    cache_salt: str | None = None,
) -> PromptInput:
    """A message that has been read already, as the server's have, is taken as it is."""
    if not is_conversation(messages):
        raise InputError('A conversation must be a list of messages, such as [{"role": "user", "content": "Hello"}].')
    read = []
    for index, message in enumerate(messages):
        try:
            read.append(message if isinstance(message, MessageInput) else _read_message(message))
        except InputError as error:
            raise InputError(f"Message {index}: {error}") from None
    return PromptInput(
        messages=read,
        media=[part for message in read for part in message.parts if isinstance(part, MediaInput)],
        option_layers=[require_mapping("mm_processor_kwargs", mm_processor_kwargs)],
        chat=settings or ChatSettings(),
        media_io_kwargs=media_io_kwargs,
        cache_salt="" if cache_salt is None else cache_salt,
    )


def read_prompt_or_chat(given: Any, mm_processor_kwargs: Mapping[str, Any] | None) -> PromptInput:
    if is_conversation(given):
        return read_chat(given, None, mm_processor_kwargs)
    return read_prompt(given, mm_processor_kwargs)


def _read_message(message: Any) -> MessageInput:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InputError('A message must be a dict with a "role" and "content".')
    content = message.get("refusal") if message.get("content") is None else message["content"]
    fields = {key: value for key, value in message.items() if key not in ("role", "content") and value is not None}
    if not message.keys() & {"content", "tool_calls", "function_call", "refusal"}:
        raise InputError(f'It has no "content"; its keys are {", ".join(map(str, message))}.')
    # Some clients write an empty string or object where there are no calls.
    calls, older = fields.pop("tool_calls", None), fields.pop("function_call", None)
    if calls or older:
        fields["tool_calls"] = read_tool_calls(calls or [older])
    # Clients send either spelling, and templates read either.
    thoughts = [text for key in REASONING_KEYS if isinstance(fields.get(key), str) and (text := fields.pop(key))]
    fields |= dict.fromkeys(REASONING_KEYS, thoughts[0]) if thoughts else {}
    if content is None or isinstance(content, str):
        content = [content] if content else []
    if not isinstance(content, Sequence) or isinstance(content, bytes):
        raise InputError(f"content must be a string or a list of parts, not {type(content).__name__}.")
    role = "tool" if message["role"] == "function" else message["role"]
    return MessageInput(role=role, parts=[_read_part(part) for part in content], fields=fields)


def _read_part(part: Any) -> str | MediaInput:
    if isinstance(part, str):
        return part
    if isinstance(part, Image):
        return MediaInput(kind="image", payload=part)
    if is_array(part) and part.ndim == 1:
        return MediaInput(kind="audio", payload=part)
    if not isinstance(part, Mapping):
        raise InputError(
            'A part must be a string, a PIL image, a 1-D array of samples or a dict such as {"type": "image", '
            f'"image": ...}}, not {type(part).__name__}.'
        )
    known = [*_TEXT_PARTS, *_MEDIA_PARTS, *_FILE_PARTS]
    type_name = part.get("type")
    if type_name is None:
        type_name = next((key for key in known if part.get(key) is not None), None)
    if not isinstance(type_name, str) or type_name not in known:
        raise unknown_name("type of part", type_name, known)
    if type_name in _FILE_PARTS:
        return _read_part(_file_as_media(part))
    keys = _TEXT_PARTS.get(type_name) or _MEDIA_PARTS[type_name][1]
    key = next((key for key in keys if part.get(key) is not None), None)
    if key is None and type_name in _MEDIA_PARTS and part.get("uuid") is not None:
        key = keys[0]
    if key is None:
        raise InputError(f"A part of type {type_name!r} needs the key {keys[0]!r}.")
    payload = part.get(key)
    if type_name in _TEXT_PARTS:
        if not isinstance(payload, str):
            raise InputError(f"The {key} of a part must be a string, not {type(payload).__name__}.")
        return payload
    options = {name: value for name, value in part.items() if name not in ("type", key) and value is not None}
    options.pop("prompt_cache_breakpoint", None)  # every prefix is cached anyway
    embedded, uuid = type_name.endswith("_embeds"), options.pop("uuid", None)
    if isinstance(payload, Mapping) and not embedded:
        inner = "data" if type_name == "input_audio" else "url"
        if not isinstance(payload.get(inner), str):
            raise InputError(f"{key} needs a string under {inner!r}.")
        # The format is judged from the bytes.
        options |= {k: value for k, value in payload.items() if k not in (inner, "format") and value is not None}
        payload = payload["url"] if inner == "url" else f"data:;base64,{payload['data']}"
    if str(options.get("detail")) in ("auto", "high", "original"):  # all ask for what is done anyway
        del options["detail"]
    if not isinstance(use_audio := options.get("use_audio", False), bool):
        raise InputError(f"use_audio must be true or false, not {use_audio!r}.")
    if not use_audio:
        options.pop("use_audio", None)
    if not isinstance(filename := options.pop("filename", None), str | None):
        raise InputError(f"filename must be a string, not {shown(filename)}.")
    kind = _MEDIA_PARTS[type_name][0]
    pages = options.pop("pages", None) if kind == "image" and not embedded else None
    return MediaInput(
        kind=kind, payload=payload, embedded=embedded, options=options, uuid=uuid, filename=filename, pages=pages
    )


def _file_as_media(part: Mapping[str, Any]) -> dict[str, Any]:
    """Its kind follows from its declared type, or else from its name. A PDF counts as images."""
    rest = {**part, **require_mapping("file", part.get("file")), "file": None}
    data, url, file_id, name = (rest.pop(key, None) for key in ("file_data", "file_url", "file_id", "filename"))
    if not isinstance(source := data or url, str):
        cause = "No files are stored here, so a file_id means nothing" if file_id else "A file part has no content"
        raise InputError(f"{cause}. Send it in file_data, as a data URL or as base64.")
    if data and source[:100].lstrip()[:5].lower() != "data:":
        source = f"data:;base64,{data}"
    declared = source[:100].lstrip().lower().removeprefix("data:")
    types = (declared, mimetypes.guess_type(str(name or url))[0] or "")
    kind = next((kind for media_type in types for kind in KINDS if media_type.startswith(f"{kind}/")), "image")
    return {**rest, "type": kind, kind: source, "filename": name}
