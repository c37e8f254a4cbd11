"""Media that are encoded for their rows alone, with no prompt round them."""

from collections import Counter
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field

from torch import Tensor

from omnizoo.engine.encoder_cache import EncoderCache
from omnizoo.engine.encoding import ITEMS_FOR_EACH
from omnizoo.engine.failures import detached
from omnizoo.model.model import Variant
from omnizoo.prompt.items import MediaItem
from omnizoo.quota import Rank, rank_now


@dataclass(eq=False)
class EncodeRequest:
    item: MediaItem
    variant: Variant
    call: object
    """The same for the items that one caller waits for."""
    result: Future[Tensor] = field(default_factory=Future)
    """Cancelling it withdraws the request."""
    pinned: bool = False
    priority: int = 0
    rank: Rank = field(default_factory=lambda: rank_now(0))


class EncodeRequests:
    def __init__(self, cache: EncoderCache) -> None:
        self._cache = cache
        self._open: dict[EncodeRequest, None] = {}

    def add(self, requests: Iterable[EncodeRequest]) -> None:
        self._open |= dict.fromkeys(requests)

    def serve(self) -> bool:
        """Whether any request was settled."""
        before, full, begun = len(self._open), False, Counter[int]()
        for request in list(self._open):
            if request.result.cancelled():
                self.settle(request, None)
                continue
            if not request.pinned and not full and begun[id(request.call)] < ITEMS_FOR_EACH:
                request.pinned = self._cache.try_pin(request, [request.item], request.variant)
                full = not request.pinned
            if request.pinned and self._cache.is_ready(request):
                self.settle(request, self._cache.rows(request, request.item))
            else:
                begun[id(request.call)] += request.pinned
        return len(self._open) < before

    def settle(self, request: EncodeRequest, outcome: Tensor | Exception | None) -> None:
        del self._open[request]
        self._cache.release(request)
        if request.result.set_running_or_notify_cancel():
            if isinstance(outcome, Tensor):
                request.result.set_result(outcome)
            else:
                request.result.set_exception(outcome and detached(outcome))

    def close(self, error: Exception) -> None:
        for request in list(self._open):
            self.settle(request, error)
