"""The tools that a chat offers, and the calls that its earlier messages made, in OpenAI's spelling or bare."""

import json
import re
import reprlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from omnizoo.fields import refuse_unknown, require_mapping
from omnizoo.outputs import ToolCall
from omnizoo.sampling_params import read_schema
from omnizoo.types import InputError

ToolMode = Literal["none", "auto", "required", "named"]

_NAME = re.compile(r"[\w.:/-]{1,128}")
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True, kw_only=True)
class ToolSettings:
    descriptions: Sequence[Mapping[str, Any]]
    """Of every tool, in OpenAI's spelling, for the prompt."""
    schemas: Mapping[str, Mapping[str, Any]]
    """The parameters of the tools that may be called, by name."""
    choice: ToolMode
    parallel: bool
    strict: Collection[str] = ()
    """The tools whose parameters must be enforced whole."""


def read_tools(tools: Any, choice: Any, parallel: Any) -> ToolSettings | None:
    if not isinstance(parallel, bool | None):
        raise InputError(f"parallel_tool_calls must be true or false, not {parallel!r}.")
    if not isinstance(tools, list | tuple | None):
        raise InputError(f"tools must be a list, not {type(tools).__name__}.")
    if not tools:
        if mode_of(choice) not in ("none", "auto"):
            raise InputError("tool_choice asks for a call, but there are no tools. Pass tools.")
        return None
    descriptions: list[dict[str, Any]] = []
    schemas = {}
    for index, tool in enumerate(tools):
        function = {key: value for key, value in _function(f"tools[{index}]", tool).items() if value is not None}
        if function["name"] in schemas:
            raise InputError(f"tools has {function['name']!r} twice. Give each tool a name of its own.")
        if "parameters" in function:
            function["parameters"] = _parameters(function)
        schemas[function["name"]] = {"type": "object", **(function.get("parameters") or _NO_PARAMETERS)}
        descriptions.append({"type": "function", "function": json.loads(_as_json(f"tools[{index}]", function))})
    mode = mode_of(choice)
    if isinstance(choice, Mapping):
        refuse_unknown("tool in tool_choice", names := _allowed_names(choice), schemas)
        schemas = {name: schemas[name] for name in names}
    return ToolSettings(
        descriptions=descriptions,
        schemas=schemas,
        choice=mode if schemas else "none",
        parallel=parallel is not False and mode != "named",
        strict={tool["function"]["name"] for tool in descriptions if tool["function"].get("strict")},
    )


def mode_of(choice: Any) -> ToolMode:
    """What a `tool_choice` demands."""
    if isinstance(choice, Mapping):
        if choice.get("type") != "allowed_tools":
            return "named"
        choice = _allowed_tools(choice).get("mode")
    modes: tuple[ToolMode, ...] = ("auto", "none", "required")
    for mode in modes:
        if choice is None or (isinstance(choice, str) and choice == mode):
            return mode
    raise InputError(
        'tool_choice must be "none", "auto", "required", {"type": "function", "function": {"name": ...}} or '
        f'of the type "allowed_tools", not {reprlib.repr(choice)}.'
    )


def _allowed_tools(choice: Mapping[str, Any]) -> Mapping[str, Any]:
    return require_mapping("tool_choice.allowed_tools", choice.get("allowed_tools", choice))


def _allowed_names(choice: Mapping[str, Any]) -> list[str]:
    listed = [choice] if mode_of(choice) == "named" else _allowed_tools(choice).get("tools")
    if not isinstance(listed, list | tuple) or not (listed or mode_of(choice) != "required"):
        raise InputError("tool_choice.allowed_tools needs a list of tools, and one at least if a call is required.")
    return [_function("tool_choice", tool)["name"] for tool in listed]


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
        raise InputError(
            f"{what} has the type {entry['type']!r}, but a call's arguments are JSON here. Make it a function; "
            "free text can be a parameter of type string."
        )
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
