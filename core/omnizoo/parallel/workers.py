"""Rank 0's side of the worker processes: starting them, giving orders, noticing a death or a stop, and ending them."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue

import torch

from omnizoo.parallel.collectives import Collectives
from omnizoo.parallel.messages import INTERRUPT, Command, Outcome, dumps, loads
from omnizoo.types import EngineError
from omnizoo.watchdog import Watchdog

_STOPPED_SECONDS = 10.0
"""A worker that a signal has stopped is known not to be working, so it does not get the time that a step gets."""
_DYING_SECONDS = 5.0
"""A process that is stuck in a driver outlasts even SIGKILL."""


def order(command: Command, *arguments: object, handles: Mapping[int, Hashable] | None = None) -> bytes:
    """The arguments are read apart, so that a worker which cannot read them still knows what it has failed at."""
    return dumps((command, dumps(arguments, handles)))


class Line:
    """To one worker, which answers each order in turn."""

    def __init__(self, end: socket.socket, on_reply: Callable[[Outcome], None], on_end: Callable[[], None]) -> None:
        self._connection = Connection(end.detach())
        self._sending = threading.Lock()
        self._replies: SimpleQueue[Outcome] = SimpleQueue()
        self._on_reply, self._on_end = on_reply, on_end

    def send(self, message: bytes) -> None:
        with self._sending, suppress(OSError):  # `receive` tells of a worker that has gone
            self._connection.send_bytes(message)

    def receive(self) -> Outcome:
        reply = self._replies.get()
        if reply is _GONE:
            self._replies.put(reply)
        return reply

    def listen(self, device: torch.device) -> None:
        with suppress(EOFError, OSError):
            while True:
                data = self._connection.recv_bytes()
                try:
                    reply = loads(data, device)
                except Exception as error:
                    reply = Outcome(error=error)
                self._on_reply(reply)
                self._replies.put(reply)
        self._on_end()
        self._replies.put(_GONE)
        with self._sending:
            self._connection.close()


_GONE = Outcome(error=EngineError("A worker has gone."))


class Workers:
    """Each has one line for the engine's thread, and one for adapters, which are read while steps go on."""

    def __init__(self, size: int, device: torch.device, num_threads: int) -> None:
        self.end: str | None = None
        """Why the workers are gone."""
        self.in_step = False
        """Whether the ranks wait for each other now."""
        self.lines: list[Line] = []
        self.adapter_lines: list[Line] = []
        self._ending = threading.RLock()  # the collector may shut the engine down on a thread that holds it
        self._watchdogs: list[Watchdog] = []
        self._processes: list[subprocess.Popen[bytes]] = []
        folder = tempfile.mkdtemp(prefix="omnizoo-ranks-")
        self.collectives = Collectives(folder, 0, size, device)
        self._kill = weakref.finalize(self, _kill, self._processes, folder, os.getpid())
        try:
            for rank in range(1, size):
                self._start(rank, folder, device, num_threads)
        except BaseException:
            self.close()
            raise

    def ask(self, lines: Sequence[Line], message: bytes) -> None:
        """Have all workers do the same, and raise the first error."""
        for line in lines:
            line.send(message)
        self.check([line.receive() for line in lines])

    def check(self, replies: Sequence[Outcome]) -> None:
        if self.end:
            raise EngineError(self.end)
        for reply in replies:
            if reply.error:
                raise reply.error

    def join(self) -> None:
        """Form a new group. The meeting itself would wait minutes for a dead worker, so it has its own thread."""
        errors: list[Exception] = []

        def meet() -> None:
            try:
                self.collectives.join()
            except Exception as error:
                errors.append(error)

        self.collectives.leave()
        meeting = threading.Thread(target=meet, name="omnizoo-ranks", daemon=True)
        meeting.start()
        self.ask(self.lines, order("join"))
        while meeting.is_alive() and not self.end:
            meeting.join(0.1)
        self.check([Outcome(error=error) for error in errors])

    def interrupt(self) -> None:
        for line in self.lines:
            line.send(INTERRUPT)
        self.collectives.interrupt()

    def close(self, reason: str = "The engine was shut down.") -> None:
        with self._ending:
            if self.end is None:
                self.end = reason
                for watchdog in self._watchdogs:
                    watchdog.cancel()
                self._kill()
                self.collectives.interrupt()

    def _start(self, rank: int, folder: str, device: torch.device, num_threads: int) -> None:
        ours, theirs = zip(socket.socketpair(), socket.socketpair(), strict=True)
        descriptors = [end.fileno() for end in theirs]
        arguments = map(str, (folder, rank, os.getpid(), *descriptors))
        threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(num_threads))
        with theirs[0], theirs[1]:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "omnizoo.parallel.worker", *arguments],
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                env={**os.environ, **threads, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                start_new_session=True,  # Ctrl-C is the parent's business
            )
        self._processes.append(process)
        self._watch(rank, process.pid)
        self.lines.append(Line(ours[0], self._notice, lambda: self._mourn(rank, process)))
        self.adapter_lines.append(Line(ours[1], lambda reply: None, lambda: self._mourn(rank, process)))
        for line in (self.lines[-1], self.adapter_lines[-1]):
            threading.Thread(target=line.listen, args=(device,), name=f"omnizoo-rank-{rank}", daemon=True).start()

    def _watch(self, rank: int, pid: int) -> None:
        latest: os.waitid_result | None = None

        def current_stop() -> object:
            """Each stop and each continuation is reported once."""
            nonlocal latest
            with suppress(ChildProcessError):
                latest = os.waitid(os.P_PID, pid, os.WSTOPPED | os.WCONTINUED | os.WNOHANG) or latest
            return latest if latest and latest.si_code == os.CLD_STOPPED else None

        if hasattr(os, "waitid"):  # macOS has it from Python 3.13 on
            reason = (
                f"The tensor-parallel worker of rank {rank} (process {pid}) was stopped by a signal, and not continued "
                f"within {_STOPPED_SECONDS:g} seconds. Start a new engine."
            )
            self._watchdogs.append(watchdog := Watchdog(_STOPPED_SECONDS, current_stop, lambda: self.close(reason)))
            watchdog.start()

    def _notice(self, reply: Outcome) -> None:
        if reply.error and self.in_step:
            self.interrupt()

    def _mourn(self, rank: int, process: subprocess.Popen[bytes]) -> None:
        with suppress(subprocess.TimeoutExpired):
            process.wait(2)
        status = process.returncode
        how = f"was killed by signal {-status}" if status and status < 0 else f"ended with status {status}"
        self.close(
            f"The tensor-parallel worker of rank {rank} (process {process.pid}) {how}. "
            "Check that memory did not run out, and start a new engine."
        )


def _kill(processes: Sequence[subprocess.Popen[bytes]], folder: str, owner: int) -> None:
    if os.getpid() == owner:  # not in a fork that exits
        for process in processes:
            process.kill()
        for process in processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(_DYING_SECONDS)
        shutil.rmtree(folder, ignore_errors=True)
