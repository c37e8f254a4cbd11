"""A JSON object's fields, read by type."""

import difflib
import reprlib
from typing import Any, TypeVar

from omnizoo.protocol.errors import RequestError

T = TypeVar("T")

_MOST_FIELDS = 128
_TYPE_NAMES = {bool: "true or false", int: "an integer", str: "a string", list: "a list", dict: "an object"}


class Fields:
    """A body that remembers which of its fields were read. Null counts as absent."""

    def __init__(self, body: Any, prefix: str = "") -> None:
        if not isinstance(body, dict) or len(body) > _MOST_FIELDS:
            raise RequestError(f"The body must be a JSON object of at most {_MOST_FIELDS} fields.")
        self._values = {name: value for name, value in body.items() if value is not None}
        self._prefix = prefix
        self._known: set[str] = set()

    def any(self, name: str) -> Any:
        self._known.add(name)
        return self._values.get(name)

    def get(self, name: str, kind: type[T]) -> T | None:
        value, param = self.any(name), self._prefix + name
        if value is not None and type(value) is not kind:
            raise RequestError(f"{param} must be {_TYPE_NAMES[kind]}, not {reprlib.repr(value)}.", param)
        return value

    def given(self, **kinds: type) -> dict[str, Any]:
        return {name: value for name, kind in kinds.items() if (value := self.get(name, kind)) is not None}

    def refuse(self, name: str, *harmless: Any, because: str = "a request has no such setting") -> None:
        if (value := self.any(name)) is not None and value not in harmless:
            param = self._prefix + name
            raise RequestError(f"{param}={reprlib.repr(value)} is not supported: {because}. Leave it out.", param)

    def choice(self, name: str, *allowed: str) -> str | None:
        if (value := self.get(name, str)) is not None and value not in allowed:
            param = self._prefix + name
            raise RequestError(f"{param} must be {' or '.join(allowed)}, not {reprlib.repr(value)}.", param)
        return value

    def within(self, name: str) -> "Fields":
        return Fields(self.get(name, dict) or {}, f"{self._prefix}{name}.")

    def refuse_unread(self) -> None:
        for name in self._values:
            if name not in self._known:
                self.refuse(name)

    def warnings(self) -> list[str]:
        found = []
        for name in (name[:100] for name in self._values if name not in self._known):
            advice = "".join(f" Did you mean {near!r}?" for near in difflib.get_close_matches(name, self._known, n=1))
            found.append(f"The field {self._prefix + name!r} is unknown, and was ignored.{advice}")
        return found
