"""Strings without escapes, which a mark ends: what a schema asks of one, as terminals of a grammar."""

import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from llguidance import regex_to_lark

from omnizoo.sampling.structured.lark import literal
from omnizoo.sampling.structured.parameters import Branch
from omnizoo.sampling.structured.schemas import grammar_faults

_ANY = "(?s:.*)"
_DATE = r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31|02-29)"
_TIME = r"([01]\d|2[0-3])(:[0-5]\d){2}(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": r"[\da-fA-F]{8}(-[\da-fA-F]{4}){3}-[\da-fA-F]{12}",
    "email": r"[\w%+-]+(\.[\w%+-]+)*@[a-zA-Z\d-]+(\.[a-zA-Z\d-]+)+",
    "uri": r"[a-zA-Z][a-zA-Z\d+.-]*:[\w.~:/?#\[\]@!$&'()*+,;=%-]*",
}
_PATTERN_PART = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*+\]|\(\?:|.", re.DOTALL)
_FLAGS = re.compile(r"\(\?[is]+\)")


def string_terms(branch: Branch, ending: str, unenforced: list[str]) -> list[str]:
    """The terminals that the string must all match. What they leave out is added to `unenforced`."""
    terms = [f"({' | '.join(map(literal, values))})"] if (values := branch.values) else []
    unenforced += [f"{text!r}, which holds the closing tag" for text in values or () if ending in text]
    return terms + [f"/{pattern}/" for schema in branch.schemas for pattern in _patterns(schema, unenforced)]


@cache
def text_without(ending: str, *, is_begun: bool = False) -> str:
    """A terminal for text that does not hold `ending`, whose first character may stand just before it (`is_begun`).

    Beside a long maxLength, llguidance's own `~` runs into its limits.
    """
    first, *rest = (f"\\x{{{ord(sign):x}}}" for sign in ending[0] + ending[1:].partition(ending[0])[0])
    going_on = ""  # after `first`, and up to the next
    for sign in reversed(rest):
        going_on = f"([^{first}{sign}][^{first}]*{going_on and f'|{sign}{going_on}'})?"
    return f"/{going_on if is_begun else f'[^{first}]*'}({first}{going_on})*/" if rest else f"/[^{first}]*/"


def _patterns(schema: Mapping[str, Any], unenforced: list[str]) -> Iterator[str]:
    if schema.keys() & {"minLength", "maxLength"}:
        most = int(schema["maxLength"]) if "maxLength" in schema else ""
        yield f"(?s:.{{{int(schema.get('minLength', 0))},{most}}})"
    for keyword, find in ("format", _FORMATS.get), ("pattern", _whole_match):
        if keyword in schema:
            pattern = regex_to_lark(find(schema[keyword]) or "", "dw")
            if pattern and not grammar_faults(f"start: /{pattern}/")[0]:
                yield pattern
            else:
                unenforced.append(f"{keyword} {schema[keyword]!r} of a string that is not JSON")


def _whole_match(pattern: str) -> str | None:
    """Each alternative of a schema's pattern is searched for, unless it is anchored. None for an anchor elsewhere."""
    flags = found[0] if (found := _FLAGS.match(pattern)) else ""
    whole = []
    for parts in _alternatives(_PATTERN_PART.findall(pattern[len(flags) :])):
        at_start, at_end = parts[:1] in (["^"], [r"\A"]), parts[-1:] in (["$"], [r"\z"])
        inner = parts[at_start : len(parts) - at_end]
        if {"^", "$", r"\A", r"\z"} & {*inner}:
            return None
        whole.append(f"{_ANY * (not at_start)}(?:{''.join(inner)}){_ANY * (not at_end)}")
    return f"(?:{flags}{'|'.join(whole)})"


def _alternatives(parts: list[str]) -> Iterator[list[str]]:
    """An alternative that is one plain group stands for those within it."""
    start, depth, outermost = 0, 0, 0
    for index, part in enumerate([*parts, "|"]):
        if part == "|" and not depth:
            own = parts[start:index]
            is_group = outermost == 1 and len(own) > 1 and own[-1] == ")" and own[1] != "?"
            yield from _alternatives(own[1:-1]) if is_group else [own]
            start, outermost = index + 1, 0
        else:
            outermost += not depth
            depth += (part in ("(", "(?:")) - (part == ")")
