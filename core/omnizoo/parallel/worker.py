"""A worker process: it holds one rank's shard, and does what rank 0 says for as long as rank 0 lives."""

import os
import shutil
import sys
import threading
import traceback
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor

from omnizoo.checkpoint import Files
from omnizoo.kernels import Cache
from omnizoo.model.backends import choose_kernels
from omnizoo.model.batch import Batch
from omnizoo.model.loading.blueprint import Blueprint
from omnizoo.parallel.collectives import Collectives
from omnizoo.parallel.messages import INTERRUPT, Outcome, Recipe, dumps, loads, parts_of
from omnizoo.parallel.rank import RankKernels, RankModel
from omnizoo.plugin import Encoder, Piece
from omnizoo.plugin.discovery import Plugins, register_plugin
from omnizoo.types import CheckpointError, InputError


class Worker:
    """Has a method for each `Command`."""

    def __init__(self, rank: int, folder: str, parent: int) -> None:
        self._rank, self._folder, self._parent = rank, folder, parent
        self._device = torch.device("cpu")
        self._collectives: Collectives | None = None
        self._held: dict[Hashable, object] = {}

    def serve(self, line: Connection) -> None:
        inbox: SimpleQueue[bytes] = SimpleQueue()
        threading.Thread(target=self._listen, args=(line, inbox), daemon=True).start()
        while True:
            reply = self._answer(*loads(inbox.get()))
            with suppress(OSError):  # rank 0 is gone, and the listener is about to end the process
                line.send_bytes(reply)

    def load(self, recipe: Recipe, registered: Mapping[str, bytes]) -> None:
        precision = recipe.precision_of(self._rank)
        self._device = precision.device
        self._use_device()
        absent = [name for name, plugin in registered.items() if not _register(name, plugin)]
        plugins = Plugins()
        try:
            family = plugins.family(recipe.checkpoint, recipe.plugin)
            own = choose_kernels(recipe.kernels, precision, plugins)
        except (CheckpointError, InputError):
            if not absent:
                raise
            raise InputError(
                f"The workers of tensor_parallel_size cannot import the registered plugin {', '.join(absent)}. "
                "Define it at the top level of a module other than the main script, or install it."
            ) from None
        blueprint = Blueprint(family, recipe.checkpoint, dummy=recipe.dummy, drafts=recipe.drafts)
        shard = blueprint.shard(self._rank, recipe.size)
        self._collectives = Collectives(self._folder, self._rank, recipe.size, self._device)
        kernels = RankKernels(own, shard, self._collectives)
        self._model = RankModel(blueprint, recipe.kinds, kernels, precision.matrices, recipe.quantization, shard)
        self._held |= parts_of(self._model.base, 0)

    def join(self) -> None:
        assert self._collectives
        self._collectives.leave()
        self._collectives.join()

    def allocate(self, handle: Hashable, *sizes: Any) -> None:
        self._held[handle] = self._model.decoder.allocate_cache(*sizes)

    def adapt(self, number: int, folder: str, identity: bytes) -> None:
        variant = self._model.adapted(Files(folder, Path(folder)))
        self._model.kernels.release_threads()
        if variant.identity != identity:
            raise InputError(f"The adapter {folder} changed while it was being read. Send the request again.")
        self._held |= parts_of(variant, number)

    def encode(self, encoder: Encoder, pieces: Sequence[Piece]) -> list[Tensor]:
        return list(encoder.encode(pieces))

    def step(self, batch: Batch, cache: Cache) -> None:
        self._model.decoder(batch, cache)

    def forget(self, handles: Sequence[Hashable]) -> None:
        for handle in handles:
            self._held.pop(handle, None)

    def _answer(self, command: str, arguments: bytes) -> bytes:
        try:
            self._use_device()
            with torch.inference_mode(command in ("encode", "step")):
                value = getattr(self, command)(*loads(arguments, self._device, self._held))
                if self._device.type == "cuda":  # rank 0 may rely on the result, and hears of any error now
                    torch.cuda.synchronize()
                return dumps(Outcome(value))
        except Exception as error:
            if command == "step" and self._collectives:
                self._collectives.leave()
            return dumps(Outcome(error=_portable(error, self._rank)))

    def _use_device(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)

    def _listen(self, line: Connection, inbox: SimpleQueue[bytes]) -> None:
        with suppress(EOFError, OSError):
            while os.getppid() == self._parent:  # a fork of the parent may hold the line open
                if not line.poll(1):
                    continue
                if (message := line.recv_bytes()) != INTERRUPT:
                    inbox.put(message)
                elif self._collectives:
                    self._collectives.interrupt()
        shutil.rmtree(self._folder, ignore_errors=True)
        os._exit(0)


def _register(name: str, pickled: bytes) -> bool:
    """Whether the plugin could be imported. If not, it still hides an installed one of its name, as on rank 0."""
    try:
        register_plugin(name, loads(pickled))
    except Exception:
        register_plugin(name, object())
        return False
    return True


def _portable(error: Exception, rank: int) -> Exception:
    """The error, or a likeness where it cannot be pickled, with its traceback as a note."""
    try:
        copy: Exception = loads(dumps(error))
    except Exception:
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    if not isinstance(error, InputError | CheckpointError):
        copy.add_note(f"On rank {rank}:\n{''.join(traceback.format_tb(error.__traceback__))}")
    return copy


if __name__ == "__main__":
    _rank, _parent, _steps, _adapters = map(int, sys.argv[2:])
    _worker = Worker(_rank, sys.argv[1], _parent)
    threading.Thread(target=_worker.serve, args=(Connection(_adapters),), daemon=True).start()
    _worker.serve(Connection(_steps))
