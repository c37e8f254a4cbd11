"""The parts of the memory plan that requests claim from as they come and go."""

import sys
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch

from omnizoo.engine_args import EngineArgs
from omnizoo.prompt.items import MediaItem
from omnizoo.quota import Quota, capacity_for
from omnizoo.startup.machine import LARGE_BYTES, trim_heap, usable_bytes
from omnizoo.startup.memory import Sizing
from omnizoo.types import InputError
from omnizoo.work import current_work


class RequestQuotas(NamedTuple):
    """The halves of `request_bytes`. Work that holds `parsing` waits for nothing, so no slow client can keep it."""

    kept: Quota
    parsing: Quota

    @classmethod
    def of(cls, num_bytes: int, is_strict: bool) -> Self:
        return cls(*(Quota(num_bytes // 2, is_strict=is_strict) for _ in range(2)))


class Budgets:
    """Only a limit that the user gave refuses work that the machine has room for."""

    def __init__(self, sizing: Sizing, args: EngineArgs) -> None:
        is_strict = bool(args.memory or args.media_memory_bytes)
        self.media = Quota(sizing.media_bytes, sizing.items_at_once, is_strict=is_strict)
        self.request_quotas = RequestQuotas.of(sizing.request_bytes, bool(args.memory or args.request_memory_bytes))
        self.requests = self.request_quotas.kept
        adapter_bytes = sizing.adapter_bytes if args.memory or args.lora_memory_bytes else sys.maxsize
        self.adapters = Quota(adapter_bytes, express=False)
        self._costs = sizing.media_costs
        self._free_bytes = usable_bytes(torch.device("cpu"), 1)

    def cost_of(self, item: MediaItem) -> int:
        """What it claims of `media`, from the start of its decoding until its last piece is encoded."""
        return self.media.share_for(self._bytes_for(item))

    def admit(self, items: Sequence[MediaItem]) -> None:
        """Refuse what could never be decoded, and hash the rest here, where that holds up nobody else."""
        for item in items:
            if item.source and (cost := self._bytes_for(item)) > self.media.largest_claim:
                finding = f"{item.label}: decoding {item.source.size} takes {cost >> 20} MiB"
                if self.media.is_strict:
                    raise InputError(
                        f"{finding}, and the memory plan allows one item {self.media.largest_claim >> 20}. Pass a "
                        f"smaller one, raise memory, or set media_memory_bytes to {capacity_for(cost)} or more."
                    )
                if cost > self._free_bytes:
                    raise InputError(
                        f"{finding}, and this machine had {self._free_bytes >> 20} free. Pass a smaller one."
                    )
        work = current_work()
        for item in items:
            work.check()
            if item.source and not item.is_hashed and (num_bytes := item.source.hashing_bytes):
                with self.media.claim(self.media.share_for(num_bytes), work.priority) as claim:
                    work.wait_for(claim)
                    _ = item.digest
                    if num_bytes > LARGE_BYTES:
                        trim_heap()
            _ = item.digest, item.key

    def _bytes_for(self, item: MediaItem) -> int:
        assert item.source is not None
        preparing = self._costs[item.modality.kind].preparing_bytes(item.source.size, item.layout.piece_costs)
        return item.source.loading_bytes + preparing
