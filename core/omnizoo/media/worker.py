"""Native decoders run in processes that can be killed, so that one that hangs or crashes costs only its item."""

import atexit
import fcntl
import os
import pickle
import signal
import socket
import struct
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from omnizoo.types import InputError

ResultT = TypeVar("ResultT")

_MOST_WORKERS = 8
_MOST_IDLE = 4
_START_SECONDS = 120
_LENGTH = struct.Struct("Q")
# With the parent's import path. Its main module is not imported, so a script needs no `__main__` guard.
_PROGRAM = "import sys; sys.path[:] = sys.argv[2:]; from omnizoo.media.worker import serve; serve(int(sys.argv[1]))"


def run_in_worker(function: Callable[..., ResultT], *arguments: Any, seconds: float) -> ResultT:
    """The result of a module-level function, whose module must not import torch. Whatever fails is an `InputError`.

    `seconds` is `max_decode_seconds`. Arrays come back without being copied again; pass paths rather than content.
    """
    with _pool.slots:
        worker = _pool.take()
        try:
            result, complaint = worker.call(function, arguments, seconds)
        except BaseException:
            worker.kill()
            raise
        _pool.give_back(worker)
    if complaint is not None:
        raise InputError(complaint)
    return result  # type: ignore[no-any-return]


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
            if not self._started:
                self._started = _receive(self._channel)
            _send(self._channel, (function, arguments))
            self._channel.settimeout(min(seconds, 1e9))
            return _receive(self._channel)
        except TimeoutError:
            raise InputError(
                f"decoding it takes more than {seconds:g} s, which is max_decode_seconds in media_limits. "
                "Check that the file is whole, or raise the limit."
            ) from None
        except (EOFError, OSError):
            self.kill()
            raise InputError(
                f"its decoder crashed (exit status {self.process.returncode}). Check that the file is whole."
            ) from None

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()
        self.disconnect()

    def disconnect(self) -> None:
        self._channel.close()
        assert self.process.stdin is not None
        self.process.stdin.close()


class _Pool:
    def __init__(self) -> None:
        self._idle: list[_Worker] = []
        self.start_afresh()

    def start_afresh(self) -> None:
        """A forked child must not talk to its parent's workers."""
        for worker in self._idle:
            worker.disconnect()
        self._idle = []
        self._lock = threading.Lock()
        self.slots = threading.Semaphore(_MOST_WORKERS)

    def take(self) -> _Worker:
        with self._lock:
            while self._idle:
                if (worker := self._idle.pop()).process.poll() is None:
                    return worker
                worker.disconnect()
        return _Worker()

    def give_back(self, worker: _Worker) -> None:
        with self._lock:
            if len(self._idle) < _MOST_IDLE:
                return self._idle.append(worker)
        return worker.kill()

    def close(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop().kill()


_pool = _Pool()
atexit.register(_pool.close)
os.register_at_fork(after_in_child=_pool.start_afresh)


def serve(descriptor: int) -> None:
    """A worker's life."""
    # Standard input closes when the parent dies. The SIGIO that follows ends even a decoder stuck in native code.
    fcntl.fcntl(0, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(0, fcntl.F_SETFL, os.O_ASYNC)
    signal.signal(signal.SIGIO, signal.SIG_DFL if sys.platform == "linux" else lambda *_: os._exit(1))
    channel = socket.socket(fileno=descriptor)
    channel.settimeout(None)
    _send(channel, True)
    while True:
        _send(channel, _outcome(*_receive(channel)))


def _outcome(function: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[Any, str | None]:
    try:
        return function(*arguments), None
    except InputError as error:
        return None, str(error)
    except MemoryError:
        return None, "there is not enough memory to decode it. Pass a smaller one."
    except Exception as error:  # decoders raise many kinds
        reason = str(getattr(error, "strerror", None) or error).rstrip(".") or type(error).__name__
        return None, f"it cannot be decoded: {reason}. Check that the file is whole."


def _send(channel: socket.socket, value: Any) -> None:
    buffers: list[pickle.PickleBuffer] = []
    head = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    channel.sendall(_LENGTH.pack(1 + len(buffers)))
    for part in (memoryview(head), *(buffer.raw() for buffer in buffers)):
        channel.sendall(_LENGTH.pack(part.nbytes))
        if part.nbytes:
            channel.sendall(part)


def _receive(channel: socket.socket) -> Any:
    def read(count: int) -> bytearray:
        data = bytearray(count)
        rest = memoryview(data)
        while rest:
            if not (received := channel.recv_into(rest)):
                raise EOFError
            rest = rest[received:]
        return data

    def read_length() -> int:
        return int(_LENGTH.unpack(read(_LENGTH.size))[0])

    head, *buffers = [read(read_length()) for _ in range(read_length())]
    return pickle.loads(head, buffers=buffers)
