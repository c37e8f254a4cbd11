"""A request's work on other threads. What waits or runs long there asks `current_work`, and ends if that is left."""

import asyncio
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

from omnizoo.quota import Claim, Quota

T = TypeVar("T")

_threads = Quota(0, slots=512)


class Work:
    def __init__(self, priority: int = 0) -> None:
        self.priority = priority
        self.is_cancelled = False
        self._interruptions: list[Callable[[], object]] = []
        self._lock = threading.Lock()

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        """On the calling thread, as the current work."""
        token = _current.set(self)
        try:
            self.check()
            return function(*arguments)
        finally:
            _current.reset(token)

    def cancel(self) -> None:
        """From any thread."""
        with self._lock:
            self.is_cancelled = True
            for interrupt in self._interruptions:
                interrupt()

    def check(self) -> None:
        if self.is_cancelled:
            raise CancelledError

    @contextmanager
    def interrupted_by(self, interrupt: Callable[[], object]) -> Iterator[None]:
        """`interrupt` must end the body's wait. Once the body has ended well, it has not been called and never is."""
        with self._lock:
            self.check()
            self._interruptions.append(interrupt)
        try:
            yield
        finally:
            with self._lock:
                self._interruptions.remove(interrupt)
            self.check()  # in place of whatever error the interruption caused

    def wait_for(self, claim: Claim) -> None:
        with self.interrupted_by(claim.granted.cancel):
            claim.granted.result()


_current: ContextVar[Work] = ContextVar("work")


def current_work() -> Work:
    """On a caller's own thread, work that only Ctrl-C can end."""
    return _current.get(None) or Work()


@contextmanager
def on_threads(calls: Sequence[Callable[[], T]], num_threads: int, name: str) -> Iterator[list[Future[T]]]:
    """Each call's outcome. Leaving cancels those that have not ended."""
    works, threads = [Work() for _ in calls], ThreadPoolExecutor(num_threads, name)
    try:
        yield [threads.submit(work.run, call) for work, call in zip(works, calls, strict=True)]
    finally:
        for work in works:
            work.cancel()
        threads.shutdown(cancel_futures=True)


async def off_loop(function: Callable[..., T], *arguments: Any) -> T:
    """`asyncio.to_thread`, but cancelling it cancels the work.

    Each call gets a thread that ends with it. A pool's few would all be waiting for decoders, and its many would stay.
    """
    work, result = Work(), Future[T]()

    def run() -> None:
        with turn:
            if result.set_running_or_notify_cancel():
                try:
                    result.set_result(work.run(function, *arguments))
                except BaseException as error:
                    result.set_exception(error)

    turn = _threads.claim(0)
    try:
        await granted(turn)
        threading.Thread(target=copy_context().run, args=(run,), name="omnizoo-work").start()
    except BaseException:
        turn.release()
        raise
    try:
        return await asyncio.wrap_future(result)
    finally:
        work.cancel()
        result = Future()  # an error refers to both frames, which would keep the arguments until a collection


async def granted(claim: Claim) -> None:
    if not claim.granted.done():
        await asyncio.wrap_future(claim.granted)
