"""Which sequences run in each step, and how many tokens each feeds. No tensors live here."""

import time
from array import array
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Collection, Iterable, MutableSequence
from itertools import cycle
from typing import NamedTuple

from omnizoo.engine.cross_slots import CrossSlots
from omnizoo.engine.encoder_cache import EncoderCache
from omnizoo.engine.marks import find_marks
from omnizoo.engine.pages import PagePool
from omnizoo.engine.sequence import Sequence
from omnizoo.engine.states import StateSlots
from omnizoo.engine.windows import WindowPages
from omnizoo.engine_args import EngineArgs
from omnizoo.kernels import PAGE_SIZE
from omnizoo.prompt.builder import Prompt
from omnizoo.startup.working_memory import SCORED_TOKENS_PER_STEP


class GrowingPrompt(Prompt):
    """A session's. Its pages are kept even without prefix caching, under a salt that no other prompt has."""


class Chunk(NamedTuple):
    sequence: Sequence
    start: int
    stop: int
    outputs: range
    """The tokens that need logits; perhaps none. Any after them are fed only to be seen, and will be fed again."""
    draft: tuple[int, ...] = ()
    """Guesses that are fed after `stop`, each with logits of its own."""

    @property
    def num_outputs(self) -> int:
        return len(self.outputs) + len(self.draft)

    def after_right_guess(self) -> "Chunk | None":
        """The draft as a chunk of its own, if its first token is the one that has been sampled."""
        sequence, stop = self.sequence, self.stop
        is_over = sequence.completion.finish_reason or sequence.request.error
        if is_over or not self.draft or sequence.token_ids[stop:] != [self.draft[0]]:
            return None
        return Chunk(sequence, stop, stop + 1, range(stop, stop + 1), self.draft[1:])


class Scheduler:
    """A sequence is admitted with pages for all its tokens and room for all its media, so only growth can preempt."""

    def __init__(
        self,
        pool: PagePool,
        windows: WindowPages | None,
        states: StateSlots | None,
        media: EncoderCache,
        args: EngineArgs,
        message_ends: Collection[int],
        cross: CrossSlots | None = None,
    ) -> None:
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        self.ahead: set[Sequence] = set()
        """Those of the step that was planned ahead. One that is removed meanwhile has no part in it."""
        self.counts: Counter[str] = Counter()
        self._pool = pool
        self._windows = windows
        self._states = states
        self._cross = cross
        self._forgetful = [each for each in (windows, states) if each]
        """These do not keep what it takes to go on from every token, and must be told where it matters."""
        self._message_ends = message_ends
        self._media = media
        self._max_num_seqs = min(args.max_num_seqs, states.max_sequences) if states else args.max_num_seqs
        self._max_num_tokens = args.max_num_batched_tokens
        self._prefix_caching = args.enable_prefix_caching
        self._turns = cycle([False, True])
        self._new_lessees: list[Sequence] = []

    def add(self, sequence: Sequence) -> None:
        insort(self.waiting, sequence, key=_rank)
        if sequence.request.lease:
            self._new_lessees.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Free all that it holds."""
        if sequence in self.running:
            self.running.remove(sequence)
            self.ahead.discard(sequence)
            self._pool.release(sequence.pages)
            self._media.release(sequence)
            for each in self._forgetful:
                each.release(sequence)
            if self._cross:
                self._cross.release(sequence)
            sequence.pages, sequence.num_computed = array("i"), 0
            return
        index = bisect_left(self.waiting, sequence.rank, key=_rank)
        if self.waiting[index : index + 1] == [sequence]:
            del self.waiting[index]

    def make_room(self) -> None:
        """Give running sequences the pages that they have grown into, then admit waiting ones in their order."""
        for sequence in [sequence for sequence in self.running if sequence not in self.ahead]:
            if sequence.long_rotary != sequence.needs_long_rotary:
                self._requeue(sequence)
            while sequence.pages and not self._try_grow(sequence):  # one that was preempted has none
                self.counts["preemptions"] += 1
                self._requeue(self.running[-1])
        self._admit()
        while self._new_lessees:
            if (sequence := self._new_lessees.pop()) not in self.running and sequence.request.lease:
                self._media.release(sequence.request.lease)
                self._admit()

    def plan(self) -> list[Chunk]:
        """Decoding comes first, so that streams keep flowing; prompts share the tokens that are left."""
        chunks = self._share_tokens(self.running, self._max_num_tokens, set())
        self._assign_slots(chunks)
        return chunks

    def plan_ahead(self, current: list[Chunk]) -> list[Chunk]:
        """The step after one that is not yet committed, or none if that must be waited for.

        Each sequence that may go on feeds the token that is being chosen, with pages and a slot lent as for a draft.
        """
        chunks: list[Chunk] = []
        being_filled: set[bytes] = set()
        for sequence, start, _, outputs, _ in current:
            if (length := len(sequence.token_ids)) - start > 1:
                being_filled.update(self._reusable_keys(sequence))
            if outputs.stop == length and sequence.longest_draft > 0 and self._lend_token(sequence, length):
                chunks.append(Chunk(sequence, length, length + 1, range(length, length + 1)))
            elif outputs.stop < length or sequence.completion.num_tokens_left > 1:
                return self.drop_ahead(chunks)
        if len(self.running) > len(current):
            taken = {chunk.sequence for chunk in current}
            others = (sequence for sequence in self.running if sequence not in taken)
            joining = self._share_tokens(others, self._max_num_tokens - len(chunks), being_filled)
            if self._states and not self._states.can_assign(len(joining)):
                return self.drop_ahead(chunks)
            self._assign_slots(joining)
            chunks += joining
        self.ahead = {chunk.sequence for chunk in chunks}
        return chunks

    def drop_ahead(self, chunks: list[Chunk]) -> list[Chunk]:
        """Take back what was lent for them. Returns no chunks."""
        for chunk in chunks:
            self.take_back(chunk._replace(stop=chunk.start))
        self.ahead = set()
        return []

    def lend_pages(self, sequence: Sequence, count: int) -> int:
        """For a draft, from what nobody needs in this step. Returns how many of its tokens have a place."""
        length = len(sequence.token_ids)
        num_pages = -(-(length + count) // PAGE_SIZE)
        if self._windows:
            num_pages = min(num_pages, sequence.first_window_page + self._windows.most_held(sequence))
        for pool, pages, first in self._page_lists(sequence):
            pool.extend(pages, num_pages - first)
            num_pages = min(num_pages, first + len(pages))
        return min(count, num_pages * PAGE_SIZE - length)

    def with_draft(self, chunk: Chunk, tokens: tuple[int, ...]) -> Chunk:
        """As much of the draft as there is room for."""
        count = self.lend_pages(chunk.sequence, len(tokens))
        if self._states:
            count = self._states.lend(chunk.sequence, count)
        return chunk._replace(draft=tokens[:count])

    def take_back(self, chunk: Chunk) -> None:
        """What was lent for its draft, and holds no accepted token. So a draft never keeps anybody out."""
        for pool, pages, first in self._page_lists(chunk.sequence):
            pool.truncate(pages, chunk.sequence.num_pages_needed - first)
        if self._states:
            self._states.take_back(chunk.sequence, chunk.stop)

    def commit(self, chunk: Chunk) -> None:
        """Only now do its tokens count as computed, and its full pages serve other sequences."""
        sequence = chunk.sequence
        sequence.num_computed = computed = chunk.outputs.stop
        if sequence.request.lease:
            self._media.share(sequence, sequence.request.lease)
        first, stop, keys = chunk.start // PAGE_SIZE, computed // PAGE_SIZE, []
        if stop > first and self._keeps_pages(sequence):
            keys = sequence.page_keys(first, stop)
            for index, key in enumerate(keys, first):
                self._pool.publish(sequence.pages[index], key)
        if self._windows:
            self._windows.commit(sequence, first, keys)
        if self._states:
            self._states.commit(sequence)
        if self._cross:
            self._cross.commit(sequence)
        if chunk.start < sequence.prompt_length <= computed or computed == len(sequence.token_ids):
            self._media.release(sequence)

    def _share_tokens(self, sequences: Iterable[Sequence], tokens_left: int, being_filled: set[bytes]) -> list[Chunk]:
        """Among prompts the oldest and the shortest lead in turn, so that a long one holds up nobody, nor is starved.

        The leader may overdraw the budget to finish a span that sees ahead.
        """
        chunks, prompts, is_leading, scored_left = list[Chunk](), [], True, SCORED_TOKENS_PER_STEP
        for sequence in filter(self._media.is_ready, sequences):
            if (stop := len(sequence.token_ids)) - (start := sequence.num_computed) > 1:
                prompts.append(sequence)
            elif start < stop and len(chunks) < tokens_left:
                chunks.append(Chunk(sequence, start, stop, range(start, stop)))
        tokens_left -= len(chunks)
        if len(prompts) > 1 and next(self._turns):
            prompts.sort(key=lambda sequence: (sequence.priority, sequence.num_left))
        for sequence in prompts:
            if tokens_left <= 0:
                break
            if keys := self._skip_cached(sequence):
                if keys[0] in being_filled:
                    continue  # that page will soon be there to share
                being_filled.update(keys)
            start, wanted, end = sequence.num_computed, sequence.first_wanted_logits, len(sequence.token_ids)
            if is_scored := wanted < end - 1:
                end = min(end, wanted + scored_left)
            stop = min(end, start + tokens_left)
            if stop > start and (span := sequence.span_cut_at(stop)):
                may_finish = span.stop - start <= tokens_left or (is_leading and span.start <= start)
                stop = span.stop if may_finish else span.start
            if stop > start:
                end = min(end, stop)
                chunks.append(Chunk(sequence, start, stop, range(min(wanted, end), end)))
                tokens_left -= stop - start
                scored_left -= is_scored * max(0, end - wanted)
                is_leading &= sequence.num_left <= 1
        return chunks

    def _assign_slots(self, chunks: list[Chunk]) -> None:
        if self._states:
            self._states.assign({chunk.sequence: chunk.outputs.stop for chunk in chunks})

    def _lend_token(self, sequence: Sequence, length: int) -> bool:
        has_page = length % PAGE_SIZE or self.lend_pages(sequence, 1) > 0
        return bool(has_page) and (not self._states or self._states.lend(sequence, 1) > 0)

    def _admit(self) -> None:
        while self.waiting and len(self.running) < self._max_num_seqs and self._try_admit(self.waiting[0]):
            insort(self.running, self.waiting.pop(0), key=_rank)

    def _requeue(self, sequence: Sequence) -> None:
        self.remove(sequence)
        if sequence.long_rotary != sequence.needs_long_rotary:
            sequence.switch_rotary()
        self.add(sequence)

    def _try_grow(self, sequence: Sequence) -> bool:
        has_pages = self._pool.extend(sequence.pages, sequence.num_pages_needed)
        return has_pages and (not self._windows or self._windows.grow(sequence))

    def _page_lists(self, sequence: Sequence) -> list[tuple[PagePool, MutableSequence[int], int]]:
        """Each with its pool, and the number of its first page."""
        if self._windows:
            windows = self._windows.pool, sequence.window_pages, sequence.first_window_page
            return [(self._pool, sequence.pages, 0), windows]
        return [(self._pool, sequence.pages, 0)]

    def _try_admit(self, sequence: Sequence) -> bool:
        request = sequence.request
        found, _ = self._find(sequence, self._reusable_keys(sequence))
        num_new = sequence.num_pages_needed - len(found)
        if not self._pool.can_take(found, num_new) or (
            self._windows and not self._windows.can_admit(sequence, len(found))
        ):
            return False
        items = [span.item for span in sequence.spans_within(len(found) * PAGE_SIZE, sequence.prompt_length)]
        if self._cross and (item := request.prompt.cross_item):
            if not self._cross.can_take(sequence):
                return False
            items += [] if self._cross.is_filled(sequence) and not request.lease else [item]
        if not self._media.try_pin(sequence, items, request.variant):
            return False
        if self._cross:
            self._cross.take(sequence)
        self._pool.share(found)
        sequence.pages = array("i", found + [self._pool.allocate() for _ in range(num_new)])
        if request.metrics.first_scheduled_time is None:
            request.metrics.first_scheduled_time = time.time()
        self._skip_to(sequence, len(found))
        if self._forgetful and self._keeps_pages(sequence):
            marks = find_marks(sequence, self._message_ends, isinstance(request.prompt, GrowingPrompt))
            for each in self._forgetful:
                each.mark(sequence, marks)
        return True

    def _skip_cached(self, sequence: Sequence) -> list[bytes]:
        """Exchange empty pages for those that others filled meanwhile. Returns the keys of those still to fill."""
        keys, first = self._reusable_keys(sequence), sequence.num_computed // PAGE_SIZE
        if not keys:
            return []
        found, num_cached = self._find(sequence, keys)
        for each in self._forgetful if num_cached > len(found) else ():
            each.mark_fork(sequence, (first + num_cached) * PAGE_SIZE)
        if not found or (self._windows and not self._windows.can_resume(sequence, first + len(found))):
            return keys
        self._pool.share(found)
        self._pool.release(sequence.pages[first : first + len(found)])
        sequence.pages[first : first + len(found)] = array("i", found)
        self._skip_to(sequence, first + len(found))
        return keys[len(found) :]

    def _find(self, sequence: Sequence, keys: list[bytes]) -> tuple[list[int], int]:
        """The pages that can be skipped, and how many are cached. Snapshots and windows must agree on the place."""
        found, first = self._pool.find(keys), sequence.num_computed // PAGE_SIZE
        count, before = len(found), 0
        while count and count != before:
            before = count
            for each in self._forgetful:
                count = each.num_resumable(sequence, first, count)
        return found[:count], len(found)

    def _reusable_keys(self, sequence: Sequence) -> list[bytes]:
        first, stop = sequence.num_computed // PAGE_SIZE, sequence.first_wanted_logits // PAGE_SIZE
        return sequence.page_keys(first, stop) if self._keeps_pages(sequence) and stop > first else []

    def _keeps_pages(self, sequence: Sequence) -> bool:
        request = sequence.request
        return (self._prefix_caching and not request.lease) or isinstance(request.prompt, GrowingPrompt)

    def _skip_to(self, sequence: Sequence, num_pages: int) -> None:
        request, reused = sequence.request, num_pages * PAGE_SIZE
        if sequence.completion.index == 0 and not sequence.completion.token_ids:
            # After a preemption it finds its own pages again, which must not count twice.
            request.num_cached_tokens = min(reused, request.num_cached_tokens + reused - sequence.num_computed)
        sequence.num_computed = reused
        if self._windows:
            self._windows.resume(sequence, num_pages)
        if self._states and num_pages:
            self._states.resume(sequence, *sequence.page_keys(num_pages - 1, num_pages))


def _rank(sequence: Sequence) -> tuple[int, int]:
    return sequence.rank
