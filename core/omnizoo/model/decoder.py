"""One step of the language model, for any list of blocks and any mix of adapters."""

from dataclasses import fields
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from omnizoo.blocks.block import KeysAndValues, Step
from omnizoo.blocks.head import Output
from omnizoo.kernels import Cache, Kernels, PagedBatch
from omnizoo.kernels.fusing import fuse
from omnizoo.model.architecture import Architecture, DecoderModules
from omnizoo.model.batch import Batch
from omnizoo.model.rotations import Rotations

_PAGED = [field.name for field in fields(PagedBatch)]


class _Layers(list[Tensor]):
    """A cache whose layers differ. Unlike a plain list, it can be referred to weakly."""


class Decoder:
    def __init__(self, architecture: Architecture, base: DecoderModules, kernels: Kernels) -> None:
        self._spec, self._states, self._base, self._kernels = architecture.spec, architecture.states, base, kernels
        self._blocks = blocks = [block for _, block in architecture.blocks]
        self._own_states = [slice(*own) for own in pairwise(accumulate((len(b.states) for b in blocks), initial=0))]
        self._rotations = Rotations(self._spec.rotary, kernels.device)
        fused = [block.fused(own) for block, own in zip(blocks[1:], base[1:], strict=True) if block.acts_without_media]
        self._fused = fuse(kernels, fused[:-1], fused[-1]) if all(fused) else None
        self._fuses_media = all(block.acts_without_media for block in blocks)

    def allocate_cache(self, num_pages: int, dtype: torch.dtype, num_slots: int) -> Cache:
        """A layer for each state of the blocks, in their order. One number names a page, or a slot, in all of them."""
        allocate, states, device = self._kernels.allocate_cache, self._states, self._kernels.device
        if len(set(states)) == 1 and isinstance(states[0], KeysAndValues):
            return allocate(len(states), num_pages, *states[0], dtype)
        return _Layers(
            allocate(1, num_pages, *state, dtype)[0]
            if isinstance(state, KeysAndValues)
            else torch.empty(num_slots, state.num_values, dtype=torch.float32, device=device)
            for state in states
        )

    def __call__(self, batch: Batch, cache: Cache) -> Output:
        """For the batch's output rows, with the logits in float32. Running a batch again leaves the same in `cache`."""
        arrays = batch.arrays
        step = Step(
            kernels=self._kernels,
            positions=arrays["positions"],
            rotation=self._rotations(arrays["positions"], arrays["long_rotary"]),
            batch=PagedBatch(**{name: arrays[name] for name in _PAGED}),
            media_rows=batch.media_rows,
            output_rows=arrays["output_rows"],
            groups=batch.groups,
        )
        x: Any = self._blocks[0].run([own[0] for own in batch.modules], arrays["token_ids"], step, ())
        is_base = all(own is self._base for own in batch.modules)
        if self._fused and is_base and (self._fuses_media or not step.media_rows):
            x = self._fused(x, step.rotation, step.batch, cache, step.output_rows)
        else:
            for index, block in enumerate(self._blocks[1:], 1):
                x = block.run([own[index] for own in batch.modules], x, step, cache[self._own_states[index]])
        hidden, logits = x
        logits = logits if logits.dtype is torch.float32 else logits.float()
        return hidden, logits if self._spec.logit_scale == 1 else logits.mul_(self._spec.logit_scale)
