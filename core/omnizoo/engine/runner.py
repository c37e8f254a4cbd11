"""From a step's chunks to tensors, through the decoder, to logits."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor

from omnizoo.engine.encoder_cache import EncoderCache
from omnizoo.engine.scheduler import Chunk
from omnizoo.kernels import PAGE_SIZE, PagedBatch
from omnizoo.model.decoder import Group, Step
from omnizoo.model.model import Model


class Runner:
    def __init__(self, model: Model, media: EncoderCache, num_pages: int, cache_dtype: torch.dtype) -> None:
        spec = model.family.decoder
        self._decoder = model.decoder
        self._device = model.kernels.device
        self._media = media
        self._num_axes = spec.rotary.num_axes
        self._cache = model.kernels.allocate_cache(
            spec.num_layers, num_pages, spec.num_kv_heads, spec.head_size, cache_dtype
        )

    def run(self, chunks: Sequence[Chunk]) -> Tensor:
        """The wanted logits of each chunk in turn. Chunks that share an adapter should lie together."""
        token_ids: list[int] = []
        slots: list[int] = []
        output_rows: list[int] = []
        media_rows: list[tuple[int, Tensor]] = []
        groups, query_starts = [], [0]
        for variant, members in groupby(chunks, key=lambda chunk: chunk.sequence.request.variant):
            first_token, first_output = len(token_ids), len(output_rows)
            for chunk in members:
                sequence, start, stop, first_logits = chunk
                offset, pages = len(token_ids) - start, sequence.pages
                token_ids += sequence.token_ids[start:stop]
                slots += [pages[i // PAGE_SIZE] * PAGE_SIZE + i % PAGE_SIZE for i in range(start, stop)]
                output_rows += range(first_logits + offset, stop + offset)
                media_rows += self._media_rows(chunk, offset)
                query_starts.append(len(token_ids))
            tokens, outputs = slice(first_token, len(token_ids)), slice(first_output, len(output_rows))
            groups.append(Group(variant.decoder, tokens, outputs))
        long_rotary = [chunk.sequence.long_rotary for chunk in chunks]
        step = Step(
            token_ids=self._upload(token_ids, np.int64),
            media_rows=media_rows,
            positions=self._positions(chunks, query_starts),
            long_rotary=self._upload(np.repeat(long_rotary, np.diff(query_starts)), bool) if any(long_rotary) else None,
            batch=PagedBatch(
                query_starts=self._upload(query_starts),
                lengths=self._upload([chunk.stop for chunk in chunks]),
                page_table=self._page_table(chunks),
                slots=self._upload(slots),
            ),
            output_rows=self._upload(output_rows),
            groups=groups,
        )
        return self._decoder(step, self._cache)

    def _media_rows(self, chunk: Chunk, offset: int) -> list[tuple[int, Tensor]]:
        found = []
        for span in chunk.sequence.spans_within(chunk.start, chunk.stop):
            start, stop = max(span.start, chunk.start), min(span.stop, chunk.stop)
            first = span.first_row + start - span.start
            found.append((start + offset, self._media.rows(chunk.sequence, span.item)[first : first + stop - start]))
        return found

    def _positions(self, chunks: Sequence[Chunk], query_starts: list[int]) -> Tensor:
        positions = np.empty((query_starts[-1], self._num_axes), np.int64)
        for (sequence, start, stop, _), row in zip(chunks, query_starts, strict=False):
            prompt = sequence.request.prompt
            known = prompt.positions[start:stop]
            positions[row : row + len(known)] = known
            shift = prompt.next_position - sequence.prompt_length
            positions[row + len(known) : row + stop - start].T[:] = range(start + len(known) + shift, stop + shift)
        return self._upload(positions, np.int64)

    def _page_table(self, chunks: Sequence[Chunk]) -> Tensor:
        table = np.zeros((len(chunks), max(len(chunk.sequence.pages) for chunk in chunks)), np.int32)
        for row, chunk in zip(table, chunks, strict=True):
            row[: len(chunk.sequence.pages)] = chunk.sequence.pages
        return self._upload(table)

    def _upload(self, values: ArrayLike, dtype: DTypeLike = np.int32) -> Tensor:
        return torch.from_numpy(np.asarray(values, dtype)).to(self._device)
