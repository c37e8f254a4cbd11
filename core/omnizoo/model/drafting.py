"""A decoder with its drafting head. Both run through one call, so that tensor parallelism need not tell them apart."""

from dataclasses import replace
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from omnizoo.blocks.drafting import HIDDEN, DraftAttention
from omnizoo.blocks.head import Output
from omnizoo.kernels import Cache, Kernels
from omnizoo.model.architecture import Architecture, DecoderModules
from omnizoo.model.batch import Batch
from omnizoo.model.decoder import Decoder


class _HeadDecoder(Decoder):
    def __call__(self, batch: Batch, cache: Cache) -> Output:
        """Adapters leave the head alone. A batch without outputs only writes its keys and values."""
        batch = replace(batch, modules=[self._base])
        if len(batch.arrays["output_rows"]):
            return super().__call__(batch, cache)
        step, (embedding, attention, *_) = self._step(batch), self._blocks
        assert isinstance(attention, DraftAttention)
        attention.write(self._base[1], embedding.forward(self._base[0], step.token_ids, step, ()), step, cache)
        return None, torch.empty(0)


class DraftingDecoder(Decoder):
    """A batch that carries hidden states is the head's."""

    def __init__(
        self, architecture: Architecture, base: DecoderModules, head: DecoderModules, kernels: Kernels
    ) -> None:
        super().__init__(architecture, base, kernels)
        assert architecture.drafting_head
        self._head = _HeadDecoder(architecture.drafting_head, head, kernels)
        self._head_caches: Any = WeakIdKeyDictionary()

    def allocate_cache(self, num_pages: int, dtype: torch.dtype, *others: Any, **named: Any) -> Cache:
        """The head's pages have the numbers of the decoder's, and so are shared, kept and freed with them."""
        cache = super().allocate_cache(num_pages, dtype, *others, **named)
        self._head_caches[cache] = self._head.allocate_cache(num_pages, dtype, 0)
        return cache

    def __call__(self, batch: Batch, cache: Cache) -> Output:
        if HIDDEN in batch.carried:
            return self._head(batch, self._head_caches[cache])
        return super().__call__(batch, cache)
