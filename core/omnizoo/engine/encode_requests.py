"""Media that are encoded for their rows alone, with no prompt round them."""

from concurrent.futures import Future
from dataclasses import dataclass, field

from torch import Tensor

from omnizoo.engine.encoder_cache import EncoderCache
from omnizoo.engine.failures import detached
from omnizoo.model.model import Variant
from omnizoo.prompt.items import MediaItem


@dataclass(eq=False)
class EncodeRequest:
    item: MediaItem
    variant: Variant
    result: Future[Tensor] = field(default_factory=Future)
    """Cancelling it withdraws the order."""
    pinned: bool = False


class EncodeRequests:
    def __init__(self, cache: EncoderCache) -> None:
        self._cache = cache
        self._open: dict[EncodeRequest, None] = {}

    def add(self, order: EncodeRequest) -> None:
        self._open[order] = None

    def serve(self) -> bool:
        """Whether any order was settled."""
        before, full = len(self._open), False
        for order in list(self._open):
            if order.result.cancelled():
                self.settle(order, None)
                continue
            if not order.pinned and not full:
                order.pinned = self._cache.try_pin(order, [order.item], order.variant)
                full = not order.pinned
            if order.pinned and self._cache.is_ready(order):
                self.settle(order, self._cache.rows(order, order.item))
        return len(self._open) < before

    def settle(self, order: EncodeRequest, outcome: Tensor | Exception | None) -> None:
        del self._open[order]
        self._cache.release(order)
        if order.result.set_running_or_notify_cancel():
            if isinstance(outcome, Tensor):
                order.result.set_result(outcome)
            else:
                order.result.set_exception(outcome and detached(outcome))

    def close(self, error: Exception) -> None:
        for order in list(self._open):
            self.settle(order, error)
