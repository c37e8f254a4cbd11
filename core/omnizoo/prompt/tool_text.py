"""Tools, calls and results as the text of ordinary messages, for chat templates that have no place for them."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import astuple, replace
from functools import partial
from typing import Any

from omnizoo.plugin import Item, Message, QuotedParameters, Request, TaggedParameters, ToolFormat
from omnizoo.plugin.template import compile_template
from omnizoo.prompt.tokenizer import map_strings, without_tags
from omnizoo.prompt.tools import ToolSettings

_as_json = partial(json.dumps, ensure_ascii=False)
_TAG = re.compile(r"<[^<>\s]+>")
_KEY = "<an argument's name>"


def write_tools(
    request: Request, tools: ToolSettings | None, form: ToolFormat, template: str, roles: Sequence[str]
) -> Request:
    """Spell out whatever the template would drop. Users' text in `request` has been guarded already."""
    as_text = partial(map_strings, partial(without_tags, (*call_tags(form), form.result_opening, form.result_closing)))
    messages = [replace(m, parts=tuple(as_text(m.parts)), fields=as_text(dict(m.fields))) for m in request.messages]
    variables = as_text(dict(request.template_variables))
    if "tool_calls" not in template:
        messages = [_with_calls(message, form) for message in messages]
    if not re.search("""["']tool["']""", template):
        messages = _with_results(messages, form)
    if tools and "tools" not in compile_template(template).variables:
        messages = _with_instructions(messages, _instructions(variables.pop("tools"), tools, form), roles)
    return replace(request, messages=tuple(messages), template_variables=variables)


def call_tags(form: ToolFormat) -> tuple[str, ...]:
    """All within a call that may be tokens of their own."""
    inner = _TAG.findall("\n".join(astuple(form.parameters))) if form.parameters else ()
    quotes = [form.parameters.quote] if isinstance(form.parameters, QuotedParameters) else []
    return (*dict.fromkeys([form.opening, form.closing, *inner, *quotes]),)


def call_frame(form: ToolFormat) -> tuple[str, str, str]:
    """What stands before a call's name, between that and the arguments, and after those."""
    match form.parameters:
        case TaggedParameters() as tags:
            return tags.before_name, tags.after_name, tags.end
        case QuotedParameters() as quoted:
            return quoted.before_name, "", ""
    return '\n{"name": "', f'", "{form.arguments_key}": ', "}\n"


def empty_ending(tags: TaggedParameters) -> str:
    """How an empty string ends where one line break serves both its tags, as models often write it."""
    is_shared = tags.after_key.endswith("\n") and tags.after_value.startswith("\n")
    return tags.after_value[1:] if is_shared else ""


def _call(name: str, arguments: Mapping[str, Any] | None, form: ToolFormat) -> str:
    """Without `arguments`, the pattern of a call."""
    match form.parameters:
        case TaggedParameters() as tags:
            pairs = {_KEY: "<its value: a string as it is, or else JSON>"} if arguments is None else arguments
            texts = {key: value if isinstance(value, str) else _as_json(value) for key, value in pairs.items()}
            written = "".join(tags.before_key + key + tags.after_key + texts[key] + tags.after_value for key in texts)
        case QuotedParameters(quote=quote):
            written = _quoted({_KEY: "<a string>", "<another's>": [1, True]} if arguments is None else arguments, quote)
        case _:
            written = "<a JSON object>" if arguments is None else _as_json(arguments)
    before, after, end = call_frame(form)
    if arguments is None and form.parameters is None:  # the name's placeholder has no quotes
        before, after = before.removesuffix('"'), after.removeprefix('"')
    return form.opening + before + name + after + written + end + form.closing


def _quoted(value: Any, quote: str) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_quoted(entry, quote)}" for key, entry in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_quoted(entry, quote) for entry in value) + "]"
    return quote + value + quote if isinstance(value, str) else _as_json(value)


def _with_calls(message: Message, form: ToolFormat) -> Message:
    functions = [call["function"] for call in message.fields.get("tool_calls", ())]
    if not functions:
        return message
    calls = form.separator.join(_call(f["name"], f["arguments"], form) for f in functions)
    return replace(message, parts=_joined(*_apart(message.parts), "\n" if message.parts else "", calls))


def _with_results(messages: list[Message], form: ToolFormat) -> list[Message]:
    """Results in a row share one message, since many templates want the speakers to take turns."""
    written: list[Message] = []
    for index, message in enumerate(messages):
        if message.role != "tool":
            written.append(message)
            continue
        before = (*written.pop().parts, "\n") if index and messages[index - 1].role == "tool" else ()
        parts = _joined(*before, f"{form.result_opening}\n", *_apart(message.parts), f"\n{form.result_closing}")
        written.append(Message(role="user", parts=parts))
    return written


def _instructions(descriptions: Sequence[Any], tools: ToolSettings, form: ToolFormat) -> str:
    them = "them" if len(tools.schemas) == len(descriptions) and tools.choice != "named" else " or ".join(tools.schemas)
    demand = {"none": "Do not call any of them now.", "auto": f"Call {them} where that helps you to answer."}.get(
        tools.choice, f"Answer by calling {them}."
    )
    listed = "\n".join(map(_as_json, descriptions))
    example = _call("<the function's name>", None, form)
    return (
        f"# Tools\n\nYou have these functions:\n<tools>\n{listed}\n</tools>\n\nWrite each call so:\n{example}\n{demand}"
    )


def _with_instructions(messages: list[Message], text: str, roles: Sequence[str]) -> list[Message]:
    first, *rest = messages
    if first.role == "system":
        return [replace(first, parts=_joined(*_apart(first.parts), "\n\n", text)), *rest]
    if "system" in roles or first.role != "user":
        return [Message(role="system" if "system" in roles else "user", parts=(text,)), *messages]
    return [replace(first, parts=_joined(text, "\n\n", *_apart(first.parts))), *rest]


def _apart(parts: Sequence[str | Item]) -> list[str | Item]:
    return [piece for part in parts for piece in ("\n", part)][1:]


def _joined(*parts: str | Item) -> tuple[str | Item, ...]:
    """With neighbouring strings as one, so that no family's separator comes between them."""
    joined: list[str | Item] = []
    for part in parts:
        if joined and isinstance(part, str) and isinstance(last := joined[-1], str):
            joined[-1] = last + part
        else:
            joined.append(part)
    return tuple(joined)
