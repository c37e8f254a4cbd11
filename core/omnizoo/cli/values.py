"""The text of a flag, as a value. Types and ranges are left to the dataclass that receives it."""

import json
import re
from argparse import ArgumentTypeError
from decimal import Decimal
from typing import Any

_MULTIPLIERS = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
_WORDS = {"none": None, "true": True, "false": False}
_DICT_ADVICE = """Write JSON in single quotes, such as '{"image": 2}', or a dotted key, such as --FLAG.image 2"""


def read_value(text: str) -> Any:
    """A number (`4k` is 4000, `4K` is 4096), None, a truth value or JSON, and otherwise the text itself."""
    if scaled := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgKMG])", text):
        return int(Decimal(scaled[1]) * _MULTIPLIERS[scaled[2]])
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    for read in (int, float):
        try:
            return read(text)
        except ValueError:
            pass
    try:
        return json.loads(text)
    except (json.JSONDecodeError, RecursionError) as error:
        if text.lstrip().startswith(("{", "[")):
            raise ArgumentTypeError(f"this is not valid JSON ({error}). {_DICT_ADVICE}") from None
        return text


def read_list(text: str) -> list[Any]:
    """A JSON list, or values between commas."""
    return list(read_value(text)) if text.lstrip().startswith("[") else [read_value(item) for item in text.split(",")]


def read_names(text: str) -> list[Any]:
    return read_list(text) if text.startswith('["') else [text]


def read_dict(text: str) -> dict[str, Any]:
    """A JSON object, or `key=value` between commas."""
    if re.fullmatch(r"\w+=[^,]+(,\s*\w+=[^,]+)*", text):
        pairs = (pair.partition("=") for pair in text.split(","))
        return {key.strip(): read_value(value) for key, _, value in pairs}
    value = read_value(text)
    if not isinstance(value, dict):
        raise ArgumentTypeError(f"{text!r} is not a dict. {_DICT_ADVICE}")
    return value


def nest(dotted_key: str, text: str) -> dict[str, Any]:
    """`a.b` and `1` as `{"a": {"b": 1}}`. A key that ends in `+` takes a list."""
    value: Any = read_list(text) if dotted_key.endswith("+") else read_value(text)
    for key in reversed(dotted_key.removesuffix("+").split(".")):
        value = {key: value}
    return dict(value)


def merge(earlier: Any, later: Any) -> Any:
    """Dicts merge key by key and lists join. Otherwise the later value wins."""
    if isinstance(earlier, dict) and isinstance(later, dict):
        return earlier | {key: merge(earlier.get(key), value) for key, value in later.items()}
    if isinstance(earlier, list) and isinstance(later, list):
        return earlier + later
    return later
