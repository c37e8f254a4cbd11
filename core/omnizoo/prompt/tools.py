"""The tools that a chat offers, and the calls that its earlier messages made, in OpenAI's spelling or bare."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from omnizoo.fields import require_mapping, unknown_name
from omnizoo.outputs import ToolCall
from omnizoo.sampling_params import read_schema
from omnizoo.types import InputError

_NAME = re.compile(r"[\w.:/-]{1,128}")
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True, kw_only=True)
class ToolSettings:
    descriptions: Sequence[Mapping[str, Any]]
    """Of every tool, in OpenAI's spelling, for the prompt."""
    schemas: Mapping[str, Mapping[str, Any]]
    """The parameters of the tools that may be called, by name."""
    choice: Literal["none", "auto", "required", "named"]
    parallel: bool


def read_tools(tools: Any, choice: Any, parallel: Any) -> ToolSettings | None:
    if not isinstance(parallel, bool | None):
        raise InputError(f"parallel_tool_calls must be true or false, not {parallel!r}.")
    if not isinstance(tools, list | tuple | None):
        raise InputError(f"tools must be a list, not {type(tools).__name__}.")
    if not tools:
        if choice not in (None, "none", "auto"):
            raise InputError("tool_choice asks for a call, but there are no tools. Pass tools.")
        return None
    descriptions, schemas = [], {}
    for index, tool in enumerate(tools):
        function = {key: value for key, value in _function(f"tools[{index}]", tool).items() if value is not None}
        if function["name"] in schemas:
            raise InputError(f"tools has {function['name']!r} twice. Give each tool a name of its own.")
        if "parameters" in function:
            function["parameters"] = _parameters(function)
        schemas[function["name"]] = {"type": "object", **(function.get("parameters") or _NO_PARAMETERS)}
        descriptions.append({"type": "function", "function": json.loads(_as_json(f"tools[{index}]", function))})
    if isinstance(choice, Mapping):
        if (name := _function("tool_choice", choice)["name"]) not in schemas:
            raise unknown_name("tool in tool_choice", name, schemas)
        return ToolSettings(descriptions=descriptions, schemas={name: schemas[name]}, choice="named", parallel=False)
    if choice not in (None, "none", "auto", "required"):
        raise InputError(
            f'tool_choice must be "none", "auto", "required" or {{"type": "function", "function": {{"name": ...}}}}, '
            f"not {choice!r}."
        )
    return ToolSettings(
        descriptions=descriptions, schemas=schemas, choice=choice or "auto", parallel=parallel is not False
    )


def read_tool_calls(calls: Any) -> list[dict[str, Any]]:
    """With the arguments as a dict, which is how chat templates expect them."""
    if not isinstance(calls, list | tuple):
        raise InputError(f"tool_calls must be a list, not {type(calls).__name__}.")
    read = []
    for index, call in enumerate(calls):
        what = f"tool_calls[{index}]"
        call = vars(call) if isinstance(call, ToolCall) else call
        function = _function(what, call)
        arguments = function.get("arguments") or {}
        try:
            arguments = json.loads(arguments if isinstance(arguments, str) else _as_json(what, arguments))
        except (ValueError, RecursionError) as error:
            raise InputError(f"The arguments of {what} are not JSON: {error}") from None
        function = {"name": function["name"], "arguments": dict(require_mapping(f"{what}.arguments", arguments))}
        read.append({**({"id": call["id"]} if "id" in call else {}), "type": "function", "function": function})
    return read


def _function(what: str, given: Any) -> dict[str, Any]:
    entry = require_mapping(what, given)
    if entry.get("type", "function") != "function":
        raise unknown_name(f"type of {what}", entry["type"], ["function"])
    function = require_mapping(f"{what}.function", entry.get("function", entry))
    if not isinstance(name := function.get("name"), str) or not _NAME.fullmatch(name):
        raise InputError(f"{what} needs a name of up to 128 letters, digits and signs such as _ and -, not {name!r}.")
    return {key: value for key, value in function.items() if key != "type"}


def _parameters(function: Mapping[str, Any]) -> dict[str, Any]:
    try:
        schema = read_schema(function["parameters"])
    except InputError as error:
        raise InputError(f"tools, {function['name']!r}: {error}") from None
    if schema.get("type", "object") != "object":
        raise InputError(f'tools, {function["name"]!r}: parameters must be a schema of "type": "object".')
    return schema


def _as_json(what: str, value: Any) -> str:
    try:
        return json.dumps(value, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{what} cannot be written as JSON: {error}") from None
