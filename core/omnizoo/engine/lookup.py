"""Drafts by looking up a sequence's last tokens: in text that the answer is likely to repeat, or in its own past.

Tokens are held as the characters of a string. Searching one takes microseconds, and no index has to be built.
"""

from abc import abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import cycle, islice, takewhile
from operator import eq

from omnizoo.engine.proposer import Draft, Proposer
from omnizoo.engine.sequence import Sequence

_REACH = 1 << 14
"""In tokens, on each side of the cursor. It bounds what a step spends on searching."""
_SIZES = (1, 2, 3, 4, 8)
"""Of the runs that are looked up."""
_CHANCES = [0.1, 0.3, 0.5, 0.65, 0.8, 0.9]
"""That a match of one token goes on, of two, and so on."""
_NEAR, _SURE_SIZE = 8, 3


@dataclass
class _Text:
    tokens: str
    num_seen: int
    """Of the sequence's tokens."""
    cursor: int = 0

    def search(self, recent: str) -> tuple[int, int]:
        """The end and the size of the longest match: the next after the cursor, or else the last before it."""
        tokens, cursor, found = self.tokens, self.cursor, (0, 0)
        stop = min(cursor + _REACH, len(tokens) - 1)
        for size in _SIZES:
            start = tokens.find(run := recent[-size:], max(cursor - size, 0), stop)
            if start < 0 and (start := tokens.rfind(run, max(cursor - _REACH, 0), min(cursor, stop))) < 0:
                break
            found = start + len(run), len(run)
        return found


class Lookup(Proposer):
    def __init__(self) -> None:
        self._texts: dict[Sequence, _Text] = {}

    def propose(self, wanted: Mapping[Sequence, int]) -> Mapping[Sequence, Draft]:
        drafts = {}
        for sequence, count in wanted.items():
            if not (text := self._texts.get(sequence)):
                text = self._texts[sequence] = _Text(self._source(sequence), sequence.prompt_length)
            if text.tokens:
                new, text.num_seen = spelt(sequence.token_ids[text.num_seen :]), len(sequence.token_ids)
                following, size = self._go_on(text, new, spelt(sequence.token_ids[-_SIZES[-1] :]), count)
                if size:
                    tokens, chances = [*map(ord, following)], _CHANCES[size - 1 :] + _CHANCES[-1:] * count
                    drafts[sequence] = Draft(tokens, chances[: len(tokens)])
        return drafts

    def forget(self, sequence: Sequence) -> None:
        self._texts.pop(sequence, None)

    @abstractmethod
    def _source(self, sequence: Sequence) -> str: ...

    @abstractmethod
    def _go_on(self, text: _Text, new: str, recent: str, count: int) -> tuple[Iterable[str], int]:
        """Take in the `new` tokens. Returns those that follow the best match, and its size."""


class ExpectedLookup(Lookup):
    """In a prediction or a page's own text, through which a cursor follows the answer."""

    def _source(self, sequence: Sequence) -> str:
        return sequence.request.expected_tokens

    def _go_on(self, text: _Text, new: str, recent: str, count: int) -> tuple[Iterable[str], int]:
        text.cursor += sum(takewhile(bool, map(eq, new, text.tokens[text.cursor : text.cursor + len(new)])))
        end, size = text.search(recent)
        if size and 0 <= end - text.cursor <= _NEAR:  # as where the answer has put markup between two words
            size = max(size, _SURE_SIZE)
        if size >= _SURE_SIZE:
            text.cursor = end
        return text.tokens[end : end + count], size


class PastLookup(Lookup):
    """In the prompt and the answer so far. The latest match wins, and one that reaches the end is taken for a loop."""

    def _source(self, sequence: Sequence) -> str:
        return spelt(sequence.token_ids[max(sequence.prompt_length - _REACH, 0) : sequence.prompt_length])

    def _go_on(self, text: _Text, new: str, recent: str, count: int) -> tuple[Iterable[str], int]:
        text.tokens = text.tokens[-_REACH:] + new
        text.cursor = len(text.tokens)
        end, size = text.search(recent)
        return islice(cycle(text.tokens[end : end + count]), count), size


def spelt(token_ids: list[int]) -> str:
    return "".join(map(chr, token_ids))
