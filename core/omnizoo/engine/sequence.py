"""A prompt and one of its completions, as the scheduler sees them: tokens, and their pages in the KV cache."""

import hashlib
from array import array
from bisect import bisect_right
from collections.abc import Iterator

from omnizoo.engine.request import Request
from omnizoo.kernels import PAGE_SIZE
from omnizoo.prompt.expansion import Span
from omnizoo.quota import rank_now
from omnizoo.sampling.completion import Completion
from omnizoo.sampling.sampler import Row


class Sequence:
    def __init__(self, request: Request, completion: Completion, long_after: int | None) -> None:
        self.request = request
        self.completion = completion
        self.priority, self.rank = request.priority, request.lease.rank if request.lease else rank_now(request.priority)
        """The lowest is served first and preempted last."""
        self._long_after = long_after
        self.token_ids = list(request.prompt.token_ids)
        self.prompt_length = len(self.token_ids)
        self.num_computed = 0
        """Tokens whose keys and values are in `pages`."""
        self.pages = array("i")
        """No list, since every step copies them all."""
        self.window_pages: list[int] = []
        """Those of layers with a window, from `first_window_page` on."""
        self.first_window_page = 0
        self.slot: int | None = None
        """Of its recurrent state after those tokens."""
        self.new_slots: dict[int, int] = {}
        """Those that the current step fills, each under its number of tokens."""
        item = request.prompt.cross_item
        self.cross_key = item.key + request.variant.identity if item else b""
        """Covers all that decides the keys and values that cross attention reads."""
        self.long_rotary = self.needs_long_rotary
        self._page_keys: list[bytes] = []

    @property
    def num_left(self) -> int:
        return len(self.token_ids) - self.num_computed

    @property
    def num_pages_needed(self) -> int:
        return -(-len(self.token_ids) // PAGE_SIZE)

    @property
    def needs_long_rotary(self) -> bool:
        return self._long_after is not None and len(self.token_ids) > self._long_after

    @property
    def longest_draft(self) -> int:
        """None may pass the end of the answer, nor the length at which the rotary table changes."""
        count = self.completion.num_tokens_left - 1
        if self._long_after is None or self.long_rotary:
            return count
        return min(count, self._long_after - len(self.token_ids))

    @property
    def first_wanted_logits(self) -> int:
        """The earliest token whose logits or state are still needed, and so cannot come from the prefix cache."""
        state = self.request.awaited_state
        return self.first_scored if state is None else min(state, self.first_scored)

    @property
    def first_scored(self) -> int:
        request = self.request
        scoring = request.params.prompt_logprobs is not None and self.completion.index == 0
        if scoring and len(request.prompt_logprobs) < self.prompt_length:
            return len(request.prompt_logprobs) - 1
        return len(self.token_ids) - 1

    def row(self, index: int) -> Row:
        """What is wanted of this token's logits. One before `first_scored` is there only for its hidden state."""
        params = self.request.params
        if index + 1 == len(self.token_ids):
            return Row(params.logprobs, -1, self.completion, self.token_ids)
        return Row(params.prompt_logprobs if index >= self.first_scored else None, self.token_ids[index + 1])

    def positions(self, start: int, stop: int) -> list[int]:
        """Each token's axes in turn. The tokens need not be there yet."""
        prompt, length = self.request.prompt, self.prompt_length
        shift, num_axes = prompt.next_position - length, prompt.positions.shape[1]
        if length <= start == stop - 1:
            return [start + shift] * num_axes
        positions: list[int] = prompt.positions[start:stop].ravel().tolist() if start < length else []
        return positions + [index + shift for index in range(max(start, length), stop) for _ in range(num_axes)]

    def switch_rotary(self) -> None:
        self.long_rotary = self.needs_long_rotary
        self._page_keys = []

    def spans_within(self, start: int, stop: int) -> Iterator[Span]:
        spans = self.request.prompt.spans
        for index in range(bisect_right(spans, start, key=lambda span: span.stop), len(spans)):
            if spans[index].start >= stop:
                return
            yield spans[index]

    def span_cut_at(self, position: int) -> Span | None:
        """One that sees ahead, and has tokens on both sides."""
        if position >= self.prompt_length:
            return None
        return next((span for span in self.spans_within(position, position) if span.sees_ahead), None)

    def page_keys(self, first: int, stop: int) -> list[bytes]:
        """The keys of these full pages. Each covers all that decides its content, even a span's later rows."""
        keys, request = self._page_keys, self.request
        root = (request.variant.identity, self.long_rotary, request.prompt.cache_salt, self.cross_key)
        known = request.prompt.page_keys.setdefault(root, [])
        keys += known[len(keys) : stop]
        while len(keys) < stop:
            start = len(keys) * PAGE_SIZE
            before = keys[-1] if keys else root
            spans = self.spans_within(start, start + PAGE_SIZE)
            media = [(span.item.key, span.start, span.stop, span.first_row, span.sees_ahead) for span in spans]
            digest = hashlib.sha256(array("i", self.token_ids[start : start + PAGE_SIZE]))
            digest.update(ascii((before, media)).encode())
            keys.append(digest.digest())
        known += keys[len(known) : self.prompt_length // PAGE_SIZE]
        return keys[first:stop]
