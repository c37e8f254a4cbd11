"""What a request asks for, written as a grammar in llguidance's dialect of Lark."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from omnizoo.plugin import ToolFormat
from omnizoo.prompt.tool_text import call_frame
from omnizoo.prompt.tools import ToolSettings
from omnizoo.sampling.structured.schemas import Schema
from omnizoo.sampling_params import StructuredOutputsParams
from omnizoo.types import InputError

Layout = Mapping[str, Any]

USUAL_LAYOUT = {"whitespace_pattern": r"\n[ \t]{0,16}", "item_separator": ", ?", "key_separator": ": "}
"""On one line or indented, with too little whitespace to get lost in.

The space after a colon is fixed: a small model that may not write the value it wants would dodge into a new line.
"""
FREE_LAYOUT = {"whitespace_pattern": r"[ \t\r\n]{1,32}"}
"""For JSON that a user has begun in another layout."""
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_MOST_UNORDERED = 64
"""The bits in a rule's parameter, which notes the members that have been written."""


class Arguments(Protocol):
    def rules(self, name: str, layout: Layout) -> list[str]:
        """The rule `name` for one tool's arguments, and those that it uses."""


def own_grammar(text: str) -> str:
    try:
        return any_to_lark(text)
    except Exception as error:
        raise InputError(f"The grammar is neither Lark, with a rule `start`, nor GBNF, with `root`: {error}") from None


def text_rule(structure: StructuredOutputsParams) -> str:
    """The rule `answer`, for a regex or a choice."""
    if structure.regex is None:
        return f"answer: CHOICE\nCHOICE: {' | '.join(map(literal, structure.choice or ()))}"
    if (len(structure.regex) - len(structure.regex.rstrip("\\"))) % 2:  # which llguidance would drop
        raise InputError("The regex ends in a lone backslash. Double it, or remove it.")
    return f"answer: /{regex_to_lark(structure.regex, 'd')}/" if structure.regex else 'answer: ""'


def json_rule(structure: StructuredOutputsParams, schema: Schema, usual: Layout) -> str:
    """The rule `answer`, in the `usual` layout unless the request has its own."""
    layout = _ONE_LINE if structure.disable_any_whitespace else usual
    if (pattern := structure.whitespace_pattern) is not None:
        layout = {"whitespace_pattern": pattern} if pattern else {"whitespace_flexible": False}
    return f"answer: {schema.rule(layout)}"


def tool_grammar(
    tools: ToolSettings, arguments: Mapping[str, Arguments], form: ToolFormat, answer_rule: str | None, layout: Layout
) -> str:
    """Under `auto` the calls are instead of `answer_rule`, if there is one, or else may follow any text."""
    opening = literal(form.opening)
    if tools.choice != "auto":
        rules = [f'start: " "? {opening} calls']
    elif answer_rule:
        rules = [f'start: " "? ({opening} calls | answer)', answer_rule]
    else:
        rules = ["start: TEXT | opened calls", f"opened[lazy]: TEXT {opening}", r"TEXT: /(.|\n)*/"]
    rules.append(f"calls: call ({literal(form.separator)} {opening} call)*" if tools.parallel else "calls: call")
    before, after, end = call_frame(form)
    either = " | ".join(f"{literal(before + name + after)} arguments_{index}" for index, name in enumerate(arguments))
    rules.append(f"call: ({either}) {literal(end + form.closing)}")
    rules += [rule for index, own in enumerate(arguments.values()) for rule in own.rules(f"arguments_{index}", layout)]
    return "\n".join(rules)


def any_order(name: str, members: Sequence[str], num_required: int, more: str | None, separator: str = "") -> list[str]:
    """The rule `name`, and those that it uses: each member at most once, and `more` any number of times.

    The required members are listed first. Too many to keep track of come in the order given.
    """
    rest, nothing = f"{name}_rest", [] if num_required else ['""']
    if 0 < len(members) <= _MOST_UNORDERED:
        firsts = [f"{member} {rest}::{1 << bit:#x}" for bit, member in enumerate(members)]
        nexts = [f"{separator} {one} {rest}::set_bit({bit}) %if bit_clear({bit})" for bit, one in enumerate(members)]
        if more:
            firsts.append(f"{more} {rest}::0x0")
            nexts.append(f"{separator} {more} {rest}::_")
        nexts.append(f'"" %if is_ones([0:{num_required}])' if num_required else '""')
        return [f"{name}: {' | '.join(firsts + nothing)}", f"{rest}::_: " + "\n    | ".join(nexts)]
    rules = [
        f"{rest}_{index}: ({separator} {member}){'?' * (index >= num_required)} {rest}_{index + 1}"
        for index, member in enumerate(members)
    ]
    rules.append(f"{rest}_{len(members)}: " + (f"({separator} {more})*" if more else '""'))
    firsts = [f"{member} {rest}_{index + 1}" for index, member in enumerate(members[: 1 if num_required else None])]
    firsts += [f"{more} {rest}_{len(members)}"] if more and not num_required else []
    return [f"{name}: {' | '.join(firsts + nothing)}", *rules]


def other_key(pattern: str, listed: Iterable[str]) -> str:
    return f"(/{pattern}/{''.join(f' & ~{literal(key)}' for key in listed)})"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
