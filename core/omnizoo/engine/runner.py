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
        self._device = None if model.kernels.device.type == "cpu" else model.kernels.device
        self._pages: list[list[int]] = []
        self._table = torch.empty(0)
        self._media = media
        self._num_axes = spec.rotary.num_axes
        self._cache = model.kernels.allocate_cache(
            spec.num_layers, num_pages, spec.num_kv_heads, spec.head_size, cache_dtype
        )

    def run(self, chunks: Sequence[Chunk]) -> Tensor:
        """The wanted logits of each chunk in turn. Chunks that share an adapter should lie together."""
        positions: list[int] = []
        long_rotary: list[bool] = []
        slots: list[int] = []
        output_rows: list[int] = []
        media_rows: list[tuple[int, Tensor]] = []
        groups, query_starts = [], [0]
        for variant, members in groupby(chunks, key=lambda chunk: chunk.sequence.request.variant):
            first_token, first_output = len(slots), len(output_rows)
            token_ids: list[int] = []
            for chunk in members:
                sequence, start, stop, first_logits = chunk
                offset, pages = len(slots) - start, sequence.pages
                token_ids += sequence.token_ids[start:stop]
                positions += self._positions(chunk)
                long_rotary += [sequence.long_rotary] * (stop - start)
                slots += [pages[i // PAGE_SIZE] * PAGE_SIZE + i % PAGE_SIZE for i in range(start, stop)]
                output_rows += range(first_logits + offset, stop + offset)
                if start < sequence.prompt_length:
                    media_rows += self._media_rows(chunk, offset)
                query_starts.append(len(slots))
            tokens, outputs = slice(first_token, len(slots)), slice(first_output, len(output_rows))
            groups.append(Group(variant.decoder, self._upload(token_ids, np.int64), tokens, outputs))
        step = Step(
            media_rows=media_rows,
            positions=positions,
            long_rotary=long_rotary,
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

    def _positions(self, chunk: Chunk) -> list[int]:
        sequence, start, stop, _ = chunk
        prompt, length = sequence.request.prompt, sequence.prompt_length
        known: list[int] = prompt.positions[start:stop].ravel().tolist() if start < length else []
        shift = prompt.next_position - length
        return known + [i + shift for i in range(max(start, length), stop) for _ in range(self._num_axes)]

    def _page_table(self, chunks: Sequence[Chunk]) -> Tensor:
        """Decoding changes it only once in a page's worth of steps."""
        pages = [chunk.sequence.pages for chunk in chunks]
        if pages != self._pages:
            width = max(map(len, pages))
            self._table = self._upload([own + [0] * (width - len(own)) for own in pages])
            self._pages = [own.copy() for own in pages]
        return self._table

    def _upload(self, values: ArrayLike, dtype: DTypeLike = np.int32) -> Tensor:
        tensor = torch.from_numpy(np.array(values, dtype))
        return tensor if self._device is None else tensor.to(self._device)
