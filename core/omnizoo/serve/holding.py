"""What one request holds of the memory for bodies and downloads."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Self

from omnizoo.protocol.errors import RequestError
from omnizoo.quota import Claim, Quota, capacity_for
from omnizoo.startup.budgets import RequestQuotas
from omnizoo.startup.machine import LARGE_BYTES, trim_heap
from omnizoo.work import current_work, granted

_PASSING_COPIES = 1.75
"""Beside a body there are its parsed strings, and beside those a part's URL and its decoded file."""
_FIRST_STEP_SHARE = 16


def busy() -> RequestError:
    return RequestError("Other requests hold the memory for this one (--request-memory-bytes). Retry soon.", None, 429)


class Holding:
    """A wait on the event loop ends with 429 after `patience` seconds. So does one that could deadlock, at once."""

    def __init__(self, quotas: RequestQuotas, patience: float, make_room: Callable[[int], None] | None = None) -> None:
        """`make_room` frees the memory for parsing from what is stored in it, as far as a claim needs."""
        self.num_waits = 0
        self._kept, self._parsing = quotas
        self._patience, self._make_room = patience, make_room
        self._claims: list[Claim] = []
        self._num_bytes = self._most_bytes = self.body_bytes = 0
        self._is_closed = False
        self._lock = threading.Lock()

    async def wait_for(self, num_bytes: int) -> None:
        await self._granted(self._claim(num_bytes))

    def take(self, num_bytes: int) -> None:
        """Off the event loop."""
        current_work().wait_for(self._claim(num_bytes))

    def step_for(self, needed: int, most: int) -> int:
        """What to take of `most`, for content of unknown length: a little at first, and then much at once.

        If all grew bit by bit, they would fill the memory together, and none would have enough.
        """
        quota = self._kept
        first = quota.largest_small_claim // _FIRST_STEP_SHARE
        step = first if self._num_bytes < first and needed <= first else quota.largest_claim // 2
        return max(needed, min(step, most, quota.largest_claim - self._num_bytes))

    def give_back(self, num_bytes: int) -> None:
        """What was taken and is not needed."""
        with self._lock:
            before, self._num_bytes = self._kept.share_for(self._num_bytes), self._num_bytes - num_bytes
            excess = before - self._kept.share_for(self._num_bytes)
        for claim in reversed(self._claims):
            if not excess:
                break
            excess -= (freed := min(excess, claim.num_bytes))
            claim.shrink(claim.num_bytes - freed)

    def expect_body(self, num_bytes: int) -> None:
        """Refuse one that could never be parsed."""
        _share(self._parsing, int(_PASSING_COPIES * num_bytes))
        self.body_bytes = num_bytes

    @asynccontextmanager
    async def parsing(self, copies: float = _PASSING_COPIES) -> AsyncIterator[None]:
        """Room for passing copies of the body. Wait for nothing within."""
        if not self.body_bytes:
            yield
            return
        share = _share(self._parsing, int(copies * self.body_bytes))
        if self._make_room:
            self._make_room(share)
        with self._parsing.claim(share) as claim:
            await self._granted(claim)
            yield

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        for claim in reversed(self._claims):
            claim.release()
        if max(self._most_bytes, (1 + _PASSING_COPIES) * self.body_bytes) > LARGE_BYTES:
            threading.Thread(target=trim_heap).start()

    async def _granted(self, claim: Claim) -> None:
        try:
            async with asyncio.timeout(self._patience):
                await granted(claim)
        except TimeoutError:
            raise busy() from None

    def _claim(self, num_bytes: int) -> Claim:
        with self._lock:
            held, total = self._kept.share_for(self._num_bytes), self._num_bytes + num_bytes
            more = _share(self._kept, total) - held
            if self._is_closed or not (claim := self._kept.claim_more(more, held)):
                raise busy()
            self._claims.append(claim)
            self._num_bytes, self._most_bytes = total, max(self._most_bytes, total)
            self.num_waits += not claim.granted.done()
        return claim


def _share(quota: Quota, num_bytes: int) -> int:
    if (share := quota.share_for(num_bytes)) > quota.largest_claim:
        raise RequestError(
            f"Reading this request takes {num_bytes >> 20} MiB or more, and the memory plan allows one "
            f"{quota.largest_claim >> 20}. Send less, raise --memory, or set --request-memory-bytes to "
            f"{2 * capacity_for(num_bytes)} or more.",
            None,
            413,
        )
    return share
