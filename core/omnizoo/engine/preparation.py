"""One item on its way to the encoder: it waits for memory, and is then decoded and cut up on another thread."""

import hashlib
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from dataclasses import fields
from itertools import islice

import torch
from torch import Tensor

from omnizoo.engine.encoder_cache import Entry, Holder
from omnizoo.model.encoder import bytes_of, staged
from omnizoo.plugin import Piece
from omnizoo.startup.budgets import Budgets
from omnizoo.startup.machine import LARGE_BYTES, trim_heap
from omnizoo.types import EngineError
from omnizoo.work import Work


class Preparation:
    """Of an entry, from one holder's item. Its public methods run on the engine's thread."""

    def __init__(
        self,
        entry: Entry,
        holder: Holder,
        budgets: Budgets,
        threads: Executor,
        wake: Callable[[], None],
        device: torch.device,
    ) -> None:
        self.entry, self.holder, self.item = entry, holder, entry.holders[holder]
        self.costs = self.item.layout.piece_costs
        self.ready: deque[Piece | int] = deque()
        """A number stands for the earlier piece of the item that is equal, such as a blank tile or a still frame."""
        self.outputs: list[Tensor] = []
        self.error: Exception | None = None
        self._threads, self._wake, self._device = threads, lambda _: wake(), device
        self._work = Work(holder.priority)
        self._pieces: Iterator[Piece] | None = None
        self._preparing: Future[list[Piece | int]] | None = None
        self._num_ordered = 0
        self._seen: dict[tuple[object, ...], int] = {}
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
        self._preparing = self._threads.submit(self._work.run, self._prepare, first, count, is_last)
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

    def _prepare(self, first: int, count: int, is_last: bool) -> list[Piece | int]:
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
        return [self._or_earlier(piece, index) for index, piece in enumerate(pieces, first)]

    def _or_earlier(self, piece: Piece, index: int) -> Piece | int:
        key = _content_key(piece) if len(self.costs) > 1 else None
        earliest = index if key is None else self._seen.setdefault(key, index)
        return staged(piece, self._device) if earliest == index else earliest

    def _let_go(self) -> None:
        self._forget_media()
        self._claim.release()

    def _forget_media(self) -> None:
        self._pieces = None
        if self._num_ordered and self._is_large:
            self._is_large = False
            trim_heap()


def _content_key(piece: Piece) -> tuple[object, ...] | None:
    """None if it carries more beside its values than numbers and names."""
    others = tuple(getattr(piece, field.name) for field in fields(piece) if field.name != "values")
    if not _is_plain(others):
        return None
    values = piece.values
    return type(piece), others, values.shape, values.dtype, hashlib.sha256(bytes_of(values).data).digest()


def _is_plain(value: object) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, tuple) else isinstance(value, int | float | str | None)
