"""Telling an answer's calls to tools from its text, as it grows."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from omnizoo.outputs import ToolCall
from omnizoo.plugin import QuotedParameters, TaggedParameters, ToolFormat
from omnizoo.prompt.tool_text import empty_ending

if TYPE_CHECKING:
    from omnizoo.sampling.structured.parameters import Parameters, Value
    from omnizoo.sampling.structured.schemas import Schema

_SCALAR = r"(?:-?\d[\d.eE+-]*|true|false|null|None)(?=[,\]}])"
_NUMBER_AT_END = re.compile(r"[:,\[]-?\d[\d.eE+-]*\Z")
_LONGEST_NUMBER = 64


class CallReader(ABC):
    """The grammar has seen to it that the calls are well formed, and that nothing follows them."""

    trims_text = True
    """Whether white space between a text and its calls, which templates put there, belongs to neither."""

    def __init__(self, form: ToolFormat, *, after_text: bool) -> None:
        """Without `after_text`, an answer that does not begin with a call has none."""
        self.calls: list[ToolCall] = []
        self.opened = False
        self.held = ""
        """What may be the start of a call."""
        self._form = form
        self._after_text = after_text
        self._watching = True
        self._start = f"(?:{re.escape(form.separator)})?{re.escape(form.opening)}"

    @property
    def is_outside_json(self) -> bool:
        """Whether it is at a part of a call where quotes and digits are only text."""
        return False

    def add(self, new: str) -> str:
        """The text that is now known to be no part of a call."""
        if not self._watching:
            return new
        self.held += new
        text = "" if self.opened else self._take_text()
        while self.opened and (length := self._read()):
            self.held = self.held[length:]
        return text

    @abstractmethod
    def _read(self) -> int:
        """Take in the next part of `held`, and return its length: 0 if it is not yet whole."""

    def _take_text(self) -> str:
        held, opening = self.held, self._form.opening
        starts = range(len(held)) if self._after_text else (0,)
        start = next((start for start in starts if opening.startswith(held[start : start + len(opening)])), len(held))
        self._watching = self._after_text or start == 0
        self.held = held[start:]
        self.opened = self.held.startswith(opening)
        return held[:start]


class JsonCallReader(CallReader):
    trims_text = False

    def __init__(self, form: ToolFormat, *, after_text: bool) -> None:
        super().__init__(form, after_text=after_text)
        # The arguments are read string by string, since one of them may hold the closing marker.
        self._call = re.compile(
            self._start
            + r'\n\{"name": "([^"]+)", "[^"]+": ((?:"(?:[^"\\]|\\.)*+"|[^"])*?)\}\n'
            + re.escape(form.closing)
        )

    def _read(self) -> int:
        if self._form.closing not in self.held or not (match := self._call.match(self.held)):
            return 0
        self.calls.append(ToolCall(match[1], match[2].strip()))
        return match.end()


class TaggedCallReader(CallReader):
    """Reads a name, and then keys and values in turn. Only the schema tells the number 3 from the string."""

    def __init__(
        self,
        form: ToolFormat,
        tags: TaggedParameters,
        tools: Mapping[str, "Parameters"],
        fits: Callable[["Schema", Any], bool],
        *,
        after_text: bool,
    ) -> None:
        super().__init__(form, after_text=after_text)
        self._tags, self._tools, self._fits = tags, tools, fits
        self._ending = tags.end + form.closing
        self._head = re.compile(
            f"{self._start}{re.escape(tags.before_name)}({_any_of(tools)}){re.escape(tags.after_name)}"
            f"(?={_any_of([tags.before_key, self._ending])})"
        )
        self._name = ""
        self._arguments: dict[str, str] = {}
        self._current: tuple[str, Value] | None = None

    @property
    def is_outside_json(self) -> bool:
        return self.opened and (self._current is None or bool(self._current[1].strings))

    def _read(self) -> int:
        if self._current:
            return self._read_value(*self._current)
        if not self._name:
            if match := self._head.match(self.held):
                self._name, self._arguments = match[1], {}
            return match.end() if match else 0
        if self.held.startswith(self._ending):
            pairs = (f"{json.dumps(key, ensure_ascii=False)}: {value}" for key, value in self._arguments.items())
            self.calls.append(ToolCall(self._name, f"{{{', '.join(pairs)}}}"))
            self._name = ""
            return len(self._ending)
        return self._read_key(self._tools[self._name])

    def _read_key(self, tool: "Parameters") -> int:
        before, after = self._tags.before_key, self._tags.after_key
        if not self.held.startswith(before) or not self.held.count(after, len(before)):
            return 0
        key = self.held[len(before) :].partition(after)[0]
        value = tool.listed.get(key) or tool.others
        assert value
        self._current = key, value
        return len(before + key + after)

    def _read_value(self, key: str, value: "Value") -> int:
        ending, end = self._tags.after_value, -1
        if (short := empty_ending(self._tags)) and self.held.startswith(short):
            self._arguments[key], self._current = '""', None
            return len(short)
        while (end := self.held.find(ending, end + 1)) >= 0:
            if written := self._as_json(self.held[:end], value):  # or else the ending stands in a JSON string
                self._arguments[key], self._current = written, None
                return end + len(ending)
        return 0

    def _as_json(self, text: str, value: "Value") -> str | None:
        """Where it could be a string or another value, it is the other, unless the schema lists that string."""
        string = json.dumps(text, ensure_ascii=False) if value.strings else None
        if value.json is None or any(text in (branch.values or ()) for branch in value.strings):
            return string
        if text in value.constants:
            return value.constants[text]
        with suppress(ValueError, RecursionError):
            read = json.loads(text)
            if not string or (text == text.strip() and not isinstance(read, str) and self._fits(value.json, read)):
                return text.strip()
        return string


class QuotedCallReader(CallReader):
    """Rewrites a call as JSON once it is whole. Its text shows the types, so no schema is needed."""

    def __init__(self, form: ToolFormat, syntax: QuotedParameters, *, after_text: bool) -> None:
        super().__init__(form, after_text=after_text)
        self._quote, quote = syntax.quote, re.escape(syntax.quote)
        self._head = re.compile(rf"{self._start}{re.escape(syntax.before_name)}([^{{]+)")
        self._key = re.compile(rf"(.*?):(?={quote}|[\[{{]|{_SCALAR})", re.DOTALL)  # it may hold a colon
        self._part = re.compile(rf"{quote}(.*?){quote}|{_SCALAR}|[\[\]{{}},]", re.DOTALL)

    @property
    def is_outside_json(self) -> bool:
        at_number = _NUMBER_AT_END.search(self.held[-_LONGEST_NUMBER:]) and self.held.count(self._quote) % 2 == 0
        return self.opened and not at_number

    def _read(self) -> int:
        held, closing = self.held, self._form.closing
        if closing not in held or not (head := self._head.match(held)):
            return 0
        position, brackets, written = head.end(), list[str](), list[str]()
        while brackets or not written:
            if brackets[-1:] == ["{"] and written[-1] in ("{", ", ") and not held.startswith("}", position):
                if not (part := self._key.match(held, position)):
                    return 0
                written.append(f"{json.dumps(part[1], ensure_ascii=False)}: ")
            elif not (part := self._part.match(held, position)):
                return 0  # the closing stood in a string
            elif part[1] is not None:
                written.append(json.dumps(part[1], ensure_ascii=False))
            else:
                written.append({",": ", ", "None": "null"}.get(part[0], part[0]))
                if part[0] in ("[", "{"):
                    brackets.append(part[0])
                elif part[0] in ("]", "}"):
                    brackets.pop()
            position = part.end()
        if not held.startswith(closing, position):
            return 0
        self.calls.append(ToolCall(head[1], "".join(written)))
        return position + len(closing)


def _any_of(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, texts))
