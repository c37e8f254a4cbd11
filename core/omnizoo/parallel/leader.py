"""Rank 0's model. To the engine it is an ordinary one; whatever it is asked to do, it has the workers do too."""

import itertools
import threading
import traceback
import weakref
from collections import deque
from collections.abc import Hashable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor

from omnizoo.blocks.head import Output
from omnizoo.engine_args import EngineArgs
from omnizoo.kernels import Cache
from omnizoo.model.backends import Precision, choose_kernels
from omnizoo.model.batch import Batch
from omnizoo.model.decoder import Decoder
from omnizoo.model.loading.adapter import AdaptedWeights
from omnizoo.model.loading.blueprint import Blueprint
from omnizoo.model.loading.formats import own_quantization
from omnizoo.model.model import Variant
from omnizoo.parallel.collectives import PeerError
from omnizoo.parallel.messages import Command, Outcome, Recipe, dumps, parts_of
from omnizoo.parallel.rank import RankKernels, RankModel
from omnizoo.parallel.workers import Workers, order
from omnizoo.plugin import Encoder, Features, Piece
from omnizoo.plugin.discovery import Plugins
from omnizoo.types import EngineError, InputError, Kind
from omnizoo.watchdog import Watchdog


class WorkerLost(BaseException):
    """Not an `Exception`, which would fail only one request: this stops the engine."""


class _Team:
    """Work that all ranks do together, on the engine's thread."""

    def __init__(self, recipe: Recipe) -> None:
        self._all_threads = torch.get_num_threads()
        self._own_threads = max(self._all_threads // recipe.size, 1)
        self._on_cpu = recipe.precision.device.type == "cpu"
        self._settled = threading.local()
        self.workers = Workers(recipe.size, recipe.precision.device, self._own_threads)
        self.numbers = itertools.count(1)
        self._handles: dict[int, Hashable] = {}
        self._unused: deque[Hashable] = deque()

    def hold(self, objects: Mapping[Hashable, object]) -> None:
        """The workers keep their counterparts of these for as long as they live here."""
        for handle, value in objects.items():
            self._handles[id(value)] = handle
            weakref.finalize(value, self._release, id(value), handle)

    def allocate(self, cache: Cache, sizes: Sequence[object]) -> None:
        handle = (next(self.numbers), "cache")
        self.hold({handle: cache})
        self._forget_unused()
        self.workers.ask(self.workers.lines, order("allocate", handle, *sizes))

    def step(self, decoder: Decoder, batch: Batch, cache: Cache) -> Output:
        workers = self.workers
        with self._turn():
            message = self._order("step", batch, cache)
            workers.in_step = True
            for line in workers.lines:
                line.send(message)
            try:
                own = Outcome(decoder(batch, cache))
            except Exception as error:
                traceback.clear_frames(error.__traceback__)  # the step's tensors are free before it is tried again
                own = Outcome(error=error)
                workers.interrupt()
                workers.collectives.leave()
            failures = [reply for reply in (own, *(line.receive() for line in workers.lines)) if reply.error]
            workers.in_step = False
            if failures and not workers.end:
                self._regroup()
            workers.check(sorted(failures, key=lambda reply: isinstance(reply.error, PeerError)))
            return cast(Output, own.value)

    def encode(self, encoder: Encoder, pieces: Sequence[Piece]) -> list[Tensor]:
        with self._turn():
            shares = _share_out([piece.values.numel() for piece in pieces], len(self.workers.lines) + 1)
            messages = [self._order("encode", encoder, [pieces[index] for index in share]) for share in shares[1:]]
            lines = self.workers.lines[: len(messages)]
            for line, message in zip(lines, messages, strict=True):
                line.send(message)
            try:
                outputs = [list(encoder.encode([pieces[index] for index in shares[0]]))]
            finally:
                replies = [line.receive() for line in lines]
            self.workers.check(replies)
            found: dict[int, Tensor] = {}
            for share, given in zip(shares, outputs + [reply.value for reply in replies], strict=True):
                if len(given) != len(share):
                    raise EngineError(f"the plugin's encode() gives {len(given)} outputs for {len(share)} pieces.")
                found.update(zip(share, given, strict=True))
            return [found[index] for index in range(len(pieces))]

    @contextmanager
    def _turn(self) -> Iterator[None]:
        try:
            self.workers.check([])
            self._share_threads()
            self._forget_unused()
            yield
        except Exception:
            if self.workers.end:
                raise WorkerLost(self.workers.end) from None
            raise

    def _order(self, command: Command, *arguments: object) -> bytes:
        return order(command, *arguments, handles=self._handles)

    def _regroup(self) -> None:
        """After a failed step the ranks have stopped at different collectives, so the old group is of no use."""
        try:
            self.workers.join()
        except Exception as error:
            self.workers.close(f"The tensor-parallel ranks could not meet again after a failed step: {error}")

    def _release(self, address: int, handle: Hashable) -> None:
        self._handles.pop(address, None)
        self._unused.append(handle)

    def _forget_unused(self) -> None:
        if handles := [self._unused.popleft() for _ in range(len(self._unused))]:
            self.workers.ask(self.workers.lines, order("forget", handles))

    def _share_threads(self) -> None:
        """Lower the calling thread's count alone. PyTorch also makes it the default of new threads, which is undone."""
        if self._on_cpu and not vars(self._settled) and torch.get_num_threads() != self._own_threads:
            torch.set_num_threads(self._own_threads)
            undo = threading.Thread(target=torch.set_num_threads, args=(self._all_threads,))
            undo.start()
            undo.join()
        self._settled.done = True


class _LeadingDecoder:
    def __init__(self, own: Decoder, team: _Team) -> None:
        self._own, self._team = own, team

    def allocate_cache(self, *sizes: Any) -> Cache:
        self._team.allocate(cache := self._own.allocate_cache(*sizes), sizes)
        return cache

    def __call__(self, batch: Batch, cache: Cache) -> Output:
        return self._team.step(self._own, batch, cache)


class _SharedEncoder(Encoder):
    def __init__(self, own: Encoder, team: _Team) -> None:
        self._own, self._team = own, team

    def encode(self, pieces: Sequence[Any]) -> Sequence[Tensor]:
        return self._team.encode(self._own, pieces)

    def assemble(self, outputs: Sequence[Tensor], layout: Any) -> Features:
        return self._own.assemble(outputs, layout)


class ParallelModel(RankModel):
    def __init__(
        self, args: EngineArgs, precision: Precision, blueprint: Blueprint, kinds: tuple[Kind, ...], plugins: Plugins
    ) -> None:
        recipe = Recipe(
            checkpoint=blueprint.checkpoint,
            plugin=args.plugin,
            dummy=blueprint.is_dummy,
            drafts=blueprint.architecture.drafting_head is not None,
            kinds=kinds,
            kernels=args.kernels,
            precision=precision,
            quantization=own_quantization(args),
            size=args.tensor_parallel_size,
        )
        _check_devices(recipe)
        own, shard = choose_kernels(recipe.kernels, recipe.precision, plugins), blueprint.shard(0, recipe.size)
        self._team = team = _Team(recipe)
        self._stall_seconds = args.stall_seconds
        self._asking = ThreadPoolExecutor(1, thread_name_prefix="omnizoo-adapters")
        try:
            message = order("load", recipe, {name: _pickled(plugin) for name, plugin in plugins.registered.items()})
            for line in team.workers.lines:
                line.send(message)
            kernels = RankKernels(own, shard, team.workers.collectives)
            super().__init__(blueprint, recipe.kinds, kernels, recipe.precision.matrices, recipe.quantization, shard)
            team.workers.check([line.receive() for line in team.workers.lines])
            team.workers.join()
        except BaseException:
            self._disband()
            raise
        self.base = self._shared(self.base, 0)
        self.decoder = cast(Decoder, _LeadingDecoder(self.decoder, team))

    @property
    def is_lost(self) -> bool:
        return self._team.workers.end is not None

    def abandon(self, reason: str) -> None:
        self._team.workers.close(reason)

    def close(self) -> None:
        self._disband()
        super().close()

    def _disband(self) -> None:
        self._team.workers.close()
        self._team.workers.collectives.leave()

    def _build(self, adapter: AdaptedWeights) -> Variant:
        number = next(self._team.numbers)
        variant = self._shared(super()._build(adapter), number)
        # On a thread of its own, which Ctrl-C cannot stop between an order and its reply.
        self._asking.submit(self._have_read, order("adapt", number, str(adapter.folder), adapter.identity)).result()
        return variant

    def _have_read(self, message: bytes) -> None:
        workers, seconds = self._team.workers, self._stall_seconds
        reason = (
            f"A tensor-parallel worker did not read an adapter within stall_seconds={seconds:g}. Start a new engine."
        )
        watchdog = Watchdog(seconds, lambda: message, lambda: workers.close(reason))
        watchdog.start()
        try:
            workers.ask(workers.adapter_lines, message)
        finally:
            watchdog.cancel()

    def _shared(self, variant: Variant, number: int) -> Variant:
        self._team.hold(parts_of(variant, number))
        own = {encoder for encoder in variant.encoders.values() if not isinstance(encoder, _SharedEncoder)}
        shared = {encoder: _SharedEncoder(encoder, self._team) for encoder in own}
        return replace(variant, encoders={kind: shared.get(each, each) for kind, each in variant.encoders.items()})


def _share_out(costs: Sequence[int], size: int) -> list[list[int]]:
    """The indices for each rank that gets any: the dearest first, each to the rank that has least to do."""
    shares: list[list[int]] = [[] for _ in range(min(size, max(len(costs), 1)))]
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        min(shares, key=lambda share: (sum(costs[own] for own in share), len(share))).append(index)
    return shares


def _check_devices(recipe: Recipe) -> None:
    last = recipe.precision_of(recipe.size - 1).device
    if last.type == "cuda" and last.index >= torch.cuda.device_count():
        raise InputError(
            f"tensor_parallel_size={recipe.size} needs the GPUs up to {last}, but PyTorch finds "
            f"{torch.cuda.device_count()}. Lower it, or check CUDA_VISIBLE_DEVICES."
        )


def _pickled(plugin: object) -> bytes:
    """Nothing, for one that no worker could import. That matters only if the model needs it."""
    try:
        return b"" if getattr(plugin, "__name__", None) == "__main__" else dumps(plugin)
    except Exception:
        return b""
