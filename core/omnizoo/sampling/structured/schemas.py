"""As much of a JSON schema as a grammar can enforce, for schemas that are not strict."""

import json
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from llguidance import LLMatcher

_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_SUBSCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
# llguidance's lenience passes over keywords that it lacks, but not these with values that it cannot take.
_BOUNDS = {
    "pattern": "string",
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"), "number"),
}


class Schema(NamedTuple):
    body: Mapping[str, Any]
    unenforced: tuple[str, ...] = ()
    """What is passed over, in llguidance's words or ours."""

    def rule(self, layout: Mapping[str, Any]) -> str:
        """In Lark. The schema's own `x-guidance` is replaced, for it could ask to have keywords ignored."""
        lenience = {"lenient": True, "coerce_one_of": True} if self.unenforced else {}
        return f"%json {json.dumps({**self.body, 'x-guidance': {**layout, **lenience}})}"

    def only(self, value: Any) -> "Schema":
        return self._replace(body={**self.body, "const": value})

    def rules(self, name: str, layout: Mapping[str, Any]) -> list[str]:
        return [f"{name}: {self.rule(layout)}"]


class UnenforceableError(Exception):
    """With llguidance's reason."""


@lru_cache(maxsize=256)
def enforceable(schema_json: str, strict: bool, by_property: bool = False) -> Schema:
    """`by_property`: a broken schema keeps its sound properties, for calls whose text does not show the types."""
    whole = Schema(json.loads(schema_json))
    failed, reasons = _validate(whole)
    if not failed:
        return whole
    if strict:
        raise UnenforceableError(reasons[0])
    dropped: list[str] = []

    def without_unenforceable(schema: dict[str, Any]) -> dict[str, Any]:
        for key, kind in _BOUNDS.items():
            if key in schema and _validate(Schema({"type": kind, key: schema[key]}))[0]:
                dropped.append(f"{key} {schema.pop(key)!r}")
        return schema

    body = each_subschema(whole.body, without_unenforceable)
    failed, remaining = _validate(Schema(body, tuple(reasons)))
    if failed and by_property:
        return Schema(_sound_properties(body), (*dropped, *remaining[:1], "only what is sound in it is enforced"))
    if failed:
        return Schema(
            {"type": "object"} if body.get("type") == "object" else {}, (*remaining[:1], "only JSON is enforced")
        )
    return Schema(body, (*dropped, *remaining))


def _sound_properties(body: Mapping[str, Any]) -> dict[str, Any]:
    """Each other property keeps its type at most."""
    whole = {"type": "object", **{key: body[key] for key in ("$defs", "definitions") if key in body}}

    def sound(own: Any) -> Any:
        choices = own, {"type": own.get("type") if isinstance(own, dict) else None}
        trials = ((each, Schema({**whole, "properties": {"it": each}}, ("lenient",))) for each in choices)
        return next((each for each, trial in trials if not _validate(trial)[0]), True)

    listed = body["properties"] if isinstance(body.get("properties"), dict) else {}
    return {**whole, "properties": {name: sound(own) for name, own in listed.items()}, "additionalProperties": True}


def closed(schema: Mapping[str, Any]) -> Mapping[str, Any]:
    """With no further properties in the objects that list theirs and say nothing of others."""
    changed: Mapping[str, Any] = each_subschema(
        schema, lambda own: {"additionalProperties": False, **own} if "properties" in own else own
    )
    return changed


def grammar_faults(grammar: str) -> tuple[bool, list[str]]:
    """Whether it is refused, and the reasons or else the warnings."""
    return LLMatcher.validate_grammar_with_warnings(LLMatcher.grammar_from_lark(grammar))


def _validate(schema: Schema) -> tuple[bool, list[str]]:
    return grammar_faults(f"start: {schema.rule({})}")


def each_subschema(schema: Any, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
    if isinstance(schema, list):
        return [each_subschema(entry, change) for entry in schema]
    if not isinstance(schema, dict):
        return schema
    copy = dict(schema)
    for key, value in schema.items():
        if key in _SUBSCHEMAS:
            copy[key] = each_subschema(value, change)
        elif key in _SCHEMA_MAPS and isinstance(value, dict):
            copy[key] = {name: each_subschema(entry, change) for name, entry in value.items()}
    return change(copy)
