"""How large the KV cache is. Layers with a sliding window have a pool of their own, which needs fewer pages."""

from bisect import bisect_left
from dataclasses import dataclass
from typing import NamedTuple

from omnizoo.kernels import PAGE_SIZE

_WARM_BYTES, _WARM_TOKENS = 1 << 30, 8192
_PASSING_BYTES = 256 << 20
_KEPT_WINDOWS = 2
"""Beside a running sequence's own: say those at the end of its picture and of its prompt."""
_MOST_TOKENS_PER_WINDOW_TOKEN = 4


class CacheSize(NamedTuple):
    tokens: int
    window_tokens: int = 0


@dataclass(frozen=True, kw_only=True)
class CacheCost:
    """The cache of sequences with up to `length` tokens."""

    token_bytes: int
    """In the layers without a window. If there are none, their pages only keep track of prefixes."""
    window_token_bytes: int
    window: int | None
    step_tokens: int
    """The most that one sequence feeds at once."""
    max_num_seqs: int

    def num_bytes(self, size: CacheSize) -> int:
        return size.tokens * self.token_bytes + size.window_tokens * self.window_token_bytes

    def least(self, length: int, room_bytes: int = 0) -> CacheSize:
        """For one sequence. `room_bytes` go to windows that keep its prefixes, and then to those of other sequences."""
        tokens = _whole_pages(length)
        if not self.window:
            return CacheSize(tokens)
        held = window_pages_held(self.window, self.step_tokens) * PAGE_SIZE
        room, ample = _tokens_in(room_bytes, self.window_token_bytes), self._ample_tokens
        return CacheSize(tokens, min(tokens, max(min(held + room, ample), min(room, self.max_num_seqs * ample))))

    def within(self, num_bytes: int, length: int) -> CacheSize:
        """The largest. The bytes must hold the `least`."""
        if not self.window:
            return CacheSize(_tokens_in(num_bytes, self.token_bytes))
        if not self.token_bytes:
            window_tokens = _tokens_in(num_bytes, self.window_token_bytes)
            return CacheSize(max(self.max_num_seqs * _whole_pages(length), window_tokens), window_tokens)
        choices = range(_whole_pages(length), num_bytes // self.token_bytes + 1, PAGE_SIZE)
        count = bisect_left(choices, True, key=lambda tokens: self.num_bytes(self._with(tokens, length)) > num_bytes)
        tokens = choices.start + max(count - 1, 0) * PAGE_SIZE
        left = _tokens_in(num_bytes - tokens * self.token_bytes, self.window_token_bytes)
        return CacheSize(tokens, min(left, tokens))

    def useful(self, length: int) -> CacheSize:
        """What all sequences at full length can use, or old prefixes."""
        tokens = self.max_num_seqs * _whole_pages(length)
        if not self.window:
            return CacheSize(max(tokens, self.warm(length).tokens))
        running = CacheSize(tokens, min(tokens, self.max_num_seqs * self._ample_tokens))
        if self.num_bytes(running) >= _WARM_BYTES:
            return running
        return CacheSize(*map(max, running, self.within(_WARM_BYTES, length)))

    def warm(self, length: int) -> CacheSize:
        """On a CPU, old prefixes are kept until the cache has grown to this."""
        if not self.window:
            return CacheSize(_whole_pages(max(_WARM_BYTES // self.token_bytes, _WARM_TOKENS)))
        num_bytes = max(_WARM_BYTES, self.num_bytes(self._with(_WARM_TOKENS, _WARM_TOKENS)))
        size = self.within(num_bytes, _WARM_TOKENS)
        return size if self.token_bytes else size._replace(tokens=self.prefix_tokens(size, length))

    def prefix_tokens(self, size: CacheSize, length: int) -> int:
        """How many tokens of old prefixes are worth keeping track of. Without their windows they are of no use."""
        if self.token_bytes:
            return size.tokens
        return _whole_pages(length) + size.window_tokens * _MOST_TOKENS_PER_WINDOW_TOKEN

    @property
    def passing_tokens(self) -> int:
        """On a CPU, pages that have merely passed through a window are kept until their pool has grown to this."""
        return max(self._ample_tokens, _tokens_in(_PASSING_BYTES, self.window_token_bytes)) if self.window else 0

    def longest_step(self, size: CacheSize, length: int) -> int:
        """The most tokens of one sequence that there are pages for at once."""
        if not self.window or size.window_tokens >= length:
            return length
        return size.window_tokens - window_pages_held(self.window, 0) * PAGE_SIZE

    @property
    def _ample_tokens(self) -> int:
        assert self.window
        kept = _KEPT_WINDOWS * (pages_in_sight(self.window) + 1)
        return (window_pages_held(self.window, self.step_tokens) + kept) * PAGE_SIZE

    def _with(self, tokens: int, length: int) -> CacheSize:
        """With ample windows for each `length` of these tokens, or more, as most sequences will be shorter."""
        ample, length = self._ample_tokens, _whole_pages(length)
        more = (tokens - length) * ample // min(length, _MOST_TOKENS_PER_WINDOW_TOKEN * ample)
        return CacheSize(tokens, min(tokens, ample + _whole_pages(more)))


def pages_in_sight(window: int) -> int:
    """Before the start of a page, from there."""
    return -(-(window - 1) // PAGE_SIZE)


def window_pages_held(window: int, step_tokens: int) -> int:
    """The most by one sequence that feeds so many tokens at once."""
    return pages_in_sight(window) + 1 + _whole_pages(step_tokens) // PAGE_SIZE


def _whole_pages(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE) * PAGE_SIZE


def _tokens_in(num_bytes: int, token_bytes: int) -> int:
    return num_bytes // (token_bytes * PAGE_SIZE) * PAGE_SIZE
