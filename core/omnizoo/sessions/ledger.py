"""The memory that one engine's sessions hold between their calls, and its return when they go idle."""

import threading
import time
from dataclasses import dataclass
from typing import Generic, TypeVar
from weakref import WeakSet

from omnizoo.types import InputError

T = TypeVar("T")


@dataclass(kw_only=True, eq=False)
class Account(Generic[T]):
    content: T | None
    """None once the session has ended."""
    ending: str = ""
    num_bytes: int = 0
    idle_since: float | None
    """None during a call."""


class Ledger(Generic[T]):
    """Idle sessions are ended whenever any session is used, which is as soon as their memory could matter."""

    def __init__(self, capacity_bytes: int, idle_seconds: float) -> None:
        self._capacity_bytes = capacity_bytes
        self._idle_seconds = idle_seconds
        self._accounts: WeakSet[Account[T]] = WeakSet()
        self._lock = threading.RLock()

    def open(self, content: T) -> Account[T]:
        account = Account(content=content, idle_since=time.monotonic())
        with self._lock:
            self._accounts.add(account)
        return account

    def begin_call(self, account: Account[T]) -> T:
        with self._lock:
            for other in list(self._accounts):
                if other.idle_since is not None and time.monotonic() - other.idle_since > self._idle_seconds:
                    reason = f"expired after {self._idle_seconds:g} idle seconds (session_idle_seconds)"
                    self.close(other, reason)
            content = self.content(account)
            account.idle_since = None
            return content

    def content(self, account: Account[T]) -> T:
        if (content := account.content) is None:
            raise InputError(f"This session {account.ending}. Start a new one.")
        return content

    def reserve(self, account: Account[T], num_bytes: int) -> None:
        with self._lock:
            others = sum(other.num_bytes for other in self._accounts if other is not account)
            if others + num_bytes > self._capacity_bytes:
                raise InputError(
                    f"This session would hold {num_bytes:,} bytes and the others hold {others:,}, but the memory plan "
                    f"has {self._capacity_bytes:,} for sessions. Close a session, or raise session_memory_bytes."
                )
            account.num_bytes = num_bytes

    def end_call(self, account: Account[T], content: T, num_bytes: int) -> None:
        with self._lock:
            if account.content is not None:
                account.content, account.num_bytes, account.idle_since = content, num_bytes, time.monotonic()

    def close(self, account: Account[T], reason: str) -> None:
        with self._lock:
            if account.content is not None:
                account.content, account.ending = None, reason
                self._accounts.discard(account)
