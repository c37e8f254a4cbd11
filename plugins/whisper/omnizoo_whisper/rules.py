"""Which tokens Whisper may write next."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from omnizoo.plugin import LogitRule
from omnizoo_whisper.vocabulary import Vocabulary


class _Ban:
    def __init__(self, tokens: Iterable[int]) -> None:
        self._tokens, self._placed = sorted(set(tokens)), dict[torch.device, Tensor]()

    def apply(self, logits: Tensor) -> None:
        if (tokens := self._placed.get(logits.device)) is None:
            known = [token for token in self._tokens if 0 <= token < len(logits)]
            tokens = self._placed[logits.device] = torch.tensor(known, dtype=torch.int64, device=logits.device)
        logits.index_fill_(0, tokens, -math.inf)


class Suppression(LogitRule):
    """No symbols that stand for noises, and no blank or end as the first token."""

    generation_keys = ("suppress_tokens", "begin_suppress_tokens", "forced_decoder_ids")

    def __init__(self, words: Vocabulary, always: Iterable[int], at_first: Iterable[int], has_tasks: bool) -> None:
        self._words, self._always, self._at_first, self._has_tasks = words, _Ban(always), _Ban(at_first), has_tasks

    def apply(self, logits: Tensor, prompt: Sequence[int], answer: Sequence[int]) -> None:
        words = self._words
        if self._has_tasks and words.start <= (answer or prompt)[-1] < words.translate:
            return  # the prompt leaves the language or the task to the model
        self._always.apply(logits)
        if all(words.start <= token < words.first_timestamp for token in answer):
            self._at_first.apply(logits)


class Transcript(LogitRule):
    """After a whole header: only text and, if they are wanted, timestamps in pairs that never go back."""

    def __init__(self, words: Vocabulary, suppression: Suppression, latest_start: int | None) -> None:
        """`latest_start` counts timestamps, and None asks for none."""
        self._words, self._suppression, self._latest_start = words, suppression, latest_start

    def apply(self, logits: Tensor, prompt: Sequence[int], answer: Sequence[int]) -> None:
        end, first = self._words.end, self._words.first_timestamp
        self._suppression.apply(logits, prompt, answer)
        logits[end + 1 : None if self._latest_start is None else first] = -math.inf
        if self._latest_start is None:
            return
        words, stamps = logits[:first], logits[first:]
        if not answer:
            words[:] = stamps[self._latest_start + 1 :] = -math.inf
            return
        closes = len(answer) > 1 and answer[-2] < first <= answer[-1]
        if closes:
            words[:end] = -math.inf
        elif answer[-1] >= first:
            stamps[:] = -math.inf
        # The next segment may start where one ends, but none ends where it starts.
        latest = next(token for token in reversed(answer) if token >= first) - first
        stamps[: latest if closes else latest + 1] = -math.inf
        # Many timestamps are nearly right, so they compete with the likeliest word together.
        words.masked_fill_(stamps.logsumexp(0) > words.max(), -math.inf)
