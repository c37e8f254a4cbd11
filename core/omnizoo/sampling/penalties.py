"""What a completion's own past does to its next token. A step pays only for the tokens that are new."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from omnizoo.model.device import Arrays
from omnizoo.sampling.completion import Completion

_PRIME, _BASE = 2**127 - 1, 0x9E3779B97F4A7C15


@dataclass(slots=True)
class _Tally:
    slot: int
    num_noted: int
    """Tokens of the context."""
    presence: float
    frequency: float
    counts: dict[int, int] = field(default_factory=dict)
    """Of the answer's."""


class Penalties:
    """A table on the device, with a slot for each completion that runs and a column for each token.

    It has what presence and frequency add to a token that was seen, and infinity for the others.
    """

    def __init__(self, num_slots: int, vocab_size: int, device: torch.device) -> None:
        self.table = torch.empty(num_slots, vocab_size, dtype=torch.float32, device=device)
        self._num_slots, self._vocab_size = num_slots, vocab_size
        self.forget_all()

    def forget_all(self) -> None:
        self._free = list(reversed(range(self._num_slots)))
        self._tallies: dict[Completion, _Tally] = {}
        """The least recently used first."""
        self._clear_news()

    def forget(self, completion: Completion) -> None:
        if tally := self._tallies.pop(completion, None):
            self._free.append(tally.slot)

    def note(self, completion: Completion, context: Sequence[int]) -> int:
        """Its slot, which is right once the news are written."""
        known = self._tallies.pop(completion, None)
        tally = self._tallies[completion] = known or self._admit(completion, context)
        for token in context[tally.num_noted :]:
            count = tally.counts[token] = tally.counts.get(token, 0) + 1
            self._news[tally.slot * self._vocab_size + token] = -tally.presence - tally.frequency * count
            tally.num_noted += 1
        return tally.slot

    def take_news(self) -> Arrays:
        """To place on the device for `write`. If that fails, call `forget_all`."""
        news, count = self._news, len(self._news)
        arrays: Arrays = {"new_slots": np.array(self._new_slots)} if self._new_slots else {}
        if news:
            arrays["news_at"] = np.fromiter(news, np.int64, count)
            arrays["news"] = np.fromiter(news.values(), np.float32, count)
        self._clear_news()
        return arrays

    def write(self, placed: Mapping[str, Tensor]) -> None:
        if "new_slots" in placed:
            self.table.index_fill_(0, placed["new_slots"], math.inf)
        if "news" in placed:
            self.table.view(-1).index_copy_(0, placed["news_at"], placed["news"])

    def _admit(self, completion: Completion, context: Sequence[int]) -> _Tally:
        if not self._free:  # one that was preempted gives way, and starts anew when it runs again
            self.forget(next(iter(self._tallies)))
        params, prompt_length = completion.params, len(context) - len(completion.token_ids)
        tally = _Tally(self._free.pop(), prompt_length, params.presence_penalty, params.frequency_penalty)
        self._new_slots.append(tally.slot)
        if params.repetition_penalty != 1:
            first = tally.slot * self._vocab_size
            self._news |= {first + token: 0.0 for token in set(context)}
        return tally

    def _clear_news(self) -> None:
        self._new_slots: list[int] = []
        self._news: dict[int, float] = {}


class Ngrams:
    """The tokens that followed each run of `size - 1` in a growing context. A run is known by a rolling hash."""

    def __init__(self, size: int) -> None:
        self._length, self._oldest_factor = size - 1, pow(_BASE, size - 1, _PRIME)
        self._followers: defaultdict[int, list[int]] = defaultdict(list)
        self._num_noted = self._hash = 0

    def repeating_tokens(self, context: Sequence[int]) -> list[int]:
        """Those that would complete a run of `size` that has occurred before."""
        for index in range(self._num_noted, len(context)):
            token, oldest = context[index], 0
            if index >= self._length:
                self._followers[self._hash].append(token)
                oldest = context[index - self._length]
            self._hash = (self._hash * _BASE + token - oldest * self._oldest_factor) % _PRIME
        self._num_noted = len(context)
        return list(set(self._followers.get(self._hash, ())))


def banned_tokens(completion: Completion) -> list[int]:
    """By `bad_words`, and the stop tokens while it may not end."""
    written = completion.token_ids
    banned = [word[-1] for word in completion.bad_words if len(word) == 1 or written[1 - len(word) :] == word[:-1]]
    return banned if completion.may_stop else [*banned, *completion.stop_ids]
