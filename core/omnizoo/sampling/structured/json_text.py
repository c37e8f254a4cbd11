"""Following JSON as it is written, for what its grammar cannot know: a number's length, and where a prefill begins."""

import re

_MOST_DIGITS = 20
"""Enough for any 64-bit integer or double. A model that has lost its way would go on until the token limit."""
_MOST_EXPONENT_DIGITS = 2  # so that no number reads as infinity
_BRACKET_OR_STRING = re.compile(r'[\[\]{}]|"(?:[^"\\]|\\.)*+"?', re.DOTALL)


class DigitCounter:
    def __init__(self) -> None:
        self.room: int | None = None
        """How many more digits the current number may have. None outside a number."""
        self._in_string = self._is_escaped = False

    def add(self, text: str) -> None:
        for character in text:
            if self._in_string:
                self._in_string = self._is_escaped or character != '"'
                self._is_escaped = not self._is_escaped and character == "\\"
            elif character.isdigit():
                self.room = (_MOST_DIGITS if self.room is None else self.room) - 1
            elif character in "eE" and self.room is not None:
                self.room = _MOST_EXPONENT_DIGITS
            elif character not in ".+-":
                self.room, self._in_string = None, character == '"'


def unfinished_json(text: str, brackets: str) -> str | None:
    """The value that a text ends within, which opens with one of `brackets`. Words and whole values may come first."""
    position = 0
    while brackets and (opening := re.compile(f"[{re.escape(brackets)}]").search(text, position)):
        depth = 0
        for match in _BRACKET_OR_STRING.finditer(text, opening.start()):
            depth += (match[0] in "[{") - (match[0] in "]}")
            if not depth:
                position = match.end()
                break
        else:
            return text[opening.start() :]
    return None
