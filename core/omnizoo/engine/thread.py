"""The engine's thread. Other threads reach the engine only by posting functions to it."""

import atexit
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, TypeVar

import torch

from omnizoo.engine.engine import Engine
from omnizoo.engine.failures import detached
from omnizoo.log import logger
from omnizoo.model.device import made_current
from omnizoo.model.model import Model
from omnizoo.prompt.tokenizer import PromptTokenizer
from omnizoo.startup.config import EngineConfig
from omnizoo.types import EngineError
from omnizoo.watchdog import Watchdog

T = TypeVar("T")

_GRACE_SECONDS = 2.0
"""For the thread to end by itself."""


class _Call(NamedTuple):
    function: Callable[[Engine], Any]
    result: Future[Any]

    def run(self, engine: Engine) -> None:
        if self.result.set_running_or_notify_cancel():
            try:
                self.result.set_result(self.function(engine))
            except Exception as error:
                self.fail(error)
                raise

    def fail(self, error: Exception) -> None:
        with suppress(InvalidStateError):  # it was cancelled, or the other thread came first
            self.result.set_exception(error)


class EngineThread:
    def __init__(self, config: EngineConfig, model: Model, tokenizer: PromptTokenizer) -> None:
        self.stopped: EngineError | None = None
        """Why it takes no more work."""
        self._inbox: SimpleQueue[_Call | None] = SimpleQueue()
        self._lock, self._closing = threading.RLock(), threading.Lock()
        self._process = os.getpid()
        self._model = model
        self._work: object = None
        """The call that the thread is in, a new object for each step, or None while it waits for work."""
        self._has_stalled = False
        inbox, seconds = self._inbox, config.args.stall_seconds
        engine = Engine(config, model, tokenizer, wake=lambda: inbox.put(None))
        self._thread = threading.Thread(target=self._serve, args=(engine,), name="omnizoo-engine", daemon=True)
        self._watchdog = Watchdog(seconds, lambda: self._work, partial(self._give_up, engine, seconds))
        self._watchdog.start()
        self._thread.start()

    def post(self, function: Callable[[Engine], T]) -> Future[T]:
        """Run it between two steps. Raises `EngineError` if the engine has stopped."""
        result: Future[T] = Future()
        self.require_running()  # also before the lock, which a fork may have copied while it was held
        with self._lock:
            self.require_running()
            self._inbox.put(_Call(function, result))
        return result

    def require_running(self) -> None:
        if os.getpid() != self._process:
            raise EngineError(
                "This engine belongs to the process that started it, and a fork does not copy its thread. Start an "
                'engine in each process, best with multiprocessing\'s "spawn", or share one among threads.'
            )
        if self.stopped:
            raise EngineError(*self.stopped.args) from self.stopped.__cause__

    def stop(self) -> None:
        """Waits for the step in progress until it stalls, since exiting under running native code aborts a process."""
        if os.getpid() != self._process:
            return
        self._refuse_work(EngineError("The engine was shut down."))
        self._inbox.put(None)
        if threading.current_thread() in (self._thread, self._watchdog.thread):  # the collector runs on any thread
            atexit.register(self.stop)  # or nobody would wait while the weights are freed
            return
        self._thread.join(_GRACE_SECONDS)
        if self._thread.is_alive():
            self._model.abandon("The engine was shut down.")
        while self._thread.is_alive() and not self._has_stalled:
            self._thread.join(0.1)
        self._watchdog.cancel()  # it may be the last to hold the engine, and so the one that frees the caches
        self._watchdog.thread.join(_GRACE_SECONDS if self._has_stalled else None)

    def _refuse_work(self, reason: EngineError) -> EngineError:
        with self._lock:
            self.stopped = self.stopped or reason
            return self.stopped

    def _serve(self, engine: Engine) -> None:
        reason = EngineError("The engine stopped.")
        try:
            with torch.inference_mode(), made_current(self._model.kernels.device):
                while not self.stopped:
                    self._work = object()
                    self._read_inbox(engine, wait=not engine.step())
        except BaseException as error:
            if not self.stopped:  # or else the step has merely lost its workers or its requests
                logger.exception("The engine stopped.")
            reason = EngineError(f"The engine stopped after {type(error).__name__}: {error}")
            reason.__cause__ = detached(error)
        reason = self._refuse_work(reason)
        try:
            self._read_inbox(engine, wait=False)
        finally:
            self._work = object()
            self._close(engine, reason)
            self._model.close()
            self._watchdog.cancel()

    def _read_inbox(self, engine: Engine, wait: bool) -> None:
        self._work = None
        for call in self._take_calls(wait):
            self._work = call
            call.run(engine)

    def _take_calls(self, wait: bool) -> Iterator[_Call]:
        with suppress(Empty):  # the watchdog has taken the rest
            for index in range(max(wait, self._inbox.qsize())):
                if call := self._inbox.get(block=wait and not index):
                    yield call

    def _close(self, engine: Engine, reason: EngineError) -> None:
        with self._closing:
            engine.close(reason)

    def _give_up(self, engine: Engine, seconds: float) -> None:
        """On the watchdog's thread: tell everybody who waits, since the engine's own may never return."""
        work, frame = self._work, sys._current_frames().get(self._thread.ident or 0)
        message = (
            f"The engine stopped, because a step did not end within stall_seconds={seconds:g}. The log says where it "
            "was. Start a new engine, with a higher stall_seconds if steps can take that long."
        )
        reason = self._refuse_work(EngineError(message))
        try:
            logger.error("%s\n%s", message, "".join(traceback.format_stack(frame)).rstrip() if frame else "")
            if isinstance(work, _Call):
                work.fail(EngineError(*reason.args))
            for call in self._take_calls(wait=False):
                call.fail(EngineError(*reason.args))
                with suppress(Exception):
                    call.function(engine)  # it may bring requests, whose callers wait for outputs and not for it
            self._close(engine, reason)
        finally:
            self._has_stalled = True
            self._inbox.put(None)
            self._model.abandon(message)
