"""A result as a row: which columns there are, and what stands in them."""

import json
import os
import uuid
from pathlib import Path
from typing import Any

from omnizoo.batch.records import Assignment, Listening, Result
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
    def __init__(self, assignment: Assignment, with_reasoning: bool = False) -> None:
        self._with_vllm_fields = assignment is None
        self._after_answer = ("reasoning", *_AFTER_ANSWER) if with_reasoning else _AFTER_ANSWER
        if isinstance(assignment, Listening):
            timed = ["segments"] if assignment.timestamps else []
            self._fields = {name: name for name in ("text", "language", "duration", *timed)}
        else:
            schema = assignment.schema if assignment else None
            self._fields = _field_columns(schema or {}, {"source", *self._after_answer})
        self.names = ["source", *(self._fields.values() or ["answer"]), *self._after_answer]

    def row(self, result: Result) -> dict[str, Any]:
        answer = {column: (result.answer or {}).get(field) for field, column in self._fields.items()}
        row = {"source": result.source, **(answer or {"answer": result.answer})}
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


def _field_columns(schema: dict[str, Any], ours: set[str]) -> dict[str, str]:
    """Each field's column. There are none unless the fields are all that an answer can hold."""
    fields = schema.get("properties")
    closed = schema.get("additionalProperties") is False and not _MAY_ADD_FIELDS & schema.keys()
    if not (closed and schema.get("type") == "object" and isinstance(fields, dict)):
        return {}
    columns = {}
    for field in fields:
        column = field
        while column in ours or (column != field and column in fields):
            column = f"answer.{column}"
        columns[field] = column
    return columns
