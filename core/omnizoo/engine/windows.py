"""Who holds which page of the layers with a sliding window, and which are kept once out of sight. No tensors live here.

These pages have the keys of their ordinary counterparts. A sequence can go on from a cached prefix only if the pages
that are in sight at its end are here too.
"""

from collections import OrderedDict
from collections.abc import Iterable

from omnizoo.engine.pages import PagePool
from omnizoo.engine.sequence import Sequence
from omnizoo.kernels import PAGE_SIZE
from omnizoo.startup.cache_size import pages_in_sight, window_pages_held

_LAST_MARKS = 4


class _WindowPool(PagePool):
    """Most pages merely pass through a window. Once `num_passing_pages` are in use, these give way before any other."""

    def __init__(self, num_pages: int, num_warm_pages: int, num_passing_pages: int) -> None:
        super().__init__(num_pages, num_warm_pages)
        self._num_passing_pages = min(num_passing_pages, num_warm_pages, num_pages)
        self._kept: set[int] = set()
        self._passing: OrderedDict[int, None] = OrderedDict()

    def keep(self, pages: Iterable[int]) -> None:
        """Pages that are held. Once idle, they give way only in the order of their last use."""
        self._kept.update(pages)

    def share(self, pages: Iterable[int]) -> None:
        super().share(pages := list(pages))
        for page in pages:
            self._passing.pop(page, None)

    def allocate(self) -> int:
        if self._passing and not self._free and self._num_touched >= self._num_passing_pages:
            self.forget(self._key_of[self._passing.popitem(last=False)[0]])
        self._kept.discard(page := super().allocate())
        return page

    def let_pass(self, pages: list[int]) -> None:
        self.release(pages)
        self._passing.update((page, None) for page in pages if page in self._idle and page not in self._kept)

    def forget_prefixes(self) -> None:
        super().forget_prefixes()
        self._passing.clear()


class WindowPages:
    """A running sequence holds the pages in sight, and all that its next step could fill. So planning takes none.

    Those in sight of a mark, of where it went on from and of where it ends are kept for other sequences.
    """

    def __init__(self, window: int, step_tokens: int, num_pages: int, num_warm: int, num_passing: int) -> None:
        self.pool = _WindowPool(num_pages, num_warm, num_passing)
        self._window, self._step_tokens, self._sight = window, step_tokens, pages_in_sight(window)
        self._marks: dict[Sequence, set[int]] = {}
        self._claims: dict[Sequence, int] = {}

    def num_resumable(self, sequence: Sequence, first: int, count: int) -> int:
        """How many of these pages can be skipped, so that all in sight after them are cached."""
        start = max(first + 1 - self._sight, 0)
        keys, index = sequence.page_keys(start, first + count), first + count
        while count > 0 and index > max(first + count - self._sight, 0):
            index -= 1
            if not self.pool.find([keys[index - start]]):
                count = index - first
        return max(count, 0)

    def can_admit(self, sequence: Sequence, num_pages: int) -> bool:
        """Sequences that share a window need one each as they move on, and a preempted one might find none left.

        Its whole prefix would be computed again, so it rather waits until there is room for all, and for that window.
        """
        if self._claims and num_pages > self._sight:
            claimed = sum(self._claims.values()) + self._claim(sequence, num_pages)
            if claimed + self._sight > self.pool.num_pages:
                return False
        return self.can_resume(sequence, num_pages)

    def can_resume(self, sequence: Sequence, num_pages: int) -> bool:
        first, found = self._in_sight(sequence, num_pages)
        num_new = self._num_wanted(sequence, first) - len(found)
        return self.pool.can_take(found, num_new, given_up=set(sequence.window_pages) - set(found))

    def resume(self, sequence: Sequence, num_pages: int) -> None:
        """Exchange its pages for those that it needs after skipping so many."""
        first, found = self._in_sight(sequence, num_pages)
        self.pool.share(found)
        self.pool.keep(found)
        self._let_go(sequence, len(sequence.window_pages))
        sequence.first_window_page, sequence.window_pages = first, found
        self._claims[sequence] = self._claim(sequence, num_pages)
        self.grow(sequence)

    def grow(self, sequence: Sequence) -> bool:
        """Whether it now has all that it needs."""
        return self.pool.extend(sequence.window_pages, self._num_wanted(sequence, sequence.first_window_page))

    def most_held(self, sequence: Sequence) -> int:
        """What the memory plan counts on, lent pages included."""
        return window_pages_held(self._window, max(self._step_tokens, sequence.request.prompt.longest_whole_span))

    def mark(self, sequence: Sequence, marks: list[int]) -> None:
        """Each costs a window, so only the first, the last item's and the last few are taken."""
        last_item = [span.stop for span in sequence.request.prompt.spans[-1:]]
        self._marks[sequence] = {mark // PAGE_SIZE for mark in (*marks[:1], *last_item, *marks[-_LAST_MARKS:])}

    def mark_fork(self, sequence: Sequence, position: int) -> None:
        self._marks[sequence].add(position // PAGE_SIZE)

    def commit(self, sequence: Sequence, first_filled: int, keys: list[bytes]) -> None:
        """Publish the pages that a step has filled, and release those that it has left behind."""
        pages = sequence.window_pages
        for index, key in enumerate(keys, first_filled - sequence.first_window_page):
            if found := self.pool.find([key]):  # the copy that others can find is the one to hold on to
                self.pool.share(found)
                self.pool.release([pages[index]])
                pages[index] = found[0]
            self.pool.publish(pages[index], key)
        # One token back, where another answer to the same prompt may have to start.
        last_start = (sequence.num_computed - 1) // PAGE_SIZE
        if (count := last_start - self._sight - sequence.first_window_page) > 0:
            self._let_go(sequence, count)

    def release(self, sequence: Sequence) -> None:
        self.pool.keep(sequence.window_pages)
        self.pool.release(sequence.window_pages)
        sequence.first_window_page, sequence.window_pages = 0, []
        self._marks.pop(sequence, None)
        del self._claims[sequence]

    def _let_go(self, sequence: Sequence, count: int) -> None:
        pages, marks = sequence.window_pages[:count], self._marks.get(sequence, ())
        numbered = enumerate(pages, sequence.first_window_page)
        self.pool.keep(page for index, page in numbered if any(0 < mark - index <= self._sight for mark in marks))
        self.pool.let_pass(pages)
        del sequence.window_pages[:count]
        sequence.first_window_page += count

    def _in_sight(self, sequence: Sequence, num_pages: int) -> tuple[int, list[int]]:
        first = max(num_pages - self._sight, 0)
        return first, self.pool.find(sequence.page_keys(first, num_pages)) if num_pages else []

    def _claim(self, sequence: Sequence, num_skipped: int) -> int:
        """The pages of its own that it will decode with: for its tokens so far, and in place of shared ones."""
        answer_pages = -(-(sequence.request.params.max_tokens or self._window) // PAGE_SIZE)
        num_own = sequence.num_pages_needed - num_skipped + min(num_skipped, answer_pages)
        return min(num_own, window_pages_held(self._window, 1))

    def _num_wanted(self, sequence: Sequence, first: int) -> int:
        return min(sequence.num_pages_needed - first, self.most_held(sequence))
