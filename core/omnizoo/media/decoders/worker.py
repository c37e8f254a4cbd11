"""Native decoders run in processes that can be killed, so that one that hangs or crashes costs only its item.

No library's pool will do. Those of multiprocessing run the user's script again unless it has a `__main__` guard, and
loky's cannot start in a daemonic process, such as a DataLoader's worker.
"""

import atexit
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from omnizoo.types import InputError

ResultT = TypeVar("ResultT")

_MOST_WORKERS = 8
_MOST_IDLE = 4
_START_SECONDS = 120
_PROGRAM = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(int(sys.argv[1]))"

_slots = threading.Semaphore(_MOST_WORKERS)
_idle: list["_Worker"] = []


def run_in_worker(function: Callable[..., ResultT], *arguments: Any, seconds: float) -> ResultT:
    """The result of a module-level function, whose module must not import torch. Whatever fails is an `InputError`.

    `seconds` is `max_decode_seconds`. Arrays come back without being copied again; pass paths rather than content.
    """
    with _slots:
        worker = _idle_worker() or _Worker()
        try:
            outcome: ResultT | InputError = worker.call(function, arguments, seconds)
        except BaseException:
            worker.kill()
            raise
        if len(_idle) < _MOST_IDLE:
            _idle.append(worker)
        else:
            worker.kill()
    if isinstance(outcome, InputError):
        raise outcome
    return outcome


@contextmanager
def decoding(subject: str) -> Iterator[None]:
    """Decoders raise many kinds of error, and all of them are the file's fault."""
    try:
        yield
    except InputError:
        raise
    except MemoryError:
        raise InputError("there is not enough memory to decode it. Pass a smaller one.") from None
    except Exception as error:
        reason = str(getattr(error, "strerror", None) or error).rstrip(".") or type(error).__name__
        raise InputError(f"{subject} cannot be decoded: {reason}. Check that the file is whole.") from None


class _Worker:
    def __init__(self) -> None:
        self._channel, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, str(theirs.fileno()), *map(str, sys.path)],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,  # decoders chatter
                env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,  # Ctrl-C is the parent's business
            )
        self._started = False

    def call(self, function: Callable[..., Any], arguments: tuple[Any, ...], seconds: float) -> Any:
        try:
            self._channel.settimeout(_START_SECONDS)
            self._started = self._started or _receive(self._channel)
            _send(self._channel, (function, arguments))
            self._channel.settimeout(min(seconds, 1e9))
            return _receive(self._channel)
        except TimeoutError:
            raise InputError(
                f"decoding it takes more than {seconds:g} s, which is max_decode_seconds in media_limits. "
                "Check that the file is whole, or raise the limit."
            ) from None
        except (EOFError, OSError, pickle.UnpicklingError):
            self.kill()
            raise InputError(
                f"its decoder crashed (exit status {self.process.returncode}). Check that the file is whole."
            ) from None

    def kill(self) -> None:
        """In a forked child, whose process it is not, this only closes the connection."""
        with self._channel, self.process:
            self.process.kill()


def _idle_worker() -> _Worker | None:
    with suppress(IndexError):
        while (worker := _idle.pop()).process.poll() is not None:
            worker.kill()
        return worker
    return None


def _start_afresh() -> None:
    """At exit, and in a forked child, which must not talk to its parent's workers."""
    global _slots
    _slots = threading.Semaphore(_MOST_WORKERS)
    while worker := _idle_worker():
        worker.kill()


atexit.register(_start_afresh)
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_start_afresh)


def serve(descriptor: int) -> None:
    """A worker's life."""
    import fcntl  # not at the top, since Windows lacks it

    # Standard input closes when the parent dies. The SIGIO that follows ends even a decoder stuck in native code.
    fcntl.fcntl(0, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(0, fcntl.F_SETFL, os.O_ASYNC)
    signal.signal(signal.SIGIO, signal.SIG_DFL if sys.platform == "linux" else lambda *_: os._exit(1))
    channel = socket.socket(fileno=descriptor)
    channel.settimeout(None)
    _send(channel, True)
    while True:
        _send(channel, _outcome(*_receive(channel)))


def _outcome(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    try:
        with decoding("it"):
            return function(*arguments)
    except InputError as error:
        return type(error)(str(error))  # without the traceback, which would hold on to the pixels


def _send(channel: socket.socket, value: Any) -> None:
    with channel.makefile("wb") as stream:
        pickle.dump(value, stream, protocol=5)


def _receive(channel: socket.socket) -> Any:
    with channel.makefile("rb") as stream:
        return pickle.load(stream)
