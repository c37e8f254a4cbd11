"""Calls to a worker and their results, over a socket. Large bytes stay here, and the worker asks for their parts."""

import io
import pickle
import socket
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

_PART_BYTES = 1 << 18


class _Wanted(NamedTuple):
    number: int
    start: int
    stop: int


@dataclass(frozen=True)
class Borrowed:
    """What a worker gets in place of large bytes. It can be read until the call ends."""

    channel: socket.socket
    number: int
    num_bytes: int

    def open(self) -> io.BufferedReader:
        return io.BufferedReader(_BorrowedFile(self), _PART_BYTES)


class _BorrowedFile(io.RawIOBase):
    def __init__(self, source: Borrowed) -> None:
        self._source, self._position = source, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max((0, self._position, self._source.num_bytes)[whence] + offset, 0)
        return self._position

    def readall(self) -> bytes:
        return self.read(max(self._source.num_bytes - self._position, 0))

    def readinto(self, buffer: Any) -> int:
        source, start = self._source, self._position
        target = memoryview(buffer).cast("B")[: max(source.num_bytes - start, 0)]
        self._position += len(target)
        if target:
            send(source.channel, _Wanted(source.number, start, self._position))
        while target:
            if not (count := source.channel.recv_into(target)):
                raise EOFError
            target = target[count:]
        return self._position - start


def call(channel: socket.socket, order: Any, seconds: float) -> Any:
    """The answer to `order`. Raises `TimeoutError`."""
    with channel.makefile("wb") as stream:
        (lender := _Lender(stream)).dump(order)
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        channel.settimeout(min(left, 1e9))
        if not isinstance(answer := receive(channel), _Wanted):
            return answer
        channel.sendall(lender.lent[answer.number][answer.start : answer.stop])
    raise TimeoutError


def send(channel: socket.socket, value: Any) -> None:
    with channel.makefile("wb") as stream:
        pickle.dump(value, stream, protocol=5)


def receive(channel: socket.socket) -> Any:
    with channel.makefile("rb") as stream:
        return _Borrower(stream, channel).load()


class _Lender(pickle.Pickler):
    def __init__(self, stream: io.BufferedWriter) -> None:
        super().__init__(stream, protocol=5)
        self.lent: list[memoryview] = []

    def persistent_id(self, value: Any) -> tuple[int, int] | None:
        if type(value) is not bytes or len(value) <= _PART_BYTES:
            return None
        self.lent.append(memoryview(value))
        return len(self.lent) - 1, len(value)


class _Borrower(pickle.Unpickler):
    def __init__(self, stream: io.BufferedReader, channel: socket.socket) -> None:
        super().__init__(stream)
        self._channel = channel

    def persistent_load(self, loan: Any) -> Borrowed:
        return Borrowed(self._channel, *loan)
