"""Who holds which page of the KV cache, and which pages are kept for their prefix. No tensors live here."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, MutableSequence, Sequence


class PagePool:
    """A page is held by sequences, idle (released, but still found by its key), free, or has never been used.

    Memory is touched only when a page is first used. Once `num_warm_pages` have been, idle pages are reused first, so
    that a long run does not fill the machine with prefixes that nobody asks for again.
    """

    def __init__(self, num_pages: int, num_warm_pages: int) -> None:
        self.num_pages = num_pages
        self._num_warm_pages = num_warm_pages
        self._num_touched = 0
        self._holders: Counter[int] = Counter()
        self._free: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def num_held(self) -> int:
        return len(self._holders)

    @property
    def num_available(self) -> int:
        return self.num_pages - self.num_held

    @property
    def num_idle(self) -> int:
        return len(self._idle)

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The pages of the leading keys that are cached."""
        pages = []
        for key in keys:
            if key not in self._page_of:
                break
            pages.append(self._page_of[key])
        return pages

    def can_take(self, found: Sequence[int], num_new: int, given_up: Iterable[int] = ()) -> bool:
        num_freed = sum(self._holders[page] == 1 for page in given_up)
        return num_new + sum(page in self._idle for page in found) <= self.num_available + num_freed

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._idle.pop(page, None)
            self._holders[page] += 1

    def allocate(self) -> int:
        if self._free:
            page = self._free.pop()
        elif self._idle and (self._num_touched == self.num_pages or self._is_warm()):
            page, _ = self._idle.popitem(last=False)
            del self._page_of[self._key_of.pop(page)]
        else:
            assert self._num_touched < self.num_pages
            page = self._num_touched
            self._num_touched += 1
        self._holders[page] = 1
        return page

    def extend(self, pages: MutableSequence[int], length: int) -> bool:
        """Allocate until there are so many. Whether there were enough."""
        while len(pages) < length and self.num_available:
            pages.append(self.allocate())
        return len(pages) >= length

    def truncate(self, pages: MutableSequence[int], length: int) -> None:
        self.release(pages[length:])
        del pages[length:]

    def publish(self, page: int, key: bytes) -> None:
        """Offer a full page to other sequences."""
        if key not in self._page_of:
            self._page_of[key], self._key_of[page] = page, key

    def release(self, pages: Sequence[int]) -> None:
        # Backwards, so that the end of a prefix is evicted before its beginning.
        for page in reversed(pages):
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                if page in self._key_of:
                    self._idle[page] = None
                else:
                    self._free.append(page)

    def forget(self, key: bytes) -> None:
        if (page := self._page_of.pop(key, None)) is not None:
            del self._key_of[page]
            if page in self._idle:
                del self._idle[page]
                self._free.append(page)

    def forget_prefixes(self) -> None:
        self._free += self._idle
        self._idle.clear()
        self._page_of.clear()
        self._key_of.clear()

    @property
    def usage(self) -> float:
        """The share that is neither idle nor free, so that a page which the engine had lost would show."""
        return (self._num_touched - len(self._idle) - len(self._free)) / self.num_pages

    def _is_warm(self) -> bool:
        return self._num_touched >= self._num_warm_pages
