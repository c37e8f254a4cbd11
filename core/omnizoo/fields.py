"""Dataclasses that check their own fields: the one definition behind processor, sampling and engine options.

pydantic would add a tenth of a second or more to every start, and as much code to take NumPy's numbers but no booleans.
"""

import dataclasses
import difflib
import math
import numbers
import reprlib
import types
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any, Literal, Self, TypeVar, Union, get_args, get_origin, get_type_hints

from omnizoo.types import InputError

T = TypeVar("T")


def option(
    default: T,
    help: str = "",
    *,
    minimum: float | None = None,
    above: float | None = None,
    maximum: float | None = None,
    per_item: bool = False,
) -> T:
    """A field with a description and a range. A `per_item` processor option also takes a list, one value an item."""
    metadata = {"help": help, "minimum": minimum, "above": above, "maximum": maximum, "per_item": per_item}
    return dataclasses.field(default=default, metadata=metadata)


def unknown_name(what: str, name: object, valid: Iterable[str]) -> InputError:
    """The error for a misspelt name: the nearest valid one, and all of them where they are few."""
    choices, text = sorted(valid), name if isinstance(name, str) else shown(name)
    message = f"Unknown {what} {repr(name[:200]) if isinstance(name, str) else text}."
    nearest = difflib.get_close_matches(text[:200], choices, n=1)
    if nearest:
        message += f" Did you mean {nearest[0]!r}?"
    if not choices:
        message += " There are none here."
    elif len(choices) <= 16 or not nearest:
        message += f" Valid: {', '.join(choices)}."
    return InputError(message)


def refuse_unknown(what: str, names: Iterable[object], valid: Iterable[str]) -> None:
    choices = set(valid)
    for name in names:
        if not isinstance(name, str) or name not in choices:
            raise unknown_name(what, name, choices)


def require_mapping(what: str, value: object) -> Mapping[str, Any]:
    """`value` if it is a dict, and an empty one for None."""
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise InputError(f"{what} must be a dict, not {shown(value)}.")
    if not all(isinstance(key, str) for key in value):
        raise InputError(f"{what} must have strings as keys, unlike {reprlib.repr(value)}.")
    return value


@dataclasses.dataclass(frozen=True)
class _Unfit:
    expected: str


class Checked:
    """Base of dataclasses that refuse unknown keywords, wrong types and values out of range, with `InputError`."""

    def __new__(cls, *_: Any, **keywords: Any) -> Self:
        refuse_unknown("option", keywords, fields_of(cls))
        return super().__new__(cls)

    def __post_init__(self) -> None:
        hints = hints_of(type(self))
        for name, field in fields_of(type(self)).items():
            value = checked(name, getattr(self, name), hints[name])
            if isinstance(value, int | float):
                _check_range(name, value, field.metadata)
            object.__setattr__(self, name, value)


def checked(name: str, given: Any, hint: Any) -> Any:
    """`given` as the plain Python type that `hint` names."""
    if isinstance(value := _convert(given, hint), _Unfit):
        raise InputError(f"{name} must be {value.expected}, not {shown(given)}.")
    return value


def shown(value: Any) -> str:
    """A short `repr`. Python refuses to write an integer of thousands of digits."""
    try:
        return reprlib.repr(value)
    except ValueError:
        return "a number of thousands of digits"


def fields_of(cls: Any) -> dict[str, dataclasses.Field[Any]]:
    return {field.name: field for field in dataclasses.fields(cls)}


hints_of: Callable[[Any], dict[str, Any]] = cache(get_type_hints)


def _convert(value: Any, hint: Any) -> Any:
    """`value` as the plain Python type that `hint` names (NumPy's 3 and 3.0 are 3), or `_Unfit`."""
    if hint is Any or (type(value) is hint and hint in (bool, str)):
        return value
    origin, arguments = get_origin(hint), get_args(hint)
    if value is None and types.NoneType in arguments and origin in (Union, types.UnionType):
        return None  # as most options are, of every request
    if origin in (Union, types.UnionType):
        attempts = [_convert(value, choice) for choice in arguments]
        fitting = [attempt for attempt in attempts if not isinstance(attempt, _Unfit)]
        return fitting[0] if fitting else _Unfit(" or ".join(attempt.expected for attempt in attempts))
    if origin is Literal:
        fits = isinstance(value, str | int) and value in arguments
        return value if fits else _Unfit(" or ".join(map(repr, arguments)))
    if origin is list:
        items = [_convert(item, arguments[0]) for item in value] if isinstance(value, list | tuple | set) else None
        if items is None or any(isinstance(item, _Unfit) for item in items):
            return _Unfit(f"a list of {arguments[0].__name__}")
        return items
    if origin is dict:
        return dict(value) if isinstance(value, Mapping) else _Unfit("a dict")
    if hint in (int, float):
        return _convert_number(value, hint)
    names = {bool: "true or false", str: "a string", types.NoneType: "None"}
    return value if isinstance(value, origin or hint) else _Unfit(names.get(hint) or f"a {hint.__name__}")


def _convert_number(value: Any, hint: type) -> Any:
    try:
        finite = isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)
    except OverflowError:
        finite = False
    if hint is float:
        return float(value) if finite else _Unfit("a number")
    if not finite or value != int(value):
        return _Unfit("an integer of ordinary size" if type(value) is int else "an integer")
    return value if isinstance(value, int) else int(value)


def _check_range(name: str, value: float, metadata: Mapping[str, Any]) -> None:
    if (minimum := metadata.get("minimum")) is not None and value < minimum:
        raise InputError(f"{name} must be at least {minimum}, not {value}.")
    if (above := metadata.get("above")) is not None and value <= above:
        raise InputError(f"{name} must be above {above}, not {value}.")
    if (maximum := metadata.get("maximum")) is not None and value > maximum:
        raise InputError(f"{name} must be at most {maximum}, not {value}.")
