"""What one request holds of the memory for bodies and downloads."""

import threading
from typing import Self

from omnizoo.protocol.errors import RequestError
from omnizoo.quota import Claim, Quota, capacity_for
from omnizoo.startup.machine import LARGE_BYTES, trim_heap
from omnizoo.work import current_work, granted


def busy() -> RequestError:
    return RequestError("Other requests hold the memory for this one (--request-memory-bytes). Retry soon.", None, 429)


class Holding:
    """One that holds little waits for more. One that holds much does not, since two such could wait for each other."""

    def __init__(self, quota: Quota) -> None:
        self._quota = quota
        self._claims: list[Claim] = []
        self._num_bytes = self._passing_bytes = self._most_bytes = 0
        self._is_closed = False
        self._lock = threading.Lock()

    @property
    def is_waiting(self) -> bool:
        return any(not claim.granted.done() or claim.granted.cancelled() for claim in self._claims[-1:])

    async def wait_for(self, kept_bytes: int, passing_bytes: int) -> None:
        """`passing_bytes` are needed only until `settle`."""
        self._passing_bytes += passing_bytes
        await granted(self._claim(kept_bytes + passing_bytes))

    def take(self, num_bytes: int) -> None:
        """Off the event loop."""
        current_work().wait_for(self._claim(num_bytes))

    def settle(self) -> None:
        for claim in self._claims:
            if freed := min(self._passing_bytes, claim.num_bytes):
                self._passing_bytes, self._num_bytes = self._passing_bytes - freed, self._num_bytes - freed
                claim.shrink(claim.num_bytes - freed)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        for claim in reversed(self._claims):
            claim.release()
        if self._most_bytes > LARGE_BYTES:
            threading.Thread(target=trim_heap).start()

    def _claim(self, num_bytes: int) -> Claim:
        quota, total = self._quota, self._num_bytes + num_bytes
        if total > quota.largest_claim:
            raise RequestError(
                f"Reading this request takes {total >> 20} MiB or more, and the memory plan allows one "
                f"{quota.largest_claim >> 20}. Send less, raise --memory, or set --request-memory-bytes to "
                f"{capacity_for(total)} or more.",
                None,
                413,
            )
        with self._lock:
            may_wait = self._num_bytes <= quota.largest_small_claim
            if self._is_closed or not (claim := quota.claim(num_bytes) if may_wait else quota.claim_now(num_bytes)):
                raise busy()
            self._claims.append(claim)
            self._num_bytes, self._most_bytes = total, max(self._most_bytes, total)
        return claim
