"""The grammar of a call whose arguments are an object with bare keys, and strings between marks of their own."""

import json
from collections.abc import Mapping
from typing import Any

from omnizoo.sampling.structured.lark import Layout, any_order, literal, other_key
from omnizoo.sampling.structured.parameters import Branch, Splitter, all_of
from omnizoo.sampling.structured.schemas import Schema, grammar_faults
from omnizoo.sampling.structured.strings import string_terms, text_without

_NUMBER_KEYWORDS = ("type", "enum", "const", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_OTHER_KEY = r"[^\s:,{}\[\]<>][^\n:{}<>]{0,127}"
_MOST_VALUES, _MOST_DEPTH = 4096, 48


class QuotedArguments:
    """One tool's arguments. The members of every object come in any order, each at most once."""

    def __init__(self, schema: Schema, quote: str, prefix: str) -> None:
        """The names of its rules start with `prefix`."""
        self._whole, self._quote, self._prefix = schema, quote, prefix
        self._splitter = Splitter(schema)
        self.unenforced = self._splitter.unenforced
        self._rules = [f"{prefix.upper()}_TEXT: {text_without(quote)}"]
        self._names: dict[str, str | None] = {}
        self._root = self._value(schema.body, 0) or self._value({"type": "object"}, 0)

    def rules(self, name: str, layout: Layout) -> list[str]:
        return [f"{name}: {self._root}", *self._rules]

    def _value(self, schema: Any, depth: int) -> str | None:
        """The name of its rule, or None if nothing fits. Each schema has one, so it may refer to itself."""
        if (key := json.dumps(schema)) in self._names:
            return self._names[key]
        if schema is not True and (len(self._names) >= _MOST_VALUES or depth > _MOST_DEPTH):
            self.unenforced.append("parts of so large or deep a schema")
            return self._value(True, depth)
        name = self._names[key] = f"{self._prefix}_{len(self._names)}"
        branches = enumerate(self._splitter.branches(schema))
        if choices := [
            found for index, branch in branches if (found := self._branch(f"{name}_{index}", branch, depth))
        ]:
            self._rules.append(f"{name}: {' | '.join(choices)}")
        else:
            self._names[key] = None
        return self._names[key]

    def _branch(self, name: str, branch: Branch, depth: int) -> str | None:
        if branch.type == "string":
            terms = [*string_terms(branch, self._quote, self.unenforced), f"{self._prefix.upper()}_TEXT"]
            self._rules.append(f"{name.upper()}: {literal(self._quote)} ({' & '.join(terms)}) {literal(self._quote)}")
            return name.upper()
        if branch.type == "number":
            return self._number(name, branch)
        if values := branch.values:
            return " | ".join(map(self._constant, values))
        return self._array(name, branch, depth + 1) if branch.type == "array" else self._object(name, branch, depth + 1)

    def _number(self, name: str, branch: Branch) -> str | None:
        """Numbers are JSON's."""
        bounds = [{key: own[key] for key in _NUMBER_KEYWORDS if key in own} for own in branch.schemas]
        rule = self._whole._replace(body={"allOf": [{"type": "number"}, *bounds]}).rule({"whitespace_flexible": False})
        if grammar_faults(f"start: {rule}")[0]:
            return None
        self._rules.append(f"{name}: {rule}")
        return name

    def _constant(self, value: Any) -> str:
        """In the lexemes of any other value, since the lexer would prefer a longer one and not go back."""
        if isinstance(value, list):
            return '"[" ' + ' "," '.join(map(self._constant, value)) + ' "]"'
        if isinstance(value, dict):
            members = (f"{literal(key + ':')} {self._constant(value[key])}" for key in sorted(value, key=str.lower))
            return '"{" ' + ' "," '.join(members) + ' "}"'
        if isinstance(value, str):
            return literal(self._quote + value + self._quote)
        return f"({' | '.join(map(literal, ['null', 'None'] if value is None else [json.dumps(value)]))})"

    def _array(self, name: str, branch: Branch, depth: int) -> str | None:
        parts = [_items(own) for own in branch.schemas]
        length = max([1, *(len(first) for first, _ in parts)])
        *items, further = (
            self._value(all_of(first[index] if index < len(first) else rest for first, rest in parts), depth)
            for index in range(length + 1)
        )
        least = int(max([0, *(own.get("minItems", 0) for own in branch.schemas)]))
        limits = [int(own["maxItems"]) for own in branch.schemas if "maxItems" in own]
        most = min(limits + [index for index, item in enumerate([*items, further]) if item is None], default=None)
        if most is not None and most < least:
            return None
        tail = ""
        if most is None or most > length:
            tail = f'("," {further}){{{max(least - length, 0)},{"" if most is None else most - length}}}'
        for index, item in reversed([*enumerate(items[:most])]):
            comma = '"," ' if index else ""
            self._rules.append(f"{name}_{index}: {comma}{item} {tail}")
            tail = f"{name}_{index}{'?' * (index >= least)}"
        return f'"[" {tail} "]"'

    def _object(self, name: str, branch: Branch, depth: int) -> str | None:
        listed, required, others = self._splitter.members(branch.schemas)
        values = {key: value for key, schema in listed.items() if (value := self._value(schema, depth))}
        if not values.keys() >= {*required}:
            return None
        members = [f"{name}_{index}" for index in range(len(values))]
        for member, (key, value) in zip(members, values.items(), strict=True):
            self._rules.append(f"{member}: {literal(key + ':')} {value}")
        if more := self._value(others, depth):
            self._rules.append(f'{name.upper()}: {other_key(_OTHER_KEY, listed)} ":"')
            more = f"{name.upper()} {more}"
        self._rules += any_order(name, members, len(required), more, '","')
        return f'"{{" {name} "}}"'


def _items(schema: Mapping[str, Any]) -> tuple[list[Any], Any]:
    """The schemas of an array's first items, and that of the rest."""
    if isinstance(items := schema.get("items", True), list):  # as older drafts have it
        return items, schema.get("additionalItems", True)
    return schema.get("prefixItems", []), items
