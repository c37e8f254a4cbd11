"""A tool's JSON schema taken apart into parameters, for calls that are not JSON."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple
from urllib.parse import unquote

from omnizoo.sampling.structured.schemas import Schema, each_subschema

_TYPES = {"string": str, "number": int | float, "boolean": bool, "null": type(None), "array": list, "object": dict}
_COMBINERS = ("$ref", "allOf", "anyOf", "oneOf")
_ACROSS_MEMBERS = ("patternProperties", "minProperties", "maxProperties", "enum", "const")
_FEW_VALUES: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}
_MOST_STEPS = 4096
"""Of taking one schema apart, since unions within `allOf` multiply and references may go in circles."""


class Branch(NamedTuple):
    """The values of one type that fit each of `schemas`."""

    type: str
    schemas: tuple[Mapping[str, Any], ...]

    @property
    def values(self) -> list[Any] | None:
        """None unless they are listed, or few."""
        lists = [[s["const"]] if "const" in s else s["enum"] for s in self.schemas if s.keys() & {"const", "enum"}]
        if not lists:
            return _FEW_VALUES.get(self.type)
        return [v for v in lists[0] if isinstance(v, _TYPES[self.type]) and all(v in other for other in lists)]


class Value(NamedTuple):
    strings: list[Branch]
    json: Schema | None
    """Whatever else it may be."""
    types: set[str]
    """Of the latter."""
    constants: dict[str, str]
    """Those of true, false and null among the latter, by JSON's spelling and by Python's."""


class Members(NamedTuple):
    """The schemas of an object's members."""

    listed: dict[str, Any]
    """The required ones first."""
    required: list[str]
    others: Any


class Parameters(NamedTuple):
    listed: dict[str, Value]
    required: list[str]
    others: Value | None
    """Of any other name."""
    unenforced: list[str]


def parameters_of(schema: Schema) -> Parameters:
    """Of a choice among sets of parameters, each parameter may be what any set allows."""
    splitter = Splitter(schema)
    sets = [splitter.members(branch.schemas) for branch in splitter.branches(schema.body) if branch.type == "object"]
    if len(sets) != 1:
        splitter.unenforced.append("a choice among sets of parameters")
    sets = sets or [splitter.members(())]

    def value(choices: list[Any]) -> Value | None:
        return splitter.value(choices[0] if len(choices) == 1 else {"anyOf": choices})

    required = [name for name in sets[0].required if all(name in other.required for other in sets)]
    names = dict.fromkeys([*required, *(name for each in sets for name in each.listed)])
    values = {name: value([each.listed[name] for each in sets if name in each.listed]) for name in names}
    listed = {name: found for name, found in values.items() if found}
    others = value([each.others for each in sets])
    return Parameters(listed, [name for name in required if name in listed], others, splitter.unenforced)


def all_of(schemas: Iterable[Any]) -> Any:
    distinct = [*{json.dumps(schema): schema for schema in schemas if schema is not True}.values()] or [True]
    return distinct[0] if len(distinct) == 1 else {"allOf": distinct}


class Splitter:
    def __init__(self, whole: Schema) -> None:
        self.unenforced: list[str] = []
        self._whole = whole
        self._steps_left = _MOST_STEPS

    def members(self, parts: Sequence[Mapping[str, Any]]) -> Members:
        """Of an object that fits each of `parts`. Unlisted ones are allowed only if it says so, or lists none."""
        self.unenforced += [key for part in parts for key in _ACROSS_MEMBERS if key in part]

        def own(name: str | None) -> Any:
            return all_of(
                part.get("properties", {}).get(name, part.get("additionalProperties", True)) for part in parts
            )

        required = list(dict.fromkeys(name for part in parts for name in part.get("required", ())))
        names = [*required, *(name for part in parts for name in part.get("properties", ()))]
        said = {key for part in parts for key in part}
        is_open = "additionalProperties" in said or "properties" not in said
        return Members({name: own(name) for name in names}, required, own(None) if is_open else False)

    def value(self, schema: Any) -> Value | None:
        """None if nothing fits."""
        branches = self.branches(schema)
        strings = [branch for branch in branches if branch.type == "string"]
        others = [branch for branch in branches if branch.type != "string"]
        if strings:
            schema = {"anyOf": [{"allOf": [{"type": other.type}, *other.schemas]} for other in others]}
        few = [value for other in others if other.type in _FEW_VALUES for value in other.values or ()]
        constants = {spell(value): json.dumps(value) for value in few for spell in (json.dumps, str)}
        types = {other.type for other in others}
        return Value(strings, self._standalone(schema) if others else None, types, constants) if branches else None

    def branches(self, schema: Any) -> list[Branch]:
        self._steps_left = _MOST_STEPS
        try:
            return self._split(schema)
        except RecursionError:
            self.unenforced.append("unions or references without end")
            return [Branch(name, ()) for name in _TYPES]

    def _split(self, schema: Any) -> list[Branch]:
        if isinstance(schema, bool):
            return [Branch(name, ()) for name in _TYPES if schema]
        own = {key: value for key, value in schema.items() if key not in _COMBINERS}
        named = own.get("type", [*_TYPES])
        names = {"number" if name == "integer" else name for name in ([named] if isinstance(named, str) else named)}
        branches = [Branch(name, (own,)) for name in _TYPES if name in names]
        for choices in self._unions(schema):
            others = [branch for choice in choices for branch in self._split(choice)]
            self._steps_left -= 1 + len(branches) * len(others)
            if self._steps_left < 0:
                raise RecursionError
            branches = [Branch(a.type, a.schemas + b.schemas) for a in branches for b in others if a.type == b.type]
        return [branch for branch in branches if branch.values != []]

    def _unions(self, schema: Mapping[str, Any]) -> Iterator[list[Any]]:
        """A value must fit one schema from each."""
        yield from ([each] for each in schema.get("allOf", ()))
        yield from (schema[key] for key in ("anyOf", "oneOf") if key in schema)
        if "$ref" in schema:
            try:
                yield [reduce(_step, re.findall("/([^/]*)", _pointer(schema["$ref"])), self._whole.body)]
            except (LookupError, TypeError, ValueError):
                self.unenforced.append(f"$ref {schema['$ref']!r}")

    def _standalone(self, schema: Any) -> Schema:
        """With the whole schema inside it, if it refers to that."""

        def moved(own: dict[str, Any]) -> dict[str, Any]:
            own.pop("$id", None)
            target = str(own.get("$ref"))
            return {**own, "$ref": f"#/$defs/whole{target[1:]}"} if re.match("#(/|$)", target) else own

        if '"$ref"' in json.dumps(schema):
            schema = {**each_subschema(schema, moved), "$defs": {"whole": each_subschema(self._whole.body, moved)}}
        return self._whole._replace(body=schema)


def _pointer(reference: str) -> str:
    if not re.match("#(/|$)", reference):
        raise ValueError(reference)
    return unquote(reference[1:])


def _step(schema: Any, key: str) -> Any:
    return schema[int(key) if isinstance(schema, list) else key.replace("~1", "/").replace("~0", "~")]
