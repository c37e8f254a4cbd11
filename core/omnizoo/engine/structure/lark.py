"""What a request asks for, written as a grammar in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from omnizoo.plugin import ToolFormat
from omnizoo.prompt.tools import ToolSettings
from omnizoo.sampling_params import StructuredOutputsParams
from omnizoo.types import InputError

_USUAL_LAYOUT = {"whitespace_pattern": r"\n[ \t]{0,16}", "item_separator": ", ?", "key_separator": ": "}
"""On one line or indented, with too little whitespace to get lost in.

The space after a colon is fixed: a small model that may not write the value it wants would dodge into a new line.
"""
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_SUBSCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")


def own_grammar(text: str) -> str:
    try:
        return any_to_lark(text)
    except Exception as error:
        raise InputError(f"The grammar is neither Lark, with a rule `start`, nor GBNF, with `root`: {error}") from None


def answer_rule(structure: StructuredOutputsParams) -> str:
    if structure.regex is not None:
        if (len(structure.regex) - len(structure.regex.rstrip("\\"))) % 2:  # which llguidance would drop
            raise InputError("The regex ends in a lone backslash. Double it, or remove it.")
        return f"answer: /{regex_to_lark(structure.regex, 'd')}/" if structure.regex else 'answer: ""'
    if structure.choice is not None:
        return f"answer: CHOICE\nCHOICE: {' | '.join(map(_literal, structure.choice))}"
    schema = {"type": "object"} if structure.json_object else structure.json
    if structure.disable_additional_properties:
        schema = _closed(schema)
    return f"answer: {_json(schema, _layout(structure))}"


def tool_grammar(tools: ToolSettings, form: ToolFormat, structure: StructuredOutputsParams | None) -> str:
    """Under `auto` the answer is instead of `structure`, if there is one, or else any text, which calls may follow."""
    opening = _literal(form.opening)
    if tools.choice != "auto":
        rules = [f'start: " "? {opening} calls']
    elif structure:
        rules = [f'start: " "? ({opening} calls | answer)', answer_rule(structure)]
    else:
        rules = ["start: TEXT | opened calls", f"opened[lazy]: TEXT {opening}", r"TEXT: /(.|\n)*/"]
    rules.append(f'calls: call ("\\n" {opening} call)*' if tools.parallel else "calls: call")
    heads = [_literal(f'\n{{"name": "{name}", "{form.arguments_key}": ') for name in tools.schemas]
    either = " | ".join(f"{head} arguments_{index}" for index, head in enumerate(heads))
    rules.append(f'call: ({either}) "}}\\n" {_literal(form.closing)}')
    for index, schema in enumerate(tools.schemas.values()):
        rules.append(f"arguments_{index}: {_json(schema, _USUAL_LAYOUT)}")
    return "\n".join(rules)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _layout(structure: StructuredOutputsParams) -> Mapping[str, Any]:
    if (pattern := structure.whitespace_pattern) is not None:
        return {"whitespace_pattern": pattern} if pattern else {"whitespace_flexible": False}
    return _ONE_LINE if structure.disable_any_whitespace else _USUAL_LAYOUT


def _json(schema: Mapping[str, Any], layout: Mapping[str, Any]) -> str:
    """The schema's own `x-guidance` is replaced, for it could ask to have keywords ignored."""
    return f"%json {json.dumps({**schema, 'x-guidance': layout})}"


def _closed(schema: Any) -> Any:
    """With no further properties in the objects that list theirs and say nothing of others."""
    if isinstance(schema, list):
        return [_closed(entry) for entry in schema]
    if not isinstance(schema, dict):
        return schema
    closed = {"additionalProperties": False, **schema} if "properties" in schema else dict(schema)
    for key, value in schema.items():
        if key in _SUBSCHEMAS:
            closed[key] = _closed(value)
        elif key in _SCHEMA_MAPS and isinstance(value, dict):
            closed[key] = {name: _closed(entry) for name, entry in value.items()}
    return closed
