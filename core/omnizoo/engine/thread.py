"""The engine's thread. Other threads reach the engine only by posting functions to it."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import TypeVar

import torch

from omnizoo.engine.engine import Engine
from omnizoo.engine.failures import detached
from omnizoo.log import logger
from omnizoo.model.device import made_current
from omnizoo.model.model import Model
from omnizoo.prompt.tokenizer import PromptTokenizer
from omnizoo.startup.config import EngineConfig
from omnizoo.types import EngineError

T = TypeVar("T")


class EngineThread:
    def __init__(self, config: EngineConfig, model: Model, tokenizer: PromptTokenizer) -> None:
        self.stopped: EngineError | None = None
        """Why it takes no more work."""
        self._inbox: SimpleQueue[Callable[[Engine], None] | None] = SimpleQueue()
        self._lock = threading.RLock()
        self._process = os.getpid()
        self._device, self._close_model = model.kernels.device, model.close
        inbox = self._inbox
        engine = Engine(config, model, tokenizer, wake=lambda: inbox.put(None))
        self._thread = threading.Thread(target=self._serve, args=(engine,), name="omnizoo-engine", daemon=True)
        self._thread.start()

    def post(self, function: Callable[[Engine], T]) -> Future[T]:
        """Run it between two steps. Raises `EngineError` if the engine has stopped."""
        result: Future[T] = Future()

        def call(engine: Engine) -> None:
            if result.set_running_or_notify_cancel():
                try:
                    result.set_result(function(engine))
                except Exception as error:
                    result.set_exception(error)
                    raise

        self.require_running()  # also before the lock, which a fork may have copied while it was held
        with self._lock:
            self.require_running()
            self._inbox.put(call)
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
        if os.getpid() != self._process:
            return
        self._refuse_work(EngineError("The engine was shut down."))
        self._inbox.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _refuse_work(self, reason: EngineError) -> EngineError:
        with self._lock:
            self.stopped = self.stopped or reason
            return self.stopped

    def _serve(self, engine: Engine) -> None:
        reason = EngineError("The engine stopped.")
        try:
            with torch.inference_mode(), made_current(self._device):
                while not self.stopped:
                    self._read_inbox(engine, wait=not engine.step())
        except BaseException as error:
            logger.exception("The engine stopped.")
            reason = EngineError(f"The engine stopped after {type(error).__name__}: {error}")
            reason.__cause__ = detached(error)
        reason = self._refuse_work(reason)
        try:
            self._read_inbox(engine, wait=False)
        finally:
            engine.close(reason)
            self._close_model()

    def _read_inbox(self, engine: Engine, wait: bool) -> None:
        for _ in range(max(wait, self._inbox.qsize())):
            if call := self._inbox.get():
                call(engine)
