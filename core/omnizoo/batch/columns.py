"""A result as a row: which columns there are, and what stands in them."""

import json
import os
import uuid
from collections.abc import Collection
from pathlib import Path
from typing import Any

from omnizoo.batch.confidence import WHOLE
from omnizoo.batch.records import Assignment, Listening, Question, Result
from omnizoo.batch.text_files import encoding_of
from omnizoo.types import InputError

# The fingerprint comes last, so that a row that has one is whole.
_AFTER_ANSWER = ("prompt_tokens", "completion_tokens", "warnings", "error", "fingerprint")
_MAY_ADD_FIELDS = {"patternProperties", "allOf", "anyOf", "oneOf", "$ref"}


def read_schema(given: str) -> dict[str, Any]:
    """From JSON, or a file of it. Unless it says otherwise, an object is held to the fields that it lists."""
    path = Path(os.path.expanduser(given))
    try:
        schema = json.loads(given if given.lstrip().startswith("{") else path.read_text(encoding_of(path)))
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"--schema must be a JSON schema, or a file that holds one: {error}") from None
    if not isinstance(schema, dict):
        raise InputError('--schema must be a JSON object, such as {"type": "object", "properties": {...}}.')
    if schema.get("properties") and not _MAY_ADD_FIELDS & schema.keys():
        return {"type": "object", "additionalProperties": False, **schema}
    return schema


class Columns:
    def __init__(self, assignment: Assignment, with_reasoning: bool = False, passed: Collection[str] = ()) -> None:
        """`passed` are a manifest's."""
        question = assignment if isinstance(assignment, Question) else Question()
        self._with_vllm_fields = assignment is None
        self._place = ("source", "page") if question.per_page else ("source",)
        self._after_answer = ("reasoning", *_AFTER_ANSWER) if with_reasoning else _AFTER_ANSWER
        ours = {*self._place, *self._after_answer}
        if isinstance(assignment, Listening):
            fields = ["text", "language", "duration", *(["segments"] if assignment.timestamps else [])]
        else:
            fields = _listed_fields(question.schema or {})
        scores: dict[str | None, str] = {field: f"confidence.{field}" for field in fields} or {WHOLE: "confidence"}
        self._scores = scores if question.confidence else {}
        self._fields = _apart(fields, {*ours, *self._scores.values()}, "answer")
        answer = [*(self._fields.values() or ["answer"]), *self._scores.values()]
        self.passed = _apart(passed, {*ours, *answer}, "input")
        self.names = [*self._place, *self.passed.values(), *answer, *self._after_answer]

    def row(self, result: Result) -> dict[str, Any]:
        row = {name: getattr(result, name) for name in self._place}
        row |= {column: result.columns.get(name) for name, column in self.passed.items()}
        answer = {column: (result.answer or {}).get(field) for field, column in self._fields.items()}
        row |= answer or {"answer": result.answer}
        row |= {column: result.confidence.get(field) for field, column in self._scores.items()}
        row |= {name: getattr(result, name) for name in self._after_answer}
        if not self._with_vllm_fields:
            return row
        response = {
            "status_code": result.status_code,
            "request_id": f"batch-{uuid.uuid4().hex}",
            "body": None if result.error else result.body,
        }
        error = result.error and (result.body or result.error)
        return {"id": f"omnizoo-{uuid.uuid4().hex}", "custom_id": result.custom_id, "response": response} | {
            **row,
            "error": error,
        }


def _listed_fields(schema: dict[str, Any]) -> list[str]:
    """None, unless the fields are all that an answer can hold."""
    fields = schema.get("properties")
    closed = schema.get("additionalProperties") is False and not _MAY_ADD_FIELDS & schema.keys()
    return list(fields) if closed and schema.get("type") == "object" and isinstance(fields, dict) else []


def _apart(names: Collection[str], taken: set[str], prefix: str) -> dict[str, str]:
    """A column for each name: itself, or with the prefix where that is taken."""
    columns: dict[str, str] = {}
    for name in names:
        column = name
        while column in taken or column in columns.values() or (column != name and column in names):
            column = f"{prefix}.{column}"
        columns[name] = column
    return columns
