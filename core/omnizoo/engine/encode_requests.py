"""Media that are encoded for their rows alone, with no prompt round them."""

from collections.abc import Iterable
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
    """Cancelling it withdraws the request."""
    pinned: bool = False


class EncodeRequests:
    def __init__(self, cache: EncoderCache) -> None:
        self._cache = cache
        self._open: dict[EncodeRequest, None] = {}

    def add(self, requests: Iterable[EncodeRequest]) -> None:
        self._open |= dict.fromkeys(requests)

    def serve(self) -> bool:
        """Whether any request was settled."""
        before, full = len(self._open), False
        for request in list(self._open):
            if request.result.cancelled():
                self.settle(request, None)
                continue
            if not request.pinned and not full:
                request.pinned = self._cache.try_pin(request, [request.item], request.variant)
                full = not request.pinned
            if request.pinned and self._cache.is_ready(request):
                self.settle(request, self._cache.rows(request, request.item))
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
