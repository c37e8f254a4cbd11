"""From a step's chunks, through the decoder, to logits."""

from dataclasses import replace

import torch
from torch import Tensor

from omnizoo.engine.cross_slots import CrossSlots
from omnizoo.engine.drafting_head import HeadProposer, MediaRows
from omnizoo.engine.encoder_cache import EncoderCache
from omnizoo.engine.graphs import Graphs
from omnizoo.engine.scheduler import Chunk
from omnizoo.engine.sequence import Sequence
from omnizoo.kernels import PAGE_SIZE
from omnizoo.model.batch import CrossFeed, Feed, build_batch
from omnizoo.model.device import upload
from omnizoo.model.model import Model
from omnizoo.startup.config import EngineConfig, graph_sizes


class Runner:
    def __init__(self, config: EngineConfig, model: Model, media: EncoderCache, cross: CrossSlots | None) -> None:
        self._decoder, self._device, self._media, self._cross = model.decoder, model.kernels.device, media, cross
        plan = config.plan
        num_pages, num_window_pages = plan.kv_cache_tokens // PAGE_SIZE, plan.window_cache_tokens // PAGE_SIZE
        cross_width = config.sizing.cross.num_pages
        self._cache = model.decoder.allocate_cache(
            num_pages,
            config.precision.kv_cache,
            plan.state_slots,
            num_window_pages,
            plan.cross_cache_items * cross_width,
        )
        self.head = HeadProposer(config, model, self._cache) if config.blueprint.architecture.drafting_head else None
        sizes = graph_sizes(config, model.kernels)
        with torch.inference_mode():
            self._graphs = Graphs(model, self._cache, sizes, plan, cross_width) if sizes else None

    def run(self, chunks: list[Chunk]) -> tuple[Tensor | None, Tensor]:
        """The hidden states and the logits of the chunks' outputs, good until the next step.

        Chunks that share an adapter should lie together.
        """
        batch = build_batch([self._feed(chunk) for chunk in chunks])
        if self._graphs and self._graphs.holds(batch) and all(c.sequence.request.awaited_state is None for c in chunks):
            return None, self._graphs.replay(batch)
        arrays = upload(batch.arrays, self._device)
        hidden, logits = self._decoder(replace(batch, arrays=arrays, wants_all_hidden=bool(self.head)), self._cache)
        if self.head and hidden is not None:
            rows = map(slice, starts := batch.arrays["query_starts"].tolist(), starts[1:])
            following = (self._media_rows(chunk.sequence, chunk.start + 1, chunk.outputs.stop + 1) for chunk in chunks)
            self.head.take({c.sequence: (hidden[r], m) for c, r, m in zip(chunks, rows, following, strict=True)})
            hidden = hidden if len(hidden) == len(logits) else hidden[arrays["output_rows"]]
        return hidden, logits

    def _feed(self, chunk: Chunk) -> Feed:
        sequence, start, stop, outputs, draft = chunk
        return Feed(
            modules=sequence.request.variant.decoder,
            start=start,
            token_ids=[*sequence.token_ids[start:stop], *draft],
            positions=sequence.positions(start, stop + len(draft)),
            long_rotary=sequence.long_rotary,
            pages=sequence.pages,
            num_outputs=chunk.num_outputs,
            media_rows=self._media_rows(sequence, start, stop),
            state_source=sequence.slot,
            state_targets=[(count - 1 - start, slot) for count, slot in sequence.new_slots.items()],
            whole_spans=_whole_spans(chunk) if start < sequence.prompt_length else (),
            num_seen_only=stop - outputs.stop,
            window_pages=sequence.window_pages,
            first_window_page=sequence.first_window_page,
            cross=self._cross_feed(sequence),
        )

    def _cross_feed(self, sequence: Sequence) -> CrossFeed | None:
        if not (self._cross and (item := sequence.request.prompt.cross_item)):
            return None
        rows = None if self._cross.is_filled(sequence) else self._media.rows(sequence, item)
        return CrossFeed(self._cross.pages_of(sequence), item.layout.num_rows, rows)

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
