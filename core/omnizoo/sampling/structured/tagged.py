"""The grammar of a call whose arguments stand between tags."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from llguidance import regex_to_lark

from omnizoo.plugin import TaggedParameters
from omnizoo.sampling.structured.lark import Layout, literal
from omnizoo.sampling.structured.parameters import Branch, Parameters, Value
from omnizoo.sampling.structured.schemas import grammar_faults

_ANY = "(?s:.*)"
_MOST_UNORDERED = 64
"""The bits in a rule's parameter, which notes the arguments that have been written."""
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


class TaggedArguments:
    """One tool's arguments, each at most once and in any order."""

    def __init__(self, parameters: Parameters, tags: TaggedParameters) -> None:
        self.parameters = parameters
        self.unenforced = list(parameters.unenforced)
        self._tags = tags
        self._ending = tags.after_value.rstrip() or tags.after_value
        """No string can hold it."""
        self._values = [*parameters.listed.values(), *filter(None, [parameters.others])]
        self._strings = [[self._string(branch) for branch in value.strings] for value in self._values]

    def rules(self, name: str, layout: Layout) -> list[str]:
        """The rule `name`, and those that it uses."""
        tags, (listed, required, others, _) = self._tags, self.parameters
        text, keys = f"{name.upper()}_TEXT", [literal(tags.before_key + key + tags.after_key) for key in listed]
        rules = [f"{text}: /{_without(self._ending)}/"]
        if others:
            taken = "".join(f" & ~{literal(key)}" for key in listed)
            key = rf"{literal(tags.before_key)} (/[^<>\n]{{1,128}}/{taken}) {literal(tags.after_key)}"
            rules, keys = [*rules, f"{name.upper()}_KEY: {key}"], [*keys, f"{name.upper()}_KEY"]
        for index, (key, value, strings) in enumerate(zip(keys, self._values, self._strings, strict=True)):
            rules += self._argument(f"{name}_{index}", key, value, [[*terms, text] for terms in strings], layout)
        arguments, more = [f"{name}_{index}" for index in range(len(listed))], f"{name}_{len(listed)}"
        if not 0 < len(listed) <= _MOST_UNORDERED:  # the required ones first, and then the others in the schema's order
            optional = [f"{argument}?" for argument in arguments[len(required) :]]
            unlisted = f"{more}*" if others else '""'
            return [*rules, f"{name}: {' '.join([*arguments[: len(required)], *optional, unlisted])}"]
        choices = [f'"" %if is_ones([0:{len(required)}])' if required else '""']
        choices += [f"{one} {name}_rest::set_bit({bit}) %if bit_clear({bit})" for bit, one in enumerate(arguments)]
        choices += [f"{more} {name}_rest::_"] if others else []
        return [*rules, f"{name}: {name}_rest::0x0", f"{name}_rest::_: " + "\n    | ".join(choices)]

    def _argument(self, name: str, key: str, value: Value, strings: list[list[str]], layout: Layout) -> list[str]:
        end = literal(self._tags.after_value)
        rules, choices = [], []
        if strings:
            rules.append(f"{name.upper()}: ({' | '.join(map(' & '.join, strings))}) {end}")
            choices.append(name.upper())
        if value.json and all(len(terms) > 1 for terms in strings):  # JSON is among the strings, if those are free
            rules.append(f"{name}_json: {value.json.rule(layout)}")
            # Templates write earlier calls' true, false and null as Python does, and so may the model.
            choices += [f"{choice} {end}" for choice in (f"{name}_json", *(f'"{each}"' for each in value.constants))]
        return [*rules, f"{name}: {key} ({' | '.join(choices)})"]

    def _string(self, branch: Branch) -> list[str]:
        """The terminals that it must all match."""
        terms = [f"({' | '.join(map(literal, values))})"] if (values := branch.values) else []
        self.unenforced += [f"{text!r}, which holds the closing tag" for text in values or () if self._ending in text]
        return terms + [f"/{pattern}/" for schema in branch.schemas for pattern in self._patterns(schema)]

    def _patterns(self, schema: Mapping[str, Any]) -> list[str]:
        patterns = []
        if schema.keys() & {"minLength", "maxLength"}:
            most = int(schema["maxLength"]) if "maxLength" in schema else ""
            patterns.append(f"(?s:.{{{int(schema.get('minLength', 0))},{most}}})")
        for keyword, find in ("format", _FORMATS.get), ("pattern", _whole_match):
            if keyword in schema:
                pattern = regex_to_lark(find(schema[keyword]) or "", "dw")
                if pattern and not grammar_faults(f"start: /{pattern}/")[0]:
                    patterns.append(pattern)
                else:
                    self.unenforced.append(f"{keyword} {schema[keyword]!r} of a string without quotes")
        return patterns


@cache
def _without(ending: str) -> str:
    """Any text that does not hold `ending`. Beside a long maxLength, llguidance's own `~` runs into its limits."""
    first, *rest = (f"\\x{{{ord(sign):x}}}" for sign in ending[0] + ending[1:].partition(ending[0])[0])
    going_on = ""  # after `first`, and up to the next
    for sign in reversed(rest):
        going_on = f"([^{first}{sign}][^{first}]*{going_on and f'|{sign}{going_on}'})?"
    return f"[^{first}]*({first}{going_on})*" if rest else f"[^{first}]*"


def _whole_match(pattern: str) -> str:
    """A schema's pattern is searched for, unless it is anchored."""
    is_anchored = pattern.endswith("$") and (len(pattern[:-1]) - len(pattern[:-1].rstrip("\\"))) % 2 == 0
    inner = (pattern[:-1] if is_anchored else pattern).removeprefix("^")
    return f"{_ANY * (not pattern.startswith('^'))}(?:{inner}){_ANY * (not is_anchored)}"
