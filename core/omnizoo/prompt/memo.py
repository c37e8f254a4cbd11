"""Guarding and tokenising the text of a prompt, without doing again what was done for the prompt before it."""

from collections.abc import Callable, Hashable, Iterator
from itertools import pairwise
from typing import Any, TypeVar, cast

from omnizoo.plugin import SPLIT
from omnizoo.prompt.tokenizer import MARK, PromptTokenizer

T = TypeVar("T")

_BLOCK = 512
"""Characters from one search for a cut to the next. At fixed places, the cuts stay where they are as a text grows."""


class TextMemo:
    """Serves one prompt. It keeps only the results that this prompt used, and never changes the earlier memo."""

    def __init__(self, tokenizer: PromptTokenizer, earlier: "TextMemo | None") -> None:
        self._tokenizer = tokenizer
        self._earlier: dict[Hashable, Any] | None = earlier._results if earlier else None
        self._results: dict[Hashable, Any] = {}

    def forget_earlier(self) -> None:
        self._earlier = None

    def added_token_id(self, token: str) -> int:
        return self._tokenizer.added_token_id(token)

    def guard(self, text: str) -> str:
        return self._recall(PromptTokenizer.guard, text)

    def encode(self, text: str) -> list[int]:
        if self._earlier is None:  # most prompts have no successor, so cuts would be sought in vain
            return self._tokenizer.encode(text)
        token_ids: list[int] = []
        for stretch in text.split(SPLIT):
            marked = MARK in stretch
            for start, stop in pairwise((0, *self._cuts(stretch, marked), len(stretch))):
                token_ids += self._recall(PromptTokenizer.encode_stretch, stretch[start:stop], marked)
        return token_ids

    def _cuts(self, text: str, marked: bool) -> Iterator[int]:
        reach = self._tokenizer.reach
        for start in range(_BLOCK + reach, len(text) - _BLOCK - reach, _BLOCK):
            around = text[start - reach : start + _BLOCK + reach]
            if (cut := self._recall(PromptTokenizer.find_cut, around, marked)) is not None:
                yield start - reach + cut

    def _recall(self, method: Callable[..., T], *arguments: Hashable) -> T:
        key, earlier = (method, *arguments), self._earlier or {}
        self._results[key] = result = earlier[key] if key in earlier else method(self._tokenizer, *arguments)
        return cast(T, result)
