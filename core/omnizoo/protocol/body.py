"""The base of every request's body, which words pydantic's findings for a client."""

import difflib
from typing import Any, Self

from pydantic import BaseModel, Field, ValidationError, ValidationInfo, field_validator, model_validator
from pydantic_core import PydanticCustomError

from omnizoo.fields import shown
from omnizoo.protocol.errors import RequestError

_MOST_FIELDS = 128
_NO_SUCH_SETTING = "a request has no such setting"


def only(*harmless: Any, because: str = _NO_SUCH_SETTING) -> Any:
    """A known field that cannot be honoured. It is accepted at these values, which ask for nothing."""
    return Field(None, description=because, json_schema_extra={"enum": [None, *harmless]})


class Body(BaseModel, strict=True, extra="allow"):
    """A JSON object, in which null counts as absent."""

    @classmethod
    def read(cls, given: Any, within: str = "") -> Self:
        """Raises `RequestError`. `within` is the field that holds `given`, unless that is a whole body."""
        try:
            return cls.model_validate(given)
        except ValidationError as errors:
            error = errors.errors()[0]
        path = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:100]}" for step in error["loc"])
        param, value = (within + path).removeprefix("."), shown(error["input"])
        if error["type"] in ("value_error", "extra_forbidden"):
            reason = error.get("ctx", {}).get("error", _NO_SUCH_SETTING)
            raise RequestError(f"{param}={value} is not supported: {reason}. Leave it out.", param)
        if error["type"] == "missing":
            raise RequestError(f"{param} is required.", param)
        demand = error["msg"].replace("Input should", "must")
        raise RequestError(f"{param or 'The body'} {demand}, not {value}.", param or None)

    def warnings(self, prefix: str = "") -> list[str]:
        """One for each unknown field, at any depth."""
        found, known = [], type(self).model_fields
        for name in (name[:100] for name in self.model_extra or ()):
            advice = "".join(f" Did you mean {near!r}?" for near in difflib.get_close_matches(name, known, n=1))
            found.append(f"The field {prefix + name!r} is unknown, and was ignored.{advice}")
        for name, value in self:
            found += value.warnings(f"{prefix}{name}.") if isinstance(value, Body) else []
        return found

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: Any) -> dict[str, Any]:
        if not isinstance(given, dict) or len(given) > _MOST_FIELDS:
            raise PydanticCustomError("object_type", "must be a JSON object of at most {n} fields", {"n": _MOST_FIELDS})
        # pydantic would refuse the whole for a lone surrogate in a name.
        return {name.encode(errors="replace").decode(): value for name, value in given.items() if value is not None}

    @field_validator("*")
    @classmethod
    def _hold_to_only(cls, value: Any, info: ValidationInfo) -> Any:
        field = cls.model_fields[str(info.field_name)]
        schema: Any = field.json_schema_extra
        if schema and value not in schema["enum"]:
            raise ValueError(field.description)
        return value
