"""From a step's chunks, through the decoder, to logits."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from omnizoo.blocks.head import Output
from omnizoo.engine.cross_slots import CrossSlots
from omnizoo.engine.drafting_head import HeadProposer, MediaRows
from omnizoo.engine.encoder_cache import EncoderCache
from omnizoo.engine.graphs import Graphs
from omnizoo.engine.scheduler import Chunk
from omnizoo.engine.sequence import Sequence
from omnizoo.kernels import PAGE_SIZE
from omnizoo.model.batch import Batch, CrossFeed, Feed, build_batch
from omnizoo.model.device import upload
from omnizoo.model.model import Model
from omnizoo.startup.config import EngineConfig
from omnizoo.startup.graph_shapes import graph_shapes


class Launched(NamedTuple):
    """A step that the decoder has been given. A GPU may still be at work on it."""

    chunks: list[Chunk]
    firsts: list[int]
    """Where each chunk's outputs begin among the rows of the next two."""
    hidden: Tensor | None
    logits: Tensor
    """Good until the next step is launched."""


class Runner:
    def __init__(self, config: EngineConfig, model: Model, media: EncoderCache, cross: CrossSlots | None) -> None:
        self._decoder, self._device, self._media, self._cross = model.decoder, model.kernels.device, media, cross
        plan = config.plan
        self._cache = model.decoder.allocate_cache(
            plan.kv_cache_tokens // PAGE_SIZE,
            config.precision.kv_cache,
            plan.state_slots,
            plan.window_cache_tokens // PAGE_SIZE,
            plan.cross_cache_items * config.sizing.cross.num_pages,
        )
        self.head = HeadProposer(config, model, self._cache) if config.blueprint.architecture.drafting_head else None
        shapes = graph_shapes(config, model.kernels)
        with torch.inference_mode():
            self._graphs = Graphs(config, model, self._cache, shapes) if shapes else None

    @property
    def never_waits(self) -> bool:
        """Whether `launch` returns while the device works."""
        return self._graphs is not None

    def launch(
        self, chunks: list[Chunk], sampled: Tensor | None = None, places: Mapping[Sequence, int] | None = None
    ) -> Launched:
        """A chunk that was planned ahead finds its token in `sampled`, at its sequence's place."""
        chunks = sorted(chunks, key=attrgetter("sequence.request.variant.identity"))
        feeds = [self._feed(chunk, places or {}) for chunk in chunks]
        batch = replace(build_batch(feeds), sampled=sampled, wants_all_hidden=bool(self.head))
        wants_hidden = not self.head and any(
            chunk.sequence.request.awaited_state is not None for chunk in chunks if chunk.sequence.request.listener
        )
        hidden, logits = (self._graphs and not wants_hidden and self._graphs.run(batch)) or self._run(batch)
        if self.head and hidden is not None:
            rows = map(slice, starts := batch.arrays["query_starts"].tolist(), starts[1:])
            following = (self._media_rows(chunk.sequence, chunk.start + 1, chunk.outputs.stop + 1) for chunk in chunks)
            self.head.take({c.sequence: (hidden[r], m) for c, r, m in zip(chunks, rows, following, strict=True)})
            hidden = hidden if len(hidden) == len(logits) else hidden[batch.arrays["output_rows"]]
        return Launched(chunks, [0, *accumulate(map(attrgetter("num_outputs"), feeds[:-1]))], hidden, logits)

    def _run(self, batch: Batch) -> Output:
        arrays = upload(batch.arrays, self._device)
        if batch.sampled is not None:
            arrays["token_ids"] = batch.with_sampled(arrays["token_ids"])
        return self._decoder(replace(batch, arrays=arrays), self._cache)

    def _feed(self, chunk: Chunk, places: Mapping[Sequence, int]) -> Feed:
        sequence, start, stop, outputs, draft = chunk
        is_ahead, in_prompt, slots = sequence in places, start < sequence.prompt_length, sequence.new_slots
        return Feed(  # without keywords, which would double its cost
            sequence.request.variant.decoder,
            start,
            [~places[sequence]] if is_ahead else [*sequence.token_ids[start:stop], *draft],
            sequence.positions(start, stop + len(draft)),
            sequence.long_rotary,
            sequence.pages,
            len(outputs) + len(draft),
            self._media_rows(sequence, start, stop) if in_prompt else (),
            slots.get(start) if is_ahead else sequence.slot,
            [(count - 1 - start, slot) for count, slot in slots.items() if count > start] if slots else (),
            _whole_spans(chunk) if in_prompt else (),
            stop - outputs.stop,
            sequence.window_pages,
            sequence.first_window_page,
            self._cross_feed(self._cross, sequence, is_ahead) if self._cross else None,
        )

    def _cross_feed(self, slots: CrossSlots, sequence: Sequence, is_ahead: bool) -> CrossFeed | None:
        if not (item := sequence.request.prompt.cross_item):
            return None
        rows = None if is_ahead or slots.is_filled(sequence) else self._media.rows(sequence, item)
        return CrossFeed(slots.pages_of(sequence), item.layout.num_rows, rows)

    def _media_rows(self, sequence: Sequence, start: int, stop: int) -> MediaRows:
        found = []
        for span in sequence.spans_within(start, stop) if start < sequence.prompt_length else ():
            begin, end = max(span.start, start), min(span.stop, stop)
            first = span.first_row + begin - span.start
            found.append((begin - start, self._media.rows(sequence, span.item)[first : first + end - begin]))
        return found


def _whole_spans(chunk: Chunk) -> list[tuple[int, int]]:
    spans = chunk.sequence.spans_within(chunk.start, chunk.stop)
    return [(max(span.start - chunk.start, 0), span.stop - chunk.start) for span in spans if span.sees_ahead]
