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
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from omnizoo.media.decoders.channel import call, receive, send
from omnizoo.quota import Quota
from omnizoo.types import InputError
from omnizoo.work import current_work

ResultT = TypeVar("ResultT")

NUM_PROCESSES = 4
"""Unless more are allowed."""
_START_SECONDS = 120
_PROGRAM = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(int(sys.argv[1]))"
# A fixed threshold has glibc give large blocks back as they are freed.
_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "MALLOC_MMAP_THRESHOLD_": str(4 << 20)}

_num_processes = NUM_PROCESSES
_turns = Quota(0, _num_processes)
_idle: list["_Worker"] = []


def run_in_worker(function: Callable[..., ResultT], *arguments: Any, seconds: float, small: bool = False) -> ResultT:
    """The result of a module-level function, whose module must not import torch. Whatever fails is an `InputError`.

    `seconds` is `max_decode_seconds`. One worker is kept for `small` jobs. Large bytes arrive as `Borrowed`.
    """
    work = current_work()
    with _turns.claim(0, work.priority, small=small) as turn:
        work.wait_for(turn)
        worker = _idle_worker() or _Worker()
        try:
            with work.interrupted_by(worker.process.kill):
                outcome: ResultT | InputError = worker.call(function, arguments, seconds)
        except BaseException:
            worker.kill()
            raise
        _idle.append(worker)
    if isinstance(outcome, InputError):
        raise type(outcome)(*outcome.args)  # one that this frame held would keep the arguments until a collection
    return outcome


def allow_workers(count: int) -> None:
    """At least so many at once, from now on. Each starts only when it is needed."""
    global _num_processes, _turns
    if count > _num_processes:
        _num_processes, _turns = count, Quota(0, count)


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
                env=os.environ | _ENVIRONMENT,
                start_new_session=True,  # Ctrl-C is the parent's business
            )
        self._started = False

    def call(self, function: Callable[..., Any], arguments: tuple[Any, ...], seconds: float) -> Any:
        try:
            self._channel.settimeout(_START_SECONDS)
            self._started = self._started or receive(self._channel)
            return call(self._channel, (function, arguments), seconds)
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
    global _turns
    _turns = Quota(0, _num_processes)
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
    send(channel, True)
    while True:
        send(channel, _outcome(*receive(channel)))


def _outcome(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    try:
        with decoding("it"):
            return function(*arguments)
    except InputError as error:
        return type(error)(str(error))  # without the traceback, which would hold on to the pixels
