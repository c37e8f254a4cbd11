"""Who holds which slot of recurrent state, and which slots are kept as snapshots. No tensors live here.

A slot is written once: a step reads a sequence's slot and fills a new one. So a failed step can be run again, and a
snapshot is no copy, but a slot that is still found by its key. Snapshots lie where pages end, under the page's key.
"""

from omnizoo.engine.marks import page_start
from omnizoo.engine.pages import PagePool
from omnizoo.engine.sequence import Sequence
from omnizoo.kernels import PAGE_SIZE
from omnizoo.startup.slots import SLOTS_PER_SEQUENCE

_LEAST_MARKS = 4
_SNAPSHOTS_BEFORE_DRAFTS = 16
"""So many are never given up for a draft: one saves a whole prompt."""


class _SlotPool(PagePool):
    def _is_warm(self) -> bool:
        """Beyond the number of snapshots, each running sequence may have a passing one."""
        return len(self._idle) >= self._num_warm_pages + self.num_held


class StateSlots:
    """A sequence leaves a snapshot at each of its marks, and a passing one that follows its latest full page.

    The passing one serves after a preemption, and stays when the answer ends. A sequence also holds on to the snapshot
    that it went on from, since the requests that wait behind it often need the same.
    """

    def __init__(self, num_slots: int, num_snapshots: int) -> None:
        self.pool = _SlotPool(num_slots, num_snapshots)
        self.max_sequences = max(num_slots // SLOTS_PER_SEQUENCE, 1)
        self._most_marks = max(min(num_snapshots, num_slots) // 2, _LEAST_MARKS)
        self._marks: dict[Sequence, set[int]] = {}
        self._passing: dict[Sequence, bytes] = {}
        self._origins: dict[Sequence, int] = {}

    def num_resumable(self, sequence: Sequence, first: int, count: int) -> int:
        """How many of these pages lie before the last snapshot among them."""
        keys = sequence.page_keys(first, first + count)
        return next((stop for stop in range(count, 0, -1) if self.pool.find(keys[stop - 1 : stop])), 0)

    def mark(self, sequence: Sequence, marks: list[int]) -> None:
        self._marks[sequence] = {*marks[:1], *marks[1 - self._most_marks :]}

    def mark_fork(self, sequence: Sequence, position: int) -> None:
        """It parts from an earlier prompt here, so the next may too."""
        self._marks[sequence].add(position)

    def resume(self, sequence: Sequence, key: bytes) -> None:
        """From the snapshot at its `num_computed`."""
        (slot,) = self.pool.find([key])
        self.pool.share([slot])
        self._hold(sequence, slot)
        self._drop_origin(sequence)
        if self.pool.num_pages >= SLOTS_PER_SEQUENCE:
            self.pool.share([slot])
            self._origins[sequence] = slot
        if sequence.num_computed in self._marks.get(sequence, ()):
            self._keep(key)

    def can_assign(self, count: int) -> bool:
        """Beyond the slots that running sequences are sure of."""
        return count <= self._num_spare

    def assign(self, stops: dict[Sequence, int]) -> None:
        """Give a step's sequences the slots to fill. Snapshots get what is left."""
        for sequence, stop in stops.items():
            sequence.new_slots[stop] = self.pool.allocate()
        for sequence, stop in stops.items():
            if (marks := self._marks.get(sequence)) is not None and (last := page_start(stop)) > sequence.num_computed:
                for position in sorted({last, *(mark for mark in marks if sequence.num_computed < mark < last)}):
                    if position < stop and self.pool.num_available:
                        sequence.new_slots[position] = self.pool.allocate()

    def lend(self, sequence: Sequence, count: int) -> int:
        """A slot for the state after each token of a draft, since any may be the last accepted. Returns how many."""
        count = min(count, self._num_spare)
        for position in range(first := len(sequence.token_ids) + 1, first + count):
            sequence.new_slots[position] = self.pool.allocate()
        return count

    def take_back(self, sequence: Sequence, stop: int) -> None:
        """The slots that were lent for the tokens after `stop`."""
        slots = sequence.new_slots
        self.pool.release([slots.pop(position) for position in list(slots) if position > stop])

    def commit(self, sequence: Sequence) -> None:
        """The step has brought it to its `num_computed`."""
        new, marks = sequence.new_slots, self._marks.get(sequence)
        slots = {position: new.pop(position) for position in list(new) if position <= sequence.num_computed}
        for position, slot in slots.items():
            if marks is not None and position % PAGE_SIZE == 0:
                (key,) = sequence.page_keys(position // PAGE_SIZE - 1, position // PAGE_SIZE)
                self._publish(sequence, slot, key, is_marked=position in marks)
        self._hold(sequence, slots.pop(sequence.num_computed))
        self.pool.release(list(slots.values()))

    def release(self, sequence: Sequence) -> None:
        self._hold(sequence, None)
        self.take_back(sequence, 0)
        self._drop_origin(sequence)
        self._marks.pop(sequence, None)
        self._passing.pop(sequence, None)

    @property
    def _num_spare(self) -> int:
        return self.pool.num_available - min(self.pool.num_idle, _SNAPSHOTS_BEFORE_DRAFTS)

    def _publish(self, sequence: Sequence, slot: int, key: bytes, is_marked: bool) -> None:
        if is_marked:
            self._keep(key)
        elif not self.pool.find([key]):
            if sequence in self._passing:
                self.pool.forget(self._passing[sequence])
            self._passing[sequence] = key
        self.pool.publish(slot, key)

    def _keep(self, key: bytes) -> None:
        self._passing = {sequence: own for sequence, own in self._passing.items() if own != key}

    def _hold(self, sequence: Sequence, slot: int | None) -> None:
        if sequence.slot is not None:
            self.pool.release([sequence.slot])
        sequence.slot = slot

    def _drop_origin(self, sequence: Sequence) -> None:
        if sequence in self._origins:
            self.pool.release([self._origins.pop(sequence)])
