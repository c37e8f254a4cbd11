"""Decoding on a GPU by replaying a CUDA graph of the next larger batch size."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from omnizoo.blocks.block import Group
from omnizoo.kernels import PAGE_SIZE, Cache
from omnizoo.model.batch import Batch
from omnizoo.model.device import upload
from omnizoo.model.model import Model
from omnizoo.startup.memory import MemoryPlan
from omnizoo.types import EngineError

# The rows of a graph's input, which has a column for each sequence. A row for each axis of the positions follows.
_ROWS = ("token_ids", "lengths", "long_rotary", "slots", "state_sources", "state_targets")
_FIRST_SLOT_ROW = _ROWS.index("slots")


def capture(functions: Sequence[Callable[[], None]]) -> list[Callable[[], None]]:
    """Record each as a CUDA graph. They share their working memory, so the largest should come first."""
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    replays: list[Callable[[], None]] = []
    for function in functions:
        with torch.cuda.stream(stream):
            function()  # compiles kernels and sets cuBLAS up, which cannot be recorded
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
            function()
        replays.append(graph.replay)
    torch.cuda.current_stream().wait_stream(stream)
    return replays


class Graphs:
    def __init__(self, model: Model, cache: Cache, sizes: Sequence[int], plan: MemoryPlan, cross_width: int) -> None:
        """Captures a graph for each batch size of `sizes`, which rise. `cross_width` is the pages of an item, or 0."""
        self._model, self._cache, self._sizes = model, cache, sizes
        spec, device, most = model.family.decoder, model.kernels.device, sizes[-1]
        self._rows = [*_ROWS, *(["window_slots"] if plan.window_cache_tokens else [])]
        slot_rows = slice(_FIRST_SLOT_ROW, len(self._rows))
        self._rows += ["cross_lengths"] if cross_width else []
        self._padding = np.zeros((len(self._rows) + spec.rotary.num_axes, most), np.int32)
        self._padding[slot_rows] = -1  # such a column neither reads the cache nor writes it
        self._columns = torch.tensor(self._padding, device=device)
        self._tables = {
            name: torch.zeros(most, -(-plan.max_model_len // PAGE_SIZE), dtype=torch.int32, device=device)
            for name in ["page_table", *(["window_page_table"] if plan.window_cache_tokens else [])]
        }
        if cross_width:
            self._tables["cross_page_table"] = torch.zeros(most, cross_width, dtype=torch.int32, device=device)
        self._counting = torch.arange(most + 1, dtype=torch.int32, device=device)
        self._logits = torch.empty(most, spec.vocab_size, dtype=torch.float32, device=device)
        try:
            self._replays = capture([partial(self._decode, size) for size in reversed(sizes)])[::-1]
        except RuntimeError as error:
            raise EngineError(
                f"A step cannot be captured as a CUDA graph, as when memory is short or a plugin's block reads values "
                f"back. Pass enforce_eager=True. The cause: {error}"
            ) from error

    def holds(self, batch: Batch) -> bool:
        """Whether it only decodes, and without an adapter."""
        tokens, outputs, sequences = (len(batch.arrays[name]) for name in ("token_ids", "output_rows", "lengths"))
        is_base = all(modules is self._model.base.decoder for modules in batch.modules)
        return (
            tokens == outputs == sequences <= self._sizes[-1]
            and is_base
            and not (batch.media_rows or batch.cross_fills)
        )

    def replay(self, batch: Batch) -> Tensor:
        """The logits."""
        columns, tables = self._padding.copy(), {name: batch.arrays[name] for name in self._tables}
        count = len(tables["page_table"])
        columns[:, :count] = [*(batch.arrays[name] for name in self._rows), *batch.arrays["positions"].T]
        placed = upload({"columns": columns, **tables}, self._model.kernels.device)
        self._columns.copy_(placed.pop("columns"))
        for name, table in self._tables.items():
            table[:count, : tables[name].shape[1]] = placed.pop(name)  # the rest lies beyond the lengths
        self._replays[bisect_left(self._sizes, count)]()
        return self._logits[:count]

    def _decode(self, size: int) -> None:
        """What a graph holds. It reads and writes only tensors that stay where they are."""
        columns, everyone = self._columns[:, :size], slice(0, size)
        arrays = {name: columns[row] for row, name in enumerate(self._rows)} | {
            "token_ids": columns[_ROWS.index("token_ids")].long(),
            "positions": columns[len(self._rows) :].T,
            "output_rows": self._counting[:size],
            "query_starts": self._counting[: size + 1],
            **{name: table[:size] for name, table in self._tables.items()},
        }
        batch = Batch(arrays=arrays, groups=[Group(everyone, everyone, everyone)], modules=[self._model.base.decoder])
        _, self._logits[:size] = self._model.decoder(batch, self._cache)
