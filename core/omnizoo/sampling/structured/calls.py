"""Telling an answer's calls to tools from its text, as it grows."""

import re

from omnizoo.outputs import ToolCall
from omnizoo.plugin import ToolFormat


class CallReader:
    """The grammar has seen to it that the calls are well formed, and that nothing follows them."""

    def __init__(self, form: ToolFormat, *, after_text: bool) -> None:
        """Without `after_text`, an answer that does not begin with a call has none."""
        self.calls: list[ToolCall] = []
        self.opened = False
        self.held = ""
        """What may be the start of a call."""
        self._form = form
        self._after_text = after_text
        self._watching = True
        # The arguments are read string by string, since one of them may hold the closing marker.
        self._call = re.compile(
            rf'\n?{re.escape(form.opening)}\n\{{"name": "([^"]+)", "[^"]+": ((?:"(?:[^"\\]|\\.)*+"|[^"])*?)\}}\n'
            + re.escape(form.closing)
        )

    def add(self, new: str) -> str:
        """The text that is now known to be no part of a call."""
        if not self._watching:
            return new
        self.held += new
        text = "" if self.opened else self._take_text()
        while self.opened and self._form.closing in self.held and (match := self._call.match(self.held)):
            self.calls.append(ToolCall(match[1], match[2].strip()))
            self.held = self.held[match.end() :]
        return text

    def _take_text(self) -> str:
        held, opening = self.held, self._form.opening
        starts = range(len(held)) if self._after_text else (0,)
        start = next((start for start in starts if opening.startswith(held[start : start + len(opening)])), len(held))
        self._watching = self._after_text or start == 0
        self.held = held[start:]
        self.opened = self.held.startswith(opening)
        return held[:start]
