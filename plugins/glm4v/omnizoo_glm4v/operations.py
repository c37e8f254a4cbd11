"""CogAgent's operations. They look like Python calls, but pad numbers with zeros and leave quotes unescaped."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from omnizoo.plugin import InputError

_REQUIRED: dict[str, dict[str, type]] = {
    **{name: {"box": tuple} for name in ("CLICK", "DOUBLE_CLICK", "RIGHT_CLICK", "HOVER")},
    **{f"SCROLL_{way}": {"box": tuple, "step_count": int} for way in ("UP", "DOWN", "LEFT", "RIGHT")},
    **{f"KEY_{motion}": {"key": str} for motion in ("PRESS", "DOWN", "UP")},
    "TYPE": {"box": tuple, "text": str},
    "GESTURE": {"actions": list},
    "LAUNCH": {"app": str, "url": str},
    "QUOTE_TEXT": {"box": tuple, "output": str},
    "QUOTE_CLIPBOARD": {"output": str},
    "LLM": {"prompt": str, "output": str},
}
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "\\": "\\", "'": "'", '"': '"'}
_CORNERS = ",".join([r"\s*(\d{1,4})\s*"] * 4)


class Box(NamedTuple):
    """In the screenshot's pixels, from its top left corner."""

    left: int
    top: int
    right: int
    bottom: int

    @property
    def center(self) -> tuple[int, int]:
        """The point to act on."""
        return (self.left + self.right) // 2, (self.top + self.bottom) // 2


@dataclass(frozen=True, kw_only=True)
class Operation:
    name: str
    arguments: Mapping[str, Any]
    """Strings, integers, booleans, a `Box`, or a list of operations."""
    source: str
    """As the model wrote it."""

    @property
    def box(self) -> Box | None:
        box = self.arguments.get("box")
        return box if isinstance(box, Box) else None


def parse_operation(text: str, size: tuple[int, int]) -> Operation:
    """Read `NAME(key=value, ...)`, for a screenshot of this width and height."""
    reader = _Reader(text.strip(), size)
    operation = reader.call(nested=False)
    reader.expect("$", "the end")
    return operation


class _Reader:
    def __init__(self, text: str, size: tuple[int, int]) -> None:
        self._text = text
        self._size = size
        self._cursor = 0

    def call(self, *, nested: bool) -> Operation:
        start = self._cursor
        name = self.expect(r"([A-Z][A-Z_]*)\s*\(", "an operation's name")[1]
        arguments: dict[str, Any] = {}
        while not self._take(r"\)"):
            key = self.expect(r"(\w+)\s*=", "a keyword or a closing bracket")[1]
            if key in arguments:
                self._refuse(f"it gives {key} twice")
            arguments[key] = self._value(nested)
            self.expect(r",|(?=\))", "a comma or a closing bracket")
        for key, kind in _REQUIRED.get(name, {}).items():
            if not isinstance(arguments.get(key), kind):
                self._refuse(f"{name} needs a valid {key}")
        return Operation(name=name, arguments=arguments, source=self._text[start : self._cursor].strip())

    def expect(self, pattern: str, description: str) -> re.Match[str]:
        return self._take(pattern) or self._refuse(f"expected {description} at character {self._cursor}")

    def _value(self, nested: bool) -> Any:
        # A quote ends its string only where the next keyword or the end of the call follows.
        call_end = r"\)\s*[,\]]" if nested else r"\)$"
        if match := self._take(rf"""(['"])((?:\\.|[^\\])*?)\1(?=\s*(?:,\s*\w+\s*=|(?:,\s*)?{call_end}))"""):
            return re.sub(r"\\(.)", lambda escape: _ESCAPES.get(escape[1], escape[0]), match[2])
        if match := self._take(r"-?\d{1,18}"):
            return int(match[0])
        if match := self._take("(True)|False"):
            return bool(match[1])
        if match := self._take(rf"\[\s*\[{_CORNERS}\]\s*\]") or self._take(rf"\[{_CORNERS}\]"):
            return self._box([int(number) for number in match.groups()])
        if nested or not self._take(r"\["):
            self._refuse(f"expected a value at character {self._cursor}")
        calls = []
        while not self._take(r"\]"):
            calls.append(self.call(nested=True))
            self.expect(r",|(?=\])", "a comma or the end of the list")
        return calls

    def _box(self, thousandths: list[int]) -> Box:
        if max(thousandths) > 999:
            self._refuse("a box's numbers run from 0 to 999")
        return Box(*(int(number / 1000 * side) for number, side in zip(thousandths, [*self._size] * 2, strict=True)))

    def _take(self, pattern: str) -> re.Match[str] | None:
        if match := re.compile(rf"\s*(?:{pattern})").match(self._text, self._cursor):
            self._cursor = match.end()
        return match

    def _refuse(self, reason: str) -> NoReturn:
        raise InputError(
            f"The operation {self._text!r} cannot be read: {reason}. If the answer was cut short, raise max_tokens."
        )
