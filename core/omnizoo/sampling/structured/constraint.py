"""One answer's progress through its grammar. It belongs to the answer, so preemption does not touch it."""

import codecs
from collections.abc import Set
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from omnizoo.outputs import ToolCall
from omnizoo.sampling.structured.calls import CallReader
from omnizoo.sampling.structured.json_text import DigitCounter
from omnizoo.sampling.structured.vocabulary import Vocabulary
from omnizoo.types import InputError

if TYPE_CHECKING:
    from llguidance import LLMatcher


class Constraint:
    """It also stands in for the detokenizer, so that the text is exactly the bytes that the grammar accepted."""

    def __init__(
        self,
        matcher: "LLMatcher",
        vocabulary: Vocabulary,
        reader: CallReader | None,
        digits: DigitCounter | None,
        *,
        padding: str,
        opens_freely: bool,
        skip_special_tokens: bool,
    ) -> None:
        """`padding` may come first, and is no part of the answer. With `opens_freely`, any text may precede a call."""
        self._matcher = matcher
        self._vocabulary = vocabulary
        self._reader = reader
        self._digits = digits
        self._padding = padding.encode()
        self._opens_freely = opens_freely
        self._skip_special_tokens = skip_special_tokens
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    @property
    def calls(self) -> list[ToolCall]:
        return self._reader.calls if self._reader else []

    @property
    def in_free_text(self) -> bool:
        return self._opens_freely and not (self._reader and self._reader.opened)

    @property
    def trims_text(self) -> bool:
        """Whether white space at the end of the text is dropped if a call follows."""
        return bool(self._opens_freely and self._reader and self._reader.trims_text)

    @property
    def complete(self) -> bool:
        """Whether nothing more can follow."""
        return self._matcher.is_stopped()

    def allowed(self, stop_ids: Set[int]) -> NDArray[np.bool_]:
        """For each token, whether it may come next."""
        textless = self._vocabulary.textless
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        allowed = np.unpackbits(bits, count=len(textless), bitorder="little").view(np.bool_)
        if self.in_free_text:
            allowed |= textless
        allowed[[token for token in stop_ids if token < len(allowed)]] = self._matcher.is_accepting()
        if self._digits and self._digits.room is not None:
            within = allowed & (self._vocabulary.leading_digits <= max(self._digits.room, 0))
            return within if within.any() else allowed  # the schema itself may demand more
        return allowed

    def forced_tokens(self) -> list[int]:
        """The next ones, for as long as there is no choice."""
        return self._matcher.compute_ff_tokens()

    def add(self, token: int) -> str:
        """Advance by a token other than a stop token. Returns the text that it completes."""
        if not (piece := self._vocabulary.tokens[token]):
            return self._vocabulary.tokenizer.decode([token], self._skip_special_tokens)
        self._matcher.consume_token(token)
        self._check()
        text, self._padding = self._decoder.decode(piece.removeprefix(self._padding)), b""
        shown = self._reader.add(text) if self._reader else text
        if self._reader and self._reader.is_outside_json:
            self._digits = DigitCounter()
        elif self._digits and not self.in_free_text:
            self._digits.add(text.removeprefix(shown) if self._opens_freely else text)
        return shown

    def rest(self) -> str:
        """Text that was held back. Half a call is not text."""
        if self._reader is None:
            return self._decoder.decode(b"", final=True)
        if not self.in_free_text:
            return ""
        held, self._reader.held = self._reader.held, ""
        return held

    def _check(self) -> None:
        if self._matcher.is_error():
            raise InputError(f"The answer's grammar failed: {self._matcher.get_error()}. Simplify it.")
