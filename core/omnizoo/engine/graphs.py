"""Running the decoder on a GPU: one upload a step, and for decoding a CUDA graph of the next larger batch size."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from omnizoo.engine.step_inputs import StepInputs, page_table
from omnizoo.kernels import PAGE_SIZE, PagedBatch, Rotation
from omnizoo.model.decoder import Group, Step
from omnizoo.model.device import Arrays, upload
from omnizoo.model.model import Model
from omnizoo.model.rotations import rotation_by

# The rows of a graph's input, which has a column for each sequence. Each axis of the positions has a row.
_TOKEN, _LENGTH, _SLOT, _LONG_ROTARY, _POSITIONS = range(5)
_LARGEST_BUCKET = 256


def bucket_sizes(max_num_seqs: int) -> list[int]:
    largest = min(max_num_seqs, _LARGEST_BUCKET)
    return [size for size in (1, 2, 4, *range(8, 64, 8), *range(64, largest, 32)) if size < largest] + [largest]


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


class DeviceSteps:
    def __init__(self, model: Model, cache: Tensor, buckets: Sequence[int] = (), max_model_len: int = 0) -> None:
        """Captures a graph for each batch size of `buckets`, which rise."""
        self._model, self._cache, self._buckets = model, cache, buckets
        self._device = device = model.kernels.device
        self._rotary = rotary = model.family.decoder.rotary
        tables = [rotary.inverse_frequencies, rotary.long_inverse_frequencies or rotary.inverse_frequencies]
        self._frequencies = torch.tensor(tables, dtype=torch.float32, device=device)
        self._axes = torch.tensor(rotary.axes or [0], device=device)
        if buckets:
            most = buckets[-1]
            self._columns = torch.from_numpy(self._padding()).to(device)
            self._table = torch.zeros(most, -(-max_model_len // PAGE_SIZE), dtype=torch.int32, device=device)
            self._counting = torch.arange(most + 1, dtype=torch.int32, device=device)
            self._logits = torch.empty(most, model.family.decoder.vocab_size, dtype=torch.float32, device=device)
            self._replays = capture([partial(self._decode, size) for size in reversed(buckets)])[::-1]

    def run(self, inputs: StepInputs, others: Arrays) -> tuple[Tensor, dict[str, Tensor]]:
        """The logits, good until the next step, and `others`, which share the step's upload."""
        count = len(inputs.lengths)
        is_decoding = len(inputs.token_ids) == len(inputs.output_rows) == count and not inputs.media_rows
        is_base = all(modules is self._model.base.decoder for modules, _, _ in inputs.groups)
        is_plain = is_base and inputs.states is None
        if is_decoding and is_plain and (bucket := bisect_left(self._buckets, count)) < len(self._buckets):
            return self._replay(bucket, inputs, others)
        return self._run_eagerly(inputs, others)

    def _run_eagerly(self, inputs: StepInputs, others: Arrays) -> tuple[Tensor, dict[str, Tensor]]:
        names = ("positions", "long_rotary", "slots", "query_starts", "lengths", "output_rows")
        arrays: Arrays = {name: np.array(getattr(inputs, name), np.int32) for name in names}
        arrays |= {"token_ids": np.array(inputs.token_ids, np.int64), "page_table": page_table(inputs.pages)}
        placed = upload(arrays | others, self._device)
        step = Step(
            media_rows=inputs.media_rows,
            positions=inputs.positions,
            long_rotary=inputs.long_rotary,
            rotation=self._rotation(placed["positions"].view(len(inputs.slots), -1), placed["long_rotary"]),
            batch=PagedBatch(**{name: placed[name] for name in ("query_starts", "lengths", "page_table", "slots")}),
            output_rows=placed["output_rows"],
            groups=[Group(modules, placed["token_ids"][own], own, outputs) for modules, own, outputs in inputs.groups],
            states=inputs.states,
        )
        return self._model.decoder(step, self._cache), {name: placed[name] for name in others}

    def _replay(self, bucket: int, inputs: StepInputs, others: Arrays) -> tuple[Tensor, dict[str, Tensor]]:
        count, columns, table = len(inputs.lengths), self._padding(), page_table(inputs.pages)
        columns[:_POSITIONS, :count] = inputs.token_ids, inputs.lengths, inputs.slots, inputs.long_rotary
        columns[_POSITIONS:, :count] = np.reshape(inputs.positions, (count, -1)).T
        placed = upload({"columns": columns, "page_table": table} | others, self._device)
        self._columns.copy_(placed["columns"])
        self._table[:count, : table.shape[1]] = placed["page_table"]  # the rest lies beyond the lengths
        self._replays[bucket]()
        return self._logits[:count], {name: placed[name] for name in others}

    def _padding(self) -> np.ndarray:
        """Columns that neither read the cache nor write it."""
        columns = np.zeros((_POSITIONS + self._rotary.num_axes, self._buckets[-1]), np.int32)
        columns[_SLOT] = -1
        return columns

    def _decode(self, size: int) -> None:
        """What a graph holds. It reads and writes only tensors that stay where they are."""
        columns, everyone = self._columns[:, :size], slice(0, size)
        step = Step(
            media_rows=(),
            positions=(),
            long_rotary=(),
            rotation=self._rotation(columns[_POSITIONS:].T, columns[_LONG_ROTARY]),
            batch=PagedBatch(
                query_starts=self._counting[: size + 1],
                lengths=columns[_LENGTH],
                page_table=self._table[:size],
                slots=columns[_SLOT],
            ),
            output_rows=self._counting[:size],
            groups=[Group(self._model.base.decoder, columns[_TOKEN].long(), everyone, everyone)],
        )
        self._logits[:size] = self._model.decoder(step, self._cache)

    def _rotation(self, positions: Tensor, long_rotary: Tensor) -> Rotation:
        """From `[tokens, axes]` and `[tokens]`."""
        angles = (positions.index_select(1, self._axes) * self._frequencies.index_select(0, long_rotary)).contiguous()
        return rotation_by(angles, self._rotary)
