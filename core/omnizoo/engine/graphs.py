"""Running a step on a GPU by padding it to the next larger shape, and replaying that shape's CUDA graph."""

import gc
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import torch
from torch.utils.weak import WeakIdRef

from omnizoo.blocks.block import Group
from omnizoo.blocks.head import Output
from omnizoo.engine.graph_inputs import GraphInputs
from omnizoo.kernels import Cache
from omnizoo.model.batch import Batch
from omnizoo.model.model import Model
from omnizoo.startup.config import EngineConfig
from omnizoo.startup.graph_shapes import GraphShape
from omnizoo.types import EngineError

Replay: TypeAlias = Callable[[], None]
_SIGHTINGS = 3
"""Capturing costs about as much as so many steps without a graph."""
_MOST_ADAPTED = 64
_ALONE = Group(*[slice(0, None)] * 3)


class Recorder:
    """Its graphs share their working memory, so the largest should come first."""

    def __init__(self) -> None:
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def capture(self, function: Callable[[], None]) -> Replay:
        # This compiles kernels and sets cuBLAS up, which cannot be recorded. It keeps off the recording stream, so that
        # cuBLAS takes that stream's workspace from the pool: PyTorch frees it with any graph, though others use it.
        function()
        graph, was_collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # freeing another graph, as of an engine that was dropped, would spoil the recording
        try:
            with torch.cuda.stream(self._stream):
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    function()
                finally:
                    graph.capture_end()
        finally:
            if was_collecting:
                gc.enable()
        return graph.replay


class Graphs:
    """The base model's are captured at start-up. Those with adapters are once their steps have recurred."""

    def __init__(self, config: EngineConfig, model: Model, cache: Cache, shapes: list[GraphShape]) -> None:
        spec, kernels, architecture = config.family.decoder, model.kernels, config.blueprint.architecture
        self._decoder, self._base, self._cache = model.decoder, model.base.decoder, cache
        self._shapes = {kind: [shape for shape in shapes if shape.only_decodes == kind] for kind in (False, True)}
        self._takes_media = architecture.pads_media
        self._inputs = GraphInputs(config, model, shapes)
        empty = partial(torch.empty, device=kernels.device)
        self._logits = empty(max(shape.rows for shape in shapes), spec.vocab_size, dtype=torch.float32)
        self._hidden = None
        if architecture.drafting_head:
            self._hidden = empty(shapes[-1].tokens, spec.hidden_size, dtype=kernels.dtype)
        self._recorder = Recorder()
        self._adapted: OrderedDict[Hashable, Replay | None] = OrderedDict()
        self._sightings: Counter[Hashable] = Counter()
        self._replays = {}
        try:
            for shape in reversed(shapes):
                self._inputs.clear(shape)
                self._replays[shape] = self._capture(shape, Batch(arrays={}, groups=[_ALONE], modules=[self._base]))
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise EngineError(
                "A step cannot be captured as a CUDA graph, as when memory is short or a plugin's block reads values "
                f"back. Pass enforce_eager=True. The cause: {error}"
            ) from error
        torch.cuda.empty_cache()

    def run(self, batch: Batch) -> Output | None:
        """The logits are good until the next step. None if no graph holds this batch, whose arrays are NumPy's."""
        if not (shape := self._shape_for(batch)):
            return None
        key = None if len(batch.modules) == 1 and batch.modules[0] is self._base else _key(shape, batch)
        if key and not self._is_worth_a_graph(key):
            return None
        self._inputs.fill(shape, batch)
        if not (replay := self._adapted_replay(key, shape, batch) if key else self._replays[shape]):
            return None
        replay()
        hidden = None if self._hidden is None else self._hidden[: len(batch.arrays["token_ids"])].clone()
        return hidden, self._logits[: len(batch.arrays["output_rows"])]

    def _shape_for(self, batch: Batch) -> GraphShape | None:
        tokens, outputs, sequences = (len(batch.arrays[name]) for name in ("token_ids", "output_rows", "lengths"))
        only_decodes = tokens == outputs == sequences and not batch.media_rows
        if batch.cross_fills or (batch.media_rows and not self._takes_media):
            return None
        if len(batch.groups) > 1 and not only_decodes:  # these would hardly recur
            return None
        rows = max(outputs, sequences)
        return next((s for s in self._shapes[only_decodes] if s.tokens >= tokens and s.rows >= rows), None)

    def _is_worth_a_graph(self, key: Hashable) -> bool:
        if key in self._adapted:
            self._adapted.move_to_end(key)
            return self._adapted[key] is not None
        if len(self._sightings) > _MOST_ADAPTED:
            self._sightings.clear()
        self._sightings[key] += 1
        return self._sightings[key] >= _SIGHTINGS

    def _adapted_replay(self, key: Hashable, shape: GraphShape, batch: Batch) -> Replay | None:
        if key not in self._adapted:
            self._adapted[key] = None
            if len(self._adapted) > _MOST_ADAPTED:
                self._adapted.popitem(last=False)
            with suppress(RuntimeError):  # as when memory is short; the step then runs without a graph
                self._adapted[key] = self._capture(shape, batch)
        return self._adapted[key]

    def _capture(self, shape: GraphShape, like: Batch) -> Replay:
        """The padding joins the last group."""
        *groups, last = like.groups
        groups.append(Group(*map(slice, (own.start for own in last), (shape.rows, shape.tokens, shape.rows))))
        batch = Batch(arrays={}, groups=groups, modules=like.modules, wants_all_hidden=self._hidden is not None)
        return self._recorder.capture(partial(self._step, shape, batch))

    def _step(self, shape: GraphShape, batch: Batch) -> None:
        """What a graph holds. It reads and writes only tensors that stay where they are."""
        batch = replace(self._inputs.placed(shape, batch), logits=self._logits[: shape.rows])
        hidden, _ = self._decoder(batch, self._cache)
        if self._hidden is not None and hidden is not None:
            self._hidden[: shape.tokens] = hidden


def _key(shape: GraphShape, batch: Batch) -> Hashable:
    """A graph has the addresses of its adapters' tensors. Once an adapter is freed, nothing equals its key."""
    starts = [group.sequences.start for group in batch.groups]
    return shape, *starts, *map(WeakIdRef, batch.modules)
