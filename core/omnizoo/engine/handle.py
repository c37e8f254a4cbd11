"""The one way to submit requests and wait for their outputs, from a thread or from an event loop."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from queue import SimpleQueue

from omnizoo.engine.failures import raise_failure
from omnizoo.engine.request import Request
from omnizoo.engine.thread import EngineThread
from omnizoo.outputs import RequestOutput
from omnizoo.sampling_params import RequestOutputKind
from omnizoo.types import EngineError
from omnizoo.work import off_loop


class RequestHandle:
    """Serves one call. Whatever is unfinished when its caller stops waiting is aborted, after Ctrl-C too."""

    def __init__(self, thread: EngineThread) -> None:
        self._thread = thread
        self._unfinished: dict[str, Request] = {}
        self._is_aborted = False

    def results(self, requests: Sequence[Request]) -> Generator[RequestOutput, None, None]:
        """Each request's last output, as it finishes. Close the iterator to leave early."""
        outputs: SimpleQueue[RequestOutput] = SimpleQueue()
        for request in requests:
            request.params.output_kind = RequestOutputKind.FINAL_ONLY
        with self._submitted(requests, outputs.put):
            while self._unfinished:
                del self._unfinished[(output := outputs.get()).request_id]
                yield output

    def result(self, request: Request) -> RequestOutput:
        """Raises if it fails."""
        (output,) = self.results([request])
        raise_failure(output)
        return output

    async def stream(self, prepare: Callable[[], Request]) -> AsyncGenerator[RequestOutput, None]:
        """Outputs as they come; raises if the request fails. `prepare` runs off the loop."""
        loop, outputs = asyncio.get_running_loop(), asyncio.Queue[RequestOutput]()

        def deliver(output: RequestOutput) -> None:
            with suppress(RuntimeError):  # the loop has closed, and nobody listens
                loop.call_soon_threadsafe(outputs.put_nowait, output)

        with self._submitted([await off_loop(prepare)], deliver):
            while not (output := await outputs.get()).finished:
                yield output
            self._unfinished = {}
        raise_failure(output)
        yield output

    def abort(self) -> None:
        """End its requests with the finish reason `abort`, also one that is still being prepared."""
        self._is_aborted = True
        if requests := list(self._unfinished.values()):
            with suppress(EngineError):  # an engine that has stopped holds no requests
                self._thread.post(lambda engine: engine.abort(requests))

    @contextmanager
    def _submitted(self, requests: Sequence[Request], deliver: Callable[[RequestOutput], None]) -> Iterator[None]:
        for request in requests:
            request.deliver, self._unfinished[request.request_id] = deliver, request
        try:
            self._thread.post(lambda engine: engine.add(requests))
            if self._is_aborted:
                self.abort()
            yield
        finally:
            self.abort()
