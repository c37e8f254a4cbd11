"""Encoded media: pinned while somebody needs the rows, and kept afterwards while there is room."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from omnizoo.model.model import Variant
from omnizoo.plugin import Encoder
from omnizoo.prompt.items import MediaItem
from omnizoo.quota import Rank


class Holder(Protocol):
    @property
    def priority(self) -> int: ...

    @property
    def rank(self) -> Rank: ...


@dataclass(kw_only=True, eq=False)
class Entry:
    key: bytes
    num_bytes: int
    encoder: Encoder
    is_reusable: bool
    rows: Tensor | None = None
    """None until the whole item is encoded."""
    holders: dict[Holder, MediaItem] = field(default_factory=dict)
    """Each holder's own item, so that one holder's vanished file cannot fail another."""


class EncoderCache:
    """All entries together stay within `capacity_bytes`, and those that nobody holds within `idle_bytes`."""

    def __init__(self, row_bytes: int, capacity_bytes: int, idle_bytes: int) -> None:
        self.pinned_bytes = 0
        self.num_queries = self.num_hits = 0
        self.unfinished: dict[Holder, dict[Entry, None]] = {}
        """For each holder that lacks any, in the order of its items."""
        self._row_bytes = row_bytes
        self._capacity_bytes = capacity_bytes
        self._most_idle_bytes = idle_bytes
        self._idle_bytes = 0
        self._pinned: dict[bytes, Entry] = {}
        self._idle: OrderedDict[bytes, Entry] = OrderedDict()
        self._held: dict[Holder, dict[MediaItem, Entry]] = {}

    def try_pin(self, holder: Holder, items: Iterable[MediaItem], variant: Variant) -> bool:
        """Reserve room for all the items, or for none. It never fails while nothing is pinned."""
        keys = {
            item: item.key + variant.encoder_identities.get(item.modality.kind, b"")
            for item in items
            if item.features is None
        }
        new = {key: item.layout.num_rows * self._row_bytes for item, key in keys.items() if key not in self._pinned}
        if new and self._pinned and self.pinned_bytes + sum(new.values()) > self._capacity_bytes:
            return False
        for item, key in keys.items():
            self.num_queries += variant.reuses_rows
            self.num_hits += key in self._pinned or key in self._idle
            if key not in self._pinned:
                encoder = variant.encoders[item.modality.kind]
                fresh = Entry(key=key, num_bytes=new[key], encoder=encoder, is_reusable=variant.reuses_rows)
                self._pinned[key] = self._revive(key) or fresh
                self.pinned_bytes += new[key]
            entry = self._held.setdefault(holder, {})[item] = self._pinned[key]
            entry.holders[holder] = item
            if entry.rows is None:
                self.unfinished.setdefault(holder, {})[entry] = None
        self._evict()
        return True

    def is_ready(self, holder: Holder) -> bool:
        return holder not in self.unfinished

    def rows(self, holder: Holder, item: MediaItem) -> Tensor:
        rows = item.features.rows if item.features else self._held[holder][item].rows
        assert rows is not None
        return rows

    def complete(self, entry: Entry, rows: Tensor) -> None:
        entry.rows = rows
        del entry.encoder  # which may hold an adapter, or a session's state
        for holder in entry.holders:
            del self.unfinished[holder][entry]
            if not self.unfinished[holder]:
                del self.unfinished[holder]

    def release(self, holder: Holder) -> None:
        if holder not in self._held:
            return
        self.unfinished.pop(holder, None)
        for entry in dict.fromkeys(self._held.pop(holder).values()):
            del entry.holders[holder]
            if not entry.holders:
                del self._pinned[entry.key]
                self.pinned_bytes -= entry.num_bytes
                if entry.rows is not None and entry.is_reusable and entry.num_bytes <= self._most_idle_bytes:
                    self._idle[entry.key] = entry
                    self._idle_bytes += entry.num_bytes
        self._evict()

    def share(self, holder: Holder, other: Holder) -> None:
        """Pin for `other` too what is ready for `holder`."""
        for item, entry in self._held.get(holder, {}).items():
            entry.holders[other], self._held.setdefault(other, {})[item] = item, entry

    def discard(self, holder: Holder) -> None:
        """Release, and keep nothing that only this holder had."""
        for entry in self._held.get(holder, {}).values():
            entry.is_reusable &= len(entry.holders) > 1
        self.release(holder)

    def forget_idle(self) -> None:
        self._idle.clear()
        self._idle_bytes = 0

    def _revive(self, key: bytes) -> Entry | None:
        entry = self._idle.pop(key, None)
        self._idle_bytes -= entry.num_bytes if entry else 0
        return entry

    def _evict(self) -> None:
        while self._idle and self._idle_bytes > min(self._most_idle_bytes, self._capacity_bytes - self.pinned_bytes):
            self._idle_bytes -= self._idle.popitem(last=False)[1].num_bytes
