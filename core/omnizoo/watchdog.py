"""Noticing that something has stood still for too long."""

import threading
from collections.abc import Callable


class Watchdog:
    """Calls `on_stall` once, on its own thread, when `watched` has given the same object, not None, for `seconds`.

    It counts its own looks and reads no clock, so the time for which this process is suspended counts as one look.
    """

    def __init__(self, seconds: float, watched: Callable[[], object], on_stall: Callable[[], None]) -> None:
        self._cancelled = threading.Event()
        self.thread = threading.Thread(
            target=self._watch, args=(seconds, watched, on_stall), name="omnizoo-watchdog", daemon=True
        )

    def start(self) -> None:
        self.thread.start()

    def cancel(self) -> None:
        self._cancelled.set()

    def _watch(self, seconds: float, watched: Callable[[], object], on_stall: Callable[[], None]) -> None:
        interval = min(max(seconds / 10, 0.01), 1)
        before, waited = None, 0.0
        while not self._cancelled.wait(interval):
            now = watched()
            before, waited = now, (waited + interval if now is not None and now is before else 0.0)
            if waited >= seconds:
                on_stall()
                return
