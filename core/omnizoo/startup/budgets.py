"""The parts of the memory plan that requests claim from as they come and go."""

from collections.abc import Sequence

from omnizoo.prompt.items import MediaItem
from omnizoo.quota import Quota, capacity_for
from omnizoo.startup.machine import LARGE_BYTES, trim_heap
from omnizoo.startup.memory import Sizing
from omnizoo.types import InputError
from omnizoo.work import current_work

ITEMS_AT_ONCE = 6
"""The most that are being decoded and cut up, each by a thread."""


class Budgets:
    def __init__(self, sizing: Sizing) -> None:
        self.media = Quota(sizing.media_bytes, ITEMS_AT_ONCE)
        self.requests = Quota(sizing.request_bytes)
        self.adapters = Quota(sizing.adapter_bytes, express=False)
        self._costs = sizing.media_costs

    def cost_of(self, item: MediaItem) -> int:
        """What it claims of `media`, from the start of its decoding until its last piece is encoded."""
        assert item.source is not None
        preparing = self._costs[item.modality.kind].preparing_bytes(item.source.size, item.layout.piece_costs)
        return item.source.loading_bytes + preparing

    def admit(self, items: Sequence[MediaItem]) -> None:
        """Refuse what could never be decoded, and hash the rest here, where that holds up nobody else."""
        for item in items:
            if item.source and (cost := self.cost_of(item)) > self.media.largest_claim:
                raise InputError(
                    f"{item.label}: decoding {item.source.size} takes {cost >> 20} MiB, and the memory plan allows "
                    f"one item {self.media.largest_claim >> 20}. Pass a smaller one, raise memory, or set "
                    f"media_memory_bytes to {capacity_for(cost)} or more."
                )
        work = current_work()
        for item in items:
            work.check()
            if item.source and not item.is_hashed and (num_bytes := item.source.hashing_bytes):
                with self.media.claim(num_bytes, work.priority) as claim:
                    work.wait_for(claim)
                    _ = item.key
                    if num_bytes > LARGE_BYTES:
                        trim_heap()
            _ = item.key
