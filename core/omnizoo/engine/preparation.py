"""One item on its way to the encoder: it waits for memory, and is then decoded and cut up on another thread."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from itertools import islice

from torch import Tensor

from omnizoo.engine.encoder_cache import Entry, Holder
from omnizoo.plugin import Piece
from omnizoo.startup.budgets import Budgets
from omnizoo.startup.machine import LARGE_BYTES, trim_heap
from omnizoo.types import EngineError
from omnizoo.work import Work


class Preparation:
    """Of an entry, from one holder's item. Its public methods run on the engine's thread."""

    def __init__(
        self, entry: Entry, holder: Holder, budgets: Budgets, threads: Executor, wake: Callable[[], None]
    ) -> None:
        self.entry, self.holder, self.item = entry, holder, entry.holders[holder]
        self.costs = self.item.layout.piece_costs
        self.ready: deque[Piece] = deque()
        self.outputs: list[Tensor] = []
        self.error: Exception | None = None
        self._threads, self._wake = threads, lambda _: wake()
        self._work = Work(holder.priority)
        self._pieces: Iterator[Piece] | None = None
        self._preparing: Future[list[Piece]] | None = None
        self._num_ordered = 0
        self._is_large = self.item.source is not None and self.item.source.loading_bytes > LARGE_BYTES
        self._claim = budgets.media.claim(budgets.cost_of(self.item), holder.priority)
        if not self._claim.granted.done():
            self._claim.granted.add_done_callback(self._wake)

    def collect(self) -> None:
        """Take the pieces that have been made. Raises what went wrong."""
        if self._preparing and self._preparing.done():
            preparing, self._preparing = self._preparing, None
            self.ready += preparing.result()

    def order(self, step_cost: int) -> None:
        """Have a step's worth made, once those before are taken."""
        first = self._num_ordered
        if self.error or self.ready or self._preparing or first == len(self.costs) or not self._claim.granted.done():
            return
        while self._num_ordered < len(self.costs) and step_cost > 0:
            step_cost -= self.costs[self._num_ordered]
            self._num_ordered += 1
        count, is_last = self._num_ordered - first, self._num_ordered == len(self.costs)
        self._preparing = self._threads.submit(self._work.run, self._prepare, count, is_last)
        self._preparing.add_done_callback(self._wake)

    def close(self) -> None:
        """Stop its work. Its memory counts as taken until the thread has let go."""
        self._work.cancel()
        self.ready.clear()
        if preparing := self._preparing:
            self._preparing = None
            preparing.add_done_callback(lambda _: self._let_go())
        else:
            self._let_go()

    def _prepare(self, count: int, is_last: bool) -> list[Piece]:
        item = self.item
        assert item.source is not None
        if self._pieces is None:
            self._pieces = iter(item.modality.preprocess(item.source.load_unchanged(item.digest), item.layout))
        self._work.check()
        pieces = list(islice(self._pieces, count + is_last))
        if len(pieces) != count:
            amount = "more" if len(pieces) > count else "fewer"
            raise EngineError(
                f"the plugin's preprocess() gives {amount} pieces than the {len(self.costs)} of layout()."
            )
        if is_last:
            self._forget_media()
            self._claim.shrink(sum(piece.values.nbytes for piece in pieces) * 2)  # with those being encoded
        return pieces

    def _let_go(self) -> None:
        self._forget_media()
        self._claim.release()

    def _forget_media(self) -> None:
        self._pieces = None
        if self._num_ordered and self._is_large:
            self._is_large = False
            trim_heap()
