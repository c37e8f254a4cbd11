"""The tensors that CUDA graphs read, and how a batch is padded into them.

Padding neither reads the cache nor writes it. In a shape that only decodes it is sequences of length 0, with a token
each. In any other it is sequences that feed no token, and tokens that belong to no sequence.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from omnizoo.kernels import PAGE_SIZE
from omnizoo.model.batch import Batch
from omnizoo.model.device import upload
from omnizoo.model.model import Model
from omnizoo.startup.config import EngineConfig
from omnizoo.startup.graph_shapes import GraphShape

_NOWHERE = ("slots", "window_slots", "state_sources", "state_targets")
_ALIGNMENT = 4  # Triton compiles a kernel again for a pointer that is aligned differently


class _Layout(NamedTuple):
    """A shape's arrays other than page tables, end to end."""

    places: dict[str, slice]
    padding: NDArray[np.int32]


class GraphInputs:
    def __init__(self, config: EngineConfig, model: Model, shapes: list[GraphShape]) -> None:
        spec, plan, device = config.family.decoder, config.plan, model.kernels.device
        self._decoder, self._device = model.decoder, device
        self._layouts = {shape: _layout(config, shape) for shape in shapes}
        size = max(len(layout.padding) for layout in self._layouts.values())
        self._values = torch.zeros(size, dtype=torch.int32, device=device)
        widths = {"page_table": -(-plan.max_model_len // PAGE_SIZE), "cross_page_table": config.sizing.cross.num_pages}
        widths["window_page_table"] = widths["page_table"] if plan.window_cache_tokens else 0
        rows = max(shape.rows for shape in shapes)
        self._tables = {name: self._values.new_zeros(rows, width) for name, width in widths.items() if width}
        self._embeddings = torch.zeros(shapes[-1].tokens, spec.hidden_size, dtype=model.kernels.dtype, device=device)
        self._features = None
        """For the levels that later layers add. They are zero for text."""
        if spec.feature_levels and config.blueprint.architecture.pads_media:
            self._features = self._embeddings.new_zeros(shapes[-1].tokens, spec.feature_size)

    def placed(self, shape: GraphShape, batch: Batch) -> Batch:
        """Its groups and modules, with these tensors."""
        arrays = self._arrays(shape)
        if shape.only_decodes:
            return replace(batch, arrays=arrays)
        embeddings = self._embeddings[: shape.tokens].clone()  # blocks add to it in place, and a step may run twice
        media_rows = [] if self._features is None else [(0, self._features[: shape.tokens])]
        return replace(batch, arrays=arrays, embeddings=embeddings, media_rows=media_rows)

    def clear(self, shape: GraphShape) -> None:
        """Nothing but padding."""
        padding = self._layouts[shape].padding
        self._values[: len(padding)] = upload({"values": padding}, self._device)["values"]

    def fill(self, shape: GraphShape, batch: Batch) -> None:
        """With one upload."""
        (places, padding), arrays = self._layouts[shape], batch.arrays
        values, num_tokens, num_sequences = padding.copy(), len(arrays["token_ids"]), len(arrays["lengths"])
        if not shape.only_decodes:
            values[places["query_starts"]] = num_tokens
        for name, place in places.items():
            array = arrays[name] if name in arrays else _causal_horizons(batch)
            values[place.start : place.start + array.size] = array.ravel()
        paging = {name: arrays[name] for name in ("pages", "page_starts", *self._tables) if name in arrays}
        placed = upload({"values": values, **paging}, self._device)
        placed["page_table"] = batch.page_table(placed)
        self._values[: len(values)] = placed["values"]
        for name, table in self._tables.items():
            table[:num_sequences, : placed[name].shape[1]] = placed[name]  # the rest lies beyond the lengths
        token_ids = self._values[:num_tokens]
        if batch.sampled is not None:
            token_ids.copy_(batch.with_sampled(token_ids))
        if not shape.only_decodes:
            self._embed(shape, batch)

    def _arrays(self, shape: GraphShape) -> dict[str, Tensor]:
        arrays = {name: self._values[place] for name, place in self._layouts[shape].places.items()}
        arrays |= {"token_ids": arrays["token_ids"].long(), "positions": arrays["positions"].view(shape.tokens, -1)}
        return arrays | {name: table[: shape.rows] for name, table in self._tables.items()}

    def _embed(self, shape: GraphShape, batch: Batch) -> None:
        """Outside the graph, since features come from anywhere and go to any tokens."""
        self._embeddings[: shape.tokens] = self._decoder.embed(replace(batch, arrays=self._arrays(shape)))
        if self._features is not None:
            self._features[: shape.tokens].zero_()
            for start, features in batch.media_rows:
                self._features[start : start + len(features)] = features


def _layout(config: EngineConfig, shape: GraphShape) -> _Layout:
    tokens, rows = shape
    sizes = dict.fromkeys(("token_ids", "long_rotary", "slots", "state_targets"), tokens)
    sizes |= dict.fromkeys(("lengths", "output_rows", "state_sources"), rows)
    sizes |= {
        "positions": tokens * config.family.decoder.rotary.num_axes,
        "query_starts": rows + 1,
        "window_slots": tokens * bool(config.plan.window_cache_tokens),
        "horizons": tokens * (config.blueprint.architecture.sees_ahead and not shape.only_decodes),
        "cross_lengths": rows * bool(config.sizing.cross.num_pages),
    }
    places, end = {}, 0
    for name, size in sizes.items():
        if size:
            places[name], end = slice(end, end + size), end + size + -size % _ALIGNMENT
    padding = np.zeros(end, np.int32)
    for name in places.keys() & _NOWHERE:
        padding[places[name]] = -1
    if shape.only_decodes:
        padding[places["query_starts"]], padding[places["output_rows"]] = np.arange(rows + 1), np.arange(rows)
    return _Layout(places, padding)


def _causal_horizons(batch: Batch) -> NDArray[np.int64]:
    starts, lengths = batch.arrays["query_starts"], batch.arrays["lengths"]
    horizons: NDArray[np.int64] = np.repeat(lengths - starts[1:], np.diff(starts)) + np.arange(1, starts[-1] + 1)
    return horizons
