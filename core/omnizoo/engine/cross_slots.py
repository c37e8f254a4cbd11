"""Who holds the keys and values that cross attention has of an item. No tensors live here."""

from collections import OrderedDict
from dataclasses import dataclass, field

from omnizoo.engine.sequence import Sequence


@dataclass(eq=False)
class CrossSlot:
    pages: range
    is_filled: bool = False
    """Only a committed step counts. Until then each step that reads the pages writes them first."""
    holders: set[Sequence] = field(default_factory=set)


class CrossSlots:
    """All sequences with the same item and adapter share a slot. The latest that nobody holds are kept for retries."""

    def __init__(self, num_slots: int, num_pages: int, num_idle: int) -> None:
        self._num_slots, self._most_idle = num_slots, num_idle
        self._free = [range(index * num_pages, (index + 1) * num_pages) for index in reversed(range(num_slots))]
        """The last is taken first, so that no more memory is touched than is needed."""
        self._held: dict[bytes, CrossSlot] = {}
        self._idle: OrderedDict[bytes, CrossSlot] = OrderedDict()

    @property
    def usage(self) -> float:
        return 1 - (len(self._free) + len(self._idle)) / self._num_slots

    def can_take(self, sequence: Sequence) -> bool:
        return sequence.cross_key in self._held or bool(self._free or self._idle)

    def is_filled(self, sequence: Sequence) -> bool:
        slot = self._held.get(sequence.cross_key) or self._idle.get(sequence.cross_key)
        return slot is not None and slot.is_filled

    def pages_of(self, sequence: Sequence) -> range:
        return self._held[sequence.cross_key].pages

    def take(self, sequence: Sequence) -> None:
        if (key := sequence.cross_key) in self._idle:
            self._held[key] = self._idle.pop(key)
        elif key not in self._held:
            if not self._free:
                self._keep_idle(len(self._idle) - 1)
            self._held[key] = CrossSlot(self._free.pop())
        self._held[key].holders.add(sequence)

    def commit(self, sequence: Sequence) -> None:
        self._held[sequence.cross_key].is_filled = True

    def release(self, sequence: Sequence) -> None:
        slot = self._held[key := sequence.cross_key]
        slot.holders.remove(sequence)
        if slot.holders:
            return
        del self._held[key]
        if slot.is_filled:
            self._idle[key] = slot
            self._keep_idle(self._most_idle)
        else:
            self._free.append(slot.pages)

    def forget_idle(self) -> None:
        self._keep_idle(0)

    def _keep_idle(self, count: int) -> None:
        while len(self._idle) > count:
            self._free.append(self._idle.popitem(last=False)[1].pages)
