"""Filling the encoder cache: media are decoded and cut up on worker threads, and encoded a few pieces a step."""

from collections import deque
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice

from torch import OutOfMemoryError, Tensor

from omnizoo.engine.encoder_cache import EncoderCache, Entry
from omnizoo.engine.failures import detached
from omnizoo.kernels import Kernels
from omnizoo.model.device import out_of_memory
from omnizoo.model.encoder import encode_pieces
from omnizoo.plugin import Piece
from omnizoo.startup.working_memory import NUM_WORKERS
from omnizoo.types import EngineError, InputError


class _Task:
    """One entry on its way, from the item of its oldest holder."""

    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self.holder, self.item = next(iter(entry.holders.items()))
        self.costs = self.item.layout.piece_costs
        self.ready: deque[Piece] = deque()
        self.outputs: list[Tensor] = []
        self.preparing: Future[list[Piece]] | None = None
        self.num_ordered = 0
        self.error: Exception | None = None
        self._pieces: Iterator[Piece] | None = None

    def prepare(self, count: int, last: bool) -> list[Piece]:
        """Runs on a worker thread."""
        item = self.item
        if self._pieces is None:
            assert item.source is not None
            self._pieces = iter(item.modality.preprocess(item.source.load_unchanged(item.digest), item.layout))
        pieces = list(islice(self._pieces, count + last))
        if len(pieces) != count:
            amount = "more" if len(pieces) > count else "fewer"
            raise EngineError(
                f"the plugin's preprocess() gives {amount} pieces than the {len(self.costs)} of layout()."
            )
        return pieces


class Encoding:
    def __init__(
        self, cache: EncoderCache, kernels: Kernels, feature_size: int, step_cost: int, wake: Callable[[], None]
    ) -> None:
        """A step encodes pieces up to `step_cost`, or one that costs more. `wake` is called when pieces are ready."""
        self._cache = cache
        self._kernels = kernels
        self._feature_size = feature_size
        self._step_cost = step_cost
        self._wake = wake
        self._tasks: dict[Entry, _Task] = {}
        self._workers = ThreadPoolExecutor(NUM_WORKERS, thread_name_prefix="omnizoo-media")

    def step(self) -> bool:
        """Whether there was anything to do."""
        if not (self._cache.unfinished or self._tasks):
            return False
        entries = islice(self._cache.unfinished.values(), NUM_WORKERS)
        self._tasks = {entry: self._tasks.get(entry) or _Task(entry) for entry in entries}
        for task in self._tasks.values():
            self._collect(task)
        batch = self._take_batch()
        self._prepare_ahead()
        if batch:
            self._encode(batch)
        for task in dict.fromkeys(task for task, _ in batch):
            if task.error is None and len(task.outputs) == len(task.costs):
                self._assemble(task)
        return bool(batch) or any(task.error for task in self._tasks.values())

    def take_failures(self) -> list[tuple[Hashable, Exception]]:
        """The holders whose items failed. An entry that others hold too starts again from one of theirs."""
        failures = []
        for task in list(self._tasks.values()):
            if task.error is not None:
                del self._tasks[task.entry]
                if task.holder in task.entry.holders:
                    failures.append((task.holder, _labelled(task.error, task.item.label)))
        return failures

    def close(self) -> None:
        self._workers.shutdown(wait=False, cancel_futures=True)

    def _collect(self, task: _Task) -> None:
        if task.preparing and task.preparing.done():
            try:
                task.ready += task.preparing.result()
            except Exception as error:
                task.error = _without_tensors(error)
            task.preparing = None

    def _prepare_ahead(self) -> None:
        for task in self._tasks.values():
            if task.error is None and not task.ready and not task.preparing and task.num_ordered < len(task.costs):
                count, cost = 0, 0
                while task.num_ordered + count < len(task.costs) and cost < self._step_cost:
                    cost += task.costs[task.num_ordered + count]
                    count += 1
                task.num_ordered += count
                task.preparing = self._workers.submit(task.prepare, count, task.num_ordered == len(task.costs))
                task.preparing.add_done_callback(lambda _: self._wake())

    def _take_batch(self) -> list[tuple[_Task, Piece]]:
        batch: list[tuple[_Task, Piece]] = []
        left = self._step_cost
        for task in self._tasks.values():
            index = len(task.outputs)
            while task.ready and task.error is None:
                if batch and (task.costs[index] > left or task.entry.encoder is not batch[0][0].entry.encoder):
                    break
                batch.append((task, task.ready.popleft()))
                left -= task.costs[index]
                index += 1
        return batch

    def _encode(self, batch: list[tuple[_Task, Piece]]) -> None:
        tasks = list(dict.fromkeys(task for task, _ in batch))
        try:
            outputs = encode_pieces(tasks[0].entry.encoder, [piece for _, piece in batch], self._kernels)
        except Exception as error:
            if len(tasks) == 1:
                tasks[0].error = _without_tensors(error)
                return
        else:
            for (task, _), output in zip(batch, outputs, strict=True):
                task.outputs.append(output)
            return
        for task in tasks:  # each alone, to find the one at fault
            self._encode([pair for pair in batch if pair[0] is task])

    def _assemble(self, task: _Task) -> None:
        layout = task.item.layout
        try:
            rows = task.entry.encoder.assemble(task.outputs, layout).rows
            if list(rows.shape) != (expected := [layout.num_rows, self._feature_size]):
                raise EngineError(
                    f"the plugin's encoder gives rows of shape {list(rows.shape)}, but layout() {expected}."
                )
            # A view would keep its whole batch alive in the cache.
            self._cache.complete(task.entry, rows.clone() if rows.untyped_storage().nbytes() > rows.nbytes else rows)
            del self._tasks[task.entry]
        except Exception as error:
            task.error = _without_tensors(error)


def _without_tensors(error: Exception) -> Exception:
    return out_of_memory("encoder") if isinstance(error, OutOfMemoryError) else detached(error)


def _labelled(error: Exception, label: str) -> Exception:
    if isinstance(error, InputError):
        return InputError(f"{label}: {error}")
    reason = error if isinstance(error, EngineError) else f"encoding failed with {type(error).__name__}: {error}"
    labelled = EngineError(f"{label}: {reason}")
    labelled.__cause__ = error
    return labelled
