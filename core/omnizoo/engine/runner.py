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
from omnizoo.model.batch import Batch, CrossFeed, Feed, build_batch, next_batch
from omnizoo.model.device import upload
from omnizoo.model.model import Model
from omnizoo.startup.config import EngineConfig
from omnizoo.startup.graph_shapes import graph_shapes

_SEQUENCE = attrgetter("sequence")


class Launched(NamedTuple):
    """A step that the decoder has been given. A GPU may still be at work on it."""

    chunks: list[Chunk]
    firsts: list[int]
    """Where each chunk's outputs begin among the rows of the next two."""
    hidden: Tensor | None
    logits: Tensor
    """Good until the next step is launched."""
    decoding: Batch | None = None
    """Its batch, if the next one for the same sequences follows from that."""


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

    def launch(self, chunks: list[Chunk]) -> Launched:
        return self._launch(*self._build(chunks, {}))

    def launch_after(self, step: Launched, tokens: Tensor, chunks: list[Chunk]) -> Launched:
        """For chunks that were planned ahead. `tokens` has one for each of the step's outputs."""
        sequences = list(map(_SEQUENCE, chunks))
        if step.decoding and sequences == list(map(_SEQUENCE, step.chunks)):
            targets = [chunk.sequence.new_slots[chunk.stop] for chunk in chunks] if sequences[0].new_slots else ()
            batch = next_batch(step.decoding, [sequence.pages for sequence in sequences], targets)
            _, logits = self._run(replace(batch, sampled=tokens))
            return Launched(chunks, step.firsts, None, logits, batch)
        stops = accumulate([len(chunk.outputs) for chunk in step.chunks])
        places = {chunk.sequence: stop - 1 for chunk, stop in zip(step.chunks, stops, strict=True)}
        chunks, batch = self._build(chunks, places)
        launched = self._launch(chunks, replace(batch, sampled=tokens))
        is_decoding = places.keys() >= set(sequences) and "window_slots" not in batch.arrays
        return launched._replace(decoding=batch) if is_decoding else launched

    def _build(self, chunks: list[Chunk], places: Mapping[Sequence, int]) -> tuple[list[Chunk], Batch]:
        """Those that share an adapter are put together. `places` has the index of each token that is being sampled."""
        chunks = sorted(chunks, key=attrgetter("sequence.request.variant.identity"))
        batch = build_batch([self._feed(chunk, places) for chunk in chunks])
        return chunks, replace(batch, wants_all_hidden=True) if self.head else batch

    def _launch(self, chunks: list[Chunk], batch: Batch) -> Launched:
        requests = map(attrgetter("sequence.request"), chunks)
        wants_hidden = not self.head and any(own.listener and own.awaited_state is not None for own in requests)
        hidden, logits = self._run(batch, may_replay=not wants_hidden)
        if self.head and hidden is not None:
            rows = map(slice, starts := batch.arrays["query_starts"].tolist(), starts[1:])
            following = (self._media_rows(chunk.sequence, chunk.start + 1, chunk.outputs.stop + 1) for chunk in chunks)
            self.head.take({c.sequence: (hidden[r], m) for c, r, m in zip(chunks, rows, following, strict=True)})
            hidden = hidden if len(hidden) == len(logits) else hidden[batch.arrays["output_rows"]]
        return Launched(chunks, [0, *accumulate([chunk.num_outputs for chunk in chunks[:-1]])], hidden, logits)

    def _run(self, batch: Batch, *, may_replay: bool = True) -> Output:
        if may_replay and self._graphs and (output := self._graphs.run(batch)):
            return output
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
