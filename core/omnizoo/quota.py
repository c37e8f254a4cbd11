"""Bytes and threads that requests share: work claims its part before it allocates, and waits its turn if it must."""

import heapq
import itertools
import math
import threading
import time
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, Self

from omnizoo.types import InputError

Rank = tuple[int, int]

_PRIORITY_STEP_NS = 600 * 10**9
"""A step of priority counts as arriving this much later, so that no stream of urgent requests can starve another."""
_EXPRESS_SHARE = 8
_AHEAD_OF_ALL = -(1 << 40)
_arrivals = itertools.count()


class BusyError(InputError):
    """It would fit, but not beside the work that is under way."""


def rank_now(priority: int) -> Rank:
    """The lowest is served first."""
    return time.monotonic_ns() + priority * _PRIORITY_STEP_NS, next(_arrivals)


def capacity_for(largest: int) -> int:
    """Of a quota that takes a claim of this size."""
    return -(-largest * _EXPRESS_SHARE // (_EXPRESS_SHARE - 1))


@dataclass
class _Lane:
    free_bytes: float
    free_slots: float

    def take(self, claim: "Claim") -> bool:
        if claim.num_bytes > self.free_bytes or not self.free_slots:
            return False
        self.free_bytes -= claim.num_bytes
        self.free_slots -= 1
        claim.lane = self
        return True


class Claim:
    """Release it in any case: that also withdraws one that still waits."""

    def __init__(self, quota: "Quota", num_bytes: int) -> None:
        self.num_bytes = num_bytes
        self.granted: Future[None] = Future()
        self.lane: _Lane | None = None
        self.is_released = False
        self._quota = quota

    def shrink(self, num_bytes: int) -> None:
        self._quota.give_back(self, num_bytes)

    def release(self) -> None:
        self._quota.give_back(self, None)
        self.granted.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class _Waiter(NamedTuple):
    claim: Claim
    held_bytes: int


class Quota:
    """Claims are granted in the order of their rank, so a large one never starves.

    An eighth of the bytes and a quarter of the slots are an express lane, so a small claim never waits for a large one.
    Unless it `is_strict`, work that needs more than the largest claim takes that, and so has the main lane to itself.
    """

    def __init__(
        self, capacity_bytes: int, slots: int | None = None, *, express: bool = True, is_strict: bool = True
    ) -> None:
        self.is_strict = is_strict
        set_aside = capacity_bytes // _EXPRESS_SHARE * express
        self.largest_claim, self.largest_small_claim = capacity_bytes - set_aside, set_aside // 2
        self._express = _Lane(set_aside, math.inf if slots is None else math.ceil(slots / 4))
        self._main = _Lane(self.largest_claim, math.inf if slots is None else slots - self._express.free_slots)
        self._small: list[tuple[Rank, Claim]] = []
        self._large: list[tuple[Rank, Claim]] = []
        self._waiters: list[_Waiter] = []
        self._lock = threading.RLock()  # a finaliser may release a claim at any time

    def share_for(self, num_bytes: int) -> int:
        """What work of this size claims."""
        return num_bytes if self.is_strict else min(num_bytes, self.largest_claim)

    def claim(self, num_bytes: int, priority: int = 0, *, small: bool = True) -> Claim:
        """Wait for its `granted`. Without `small`, it stays out of the express lane whatever its size."""
        assert num_bytes <= self.largest_claim
        claim = Claim(self, num_bytes)
        with self._lock:
            queue = self._small if small and num_bytes <= self.largest_small_claim else self._large
            heapq.heappush(queue, (rank_now(priority), claim))
        self._grant()
        return claim

    def claim_now(self, num_bytes: int) -> Claim | None:
        """Ahead of all that wait, or not at all."""
        claim = Claim(self, num_bytes)
        with self._lock:
            if not (self._main.take(claim) or (num_bytes <= self.largest_small_claim and self._express.take(claim))):
                return None
        claim.granted.set_result(None)
        return claim

    def claim_more(self, num_bytes: int, held_bytes: int) -> Claim | None:
        """For work that already holds a part. None if it cannot have it now, and must not wait.

        Such claims go ahead of all others, and wait only if each fits beside what all their owners hold. So the first
        is granted at the latest when the work that does not wait has ended. Nor may they fill the express lane.
        """
        if not held_bytes:
            return self.claim(num_bytes)
        with self._lock:
            self._waiters = [one for one in self._waiters if not (one.claim.lane or one.claim.is_released)]
            pairs = [(num_bytes, held_bytes), *((claim.num_bytes, held) for claim, held in self._waiters)]
            most, small = max(wanted for wanted, _ in pairs), self.largest_small_claim
            in_express = sum(held for wanted, held in pairs if held <= small < wanted)
            if most + sum(held for _, held in pairs) > self.largest_claim or in_express > small:
                return self.claim_now(num_bytes)
            self._waiters.append(_Waiter(claim := self.claim(num_bytes, _AHEAD_OF_ALL), held_bytes))
            return claim

    def give_back(self, claim: Claim, kept_bytes: int | None) -> None:
        """All but `kept_bytes`, or with None its slot too."""
        with self._lock:
            lane, kept = claim.lane, min(kept_bytes or 0, claim.num_bytes)
            if kept_bytes is None:
                claim.lane, claim.is_released = None, True
            if lane:
                lane.free_bytes += claim.num_bytes - kept
                lane.free_slots += kept_bytes is None
            claim.num_bytes = kept
        self._grant()

    def _grant(self) -> None:
        while claim := self._take_next():
            with suppress(InvalidStateError):  # its owner has stopped waiting, and releases it
                claim.granted.set_result(None)

    def _take_next(self) -> Claim | None:
        with self._lock:
            for queue in (self._small, self._large):
                while queue and queue[0][1].is_released:
                    heapq.heappop(queue)
            first = min(self._small, self._large, key=lambda queue: queue[0][0] if queue else (math.inf, 0))
            for lane, queue in ((self._express, self._small), (self._main, first)):
                if queue and lane.take(queue[0][1]):
                    return heapq.heappop(queue)[1]
            return None
