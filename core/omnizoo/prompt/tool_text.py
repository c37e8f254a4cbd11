"""Tools, calls and results as the text of ordinary messages, for chat templates that have no place for them."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from omnizoo.plugin import SPLIT, Item, Message, Request, ToolFormat
from omnizoo.plugin.template import compile_template
from omnizoo.prompt.tokenizer import map_strings
from omnizoo.prompt.tools import ToolSettings

_as_json = partial(json.dumps, ensure_ascii=False)


def write_tools(
    request: Request, tools: ToolSettings | None, form: ToolFormat, template: str, roles: Sequence[str]
) -> Request:
    """Spell out whatever the template would drop. Users' text in `request` has been guarded already."""
    markers = (form.opening, form.closing, form.result_opening, form.result_closing)
    as_text = partial(map_strings, partial(_without_markers, markers))
    messages = [replace(m, parts=tuple(as_text(m.parts)), fields=as_text(dict(m.fields))) for m in request.messages]
    variables = as_text(dict(request.template_variables))
    if "tool_calls" not in template:
        messages = [_with_calls(message, form) for message in messages]
    if not re.search("""["']tool["']""", template):
        messages = _with_results(messages, form)
    if tools and "tools" not in compile_template(template).variables:
        messages = _with_instructions(messages, _instructions(variables.pop("tools"), tools, form), roles)
    return replace(request, messages=tuple(messages), template_variables=variables)


def _without_markers(markers: Sequence[str], text: str) -> str:
    """Break up the markers in users' text, and one that it ends in the middle of, so that none becomes its token."""
    for marker in markers:
        text = text.replace(marker, marker[0] + SPLIT + marker[1:])
    beginnings = tuple(marker[:length] for marker in markers for length in range(1, len(marker)))
    return text + SPLIT if text.endswith(beginnings) else text


def _call(name: str, arguments: str, form: ToolFormat) -> str:
    return f'{form.opening}\n{{"name": {name}, "{form.arguments_key}": {arguments}}}\n{form.closing}'


def _with_calls(message: Message, form: ToolFormat) -> Message:
    functions = [call["function"] for call in message.fields.get("tool_calls", ())]
    if not functions:
        return message
    calls = "\n".join(_call(_as_json(f["name"]), _as_json(f["arguments"]), form) for f in functions)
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
    example = _call("<the function's name>", "<a JSON object>", form)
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
