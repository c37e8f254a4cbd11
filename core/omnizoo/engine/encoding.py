"""Filling the encoder cache, a few pieces a step. Requests take turns, by priority."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice

from torch import OutOfMemoryError

from omnizoo.engine.encoder_cache import EncoderCache, Entry, Holder
from omnizoo.engine.failures import detached
from omnizoo.engine.preparation import Preparation
from omnizoo.kernels import Kernels
from omnizoo.model.device import out_of_memory
from omnizoo.model.encoder import encode_pieces
from omnizoo.plugin import Piece
from omnizoo.startup.config import EngineConfig
from omnizoo.types import EngineError, InputError

Batch = list[tuple[Preparation, Piece | int]]

ITEMS_FOR_EACH = 3
"""How many of a request's items ask for memory at once. Its next one queues behind those of all other requests."""


class Encoding:
    def __init__(self, config: EngineConfig, cache: EncoderCache, kernels: Kernels, wake: Callable[[], None]) -> None:
        """`wake` is called, from any thread, when there is more to do."""
        self._cache, self._budgets, self._kernels, self._wake = cache, config.budgets, kernels, wake
        self._feature_size = config.family.decoder.feature_size
        self._step_cost = config.sizing.encoder_step_cost
        self._tasks: dict[Entry, Preparation] = {}
        self._turns = cycle([False, True])
        self._threads = ThreadPoolExecutor(config.sizing.items_at_once, thread_name_prefix="omnizoo-media")

    def step(self) -> bool:
        """Encodes pieces up to the step's cost, or one that costs more. Returns whether there was anything to do."""
        if not (self._cache.unfinished or self._tasks):
            return False
        self._follow_holders()
        for task in self._tasks.values():
            try:
                task.collect()
            except Exception as error:
                task.error = _without_tensors(error)
        batch = self._take_batch()
        self._order()
        if batch:
            self._encode(batch)
            for task in dict.fromkeys(task for task, _ in batch):
                if task.error is None and len(task.outputs) == len(task.costs):
                    self._assemble(task)
            self._order()  # those that got the memory of the finished ones need not wait for the decoder
        return bool(batch) or any(task.error for task in self._tasks.values())

    def take_failures(self) -> list[tuple[Holder, Exception]]:
        """The holders whose items failed. An entry that others hold too starts again from one of theirs."""
        failures = []
        for task in list(self._tasks.values()):
            if task.error is not None:
                self._tasks.pop(task.entry).close()
                if task.holder in task.entry.holders:
                    failures.append((task.holder, _labelled(task.error, task.item.label)))
        return failures

    def close(self) -> None:
        for task in list(self._tasks.values()):
            task.close()
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _follow_holders(self) -> None:
        wanted: dict[Entry, Holder] = {}
        for holder, entries in self._cache.unfinished.items():
            for entry in islice(entries, ITEMS_FOR_EACH):
                wanted.setdefault(entry, holder)
        for entry in self._tasks.keys() - wanted.keys():
            self._tasks.pop(entry).close()
        for entry, holder in wanted.items():
            if entry not in self._tasks:
                self._tasks[entry] = Preparation(
                    entry, holder, self._budgets, self._threads, self._wake, self._kernels.device
                )

    def _order(self) -> None:
        for task in self._tasks.values():
            task.order(self._step_cost)

    def _take_batch(self) -> Batch:
        """The oldest and the shortest lead in turn, so that neither a long request nor many short ones hold all up."""
        batch: Batch = []
        left, tasks = self._step_cost, [task for task in self._tasks.values() if task.ready and task.error is None]
        for task in sorted(tasks, key=self._work_left if len(tasks) > 1 and next(self._turns) else _rank):
            index = len(task.outputs)
            while task.ready:
                if batch and (task.costs[index] > left or task.entry.encoder is not batch[0][0].entry.encoder):
                    break
                batch.append((task, task.ready.popleft()))
                left -= task.costs[index]
                index += 1
        return batch

    def _work_left(self, task: Preparation) -> tuple[int, int]:
        """A holder's other items are taken to cost as much as this one."""
        whole, done = sum(task.costs), sum(task.costs[: len(task.outputs)])
        return min((h.priority, len(self._cache.unfinished[h]) * whole - done) for h in task.entry.holders)

    def _encode(self, batch: Batch) -> None:
        tasks = list(dict.fromkeys(task for task, _ in batch))
        pieces = [piece for _, piece in batch if not isinstance(piece, int)]
        try:
            outputs = iter(encode_pieces(tasks[0].entry.encoder, pieces, self._kernels) if pieces else ())
        except Exception as error:
            if len(tasks) == 1:
                tasks[0].error = _without_tensors(error)
                return
        else:
            for task, piece in batch:  # a copy, since `assemble` may change its inputs in place
                task.outputs.append(task.outputs[piece].clone() if isinstance(piece, int) else next(outputs))
            return
        for task in tasks:  # each alone, to find the one at fault
            self._encode([pair for pair in batch if pair[0] is task])

    def _assemble(self, task: Preparation) -> None:
        layout = task.item.layout
        try:
            rows = task.entry.encoder.assemble(task.outputs, layout).rows
            if list(rows.shape) != (expected := [layout.num_rows, self._feature_size]):
                raise EngineError(
                    f"the plugin's encoder gives rows of shape {list(rows.shape)}, but layout() {expected}."
                )
            # A view would keep its whole batch alive in the cache.
            self._cache.complete(task.entry, rows.clone() if rows.untyped_storage().nbytes() > rows.nbytes else rows)
            self._tasks.pop(task.entry).close()
        except Exception as error:
            task.error = _without_tensors(error)


def _rank(task: Preparation) -> tuple[int, int]:
    return min(holder.rank for holder in task.entry.holders)


def _without_tensors(error: Exception) -> Exception:
    return out_of_memory("encoder") if isinstance(error, OutOfMemoryError) else detached(error)


def _labelled(error: Exception, label: str) -> Exception:
    if isinstance(error, InputError):
        return InputError(f"{label}: {error}")
    reason = error if isinstance(error, EngineError) else f"encoding failed with {type(error).__name__}: {error}"
    labelled = EngineError(f"{label}: {reason}")
    labelled.__cause__ = error
    return labelled
