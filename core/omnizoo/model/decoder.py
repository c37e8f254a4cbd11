"""One step of the language model, for any list of blocks and any mix of adapters."""

from collections.abc import Callable
from dataclasses import fields, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from omnizoo.blocks.adapters import Modules, mixed
from omnizoo.blocks.block import CrossKeysAndValues, DecoderBlock, KeysAndValues, Recurrent, Step
from omnizoo.blocks.cross_attention import CrossAttention
from omnizoo.blocks.head import Output
from omnizoo.kernels import Cache, Kernels, PagedBatch
from omnizoo.kernels.fusing import FusedAttention, Projection, fuse
from omnizoo.kernels.interface import FusedStep
from omnizoo.model.architecture import Architecture, DecoderModules
from omnizoo.model.batch import Batch, CrossFill
from omnizoo.model.rotations import Rotations

_PAGED = [field.name for field in fields(PagedBatch)]


class _Layers(list[Tensor]):
    """A cache whose layers differ. Unlike a plain list, it can be referred to weakly."""


class Decoder:
    def __init__(self, architecture: Architecture, base: DecoderModules, kernels: Kernels) -> None:
        self._spec, self._states, self._base, self._kernels = architecture.spec, architecture.states, base, kernels
        self._blocks = blocks = [block for _, block in architecture.blocks]
        self._own_states = architecture.states_by_block()
        others = dict.fromkeys(rotary for block in blocks for rotary in block.rotaries)
        self._rotations = {key: Rotations(key or self._spec.rotary, kernels.device) for key in (None, *others)}
        layers = (*self._spec.expand_layers(), blocks)  # a decoder module is one block for all of its spec's
        self._shares_keys = any(block.borrows_from is not None for layer in layers for block in layer)
        fused = [self._record(b, own) for b, own in zip(blocks[1:], base[1:], strict=True) if b.acts_without_media]
        self._records, self._fused = fused, fuse(kernels, fused[:-1], fused[-1]) if all(fused) else None
        self._fuses_media = all(block.acts_without_media for block in blocks)
        self._prefixes = [prefix for prefix, _ in architecture.blocks]
        self.observer: Callable[[str, Tensor], None] | None = None
        """Is shown the stream after each block, with that block's prefix. The step is then not fused."""

    def allocate_cache(
        self,
        num_pages: int,
        dtype: torch.dtype,
        num_slots: int,
        num_window_pages: int | None = None,
        num_cross_pages: int = 0,
    ) -> Cache:
        """A layer for each state of the blocks, in their order. A page or a slot has one number in all of a kind."""
        states, kernels = self._states, self._kernels

        def paged(num_layers: int, state: KeysAndValues | CrossKeysAndValues) -> Tensor:
            if isinstance(state, CrossKeysAndValues):
                count = num_cross_pages
            else:
                count = num_window_pages if state.window and num_window_pages is not None else num_pages
            return kernels.allocate_cache(num_layers, count, state.num_heads, state.head_size, dtype)

        if len(set(states)) == 1 and isinstance(states[0], KeysAndValues):
            return paged(len(states), states[0])
        return _Layers(
            torch.empty(num_slots, state.num_values, dtype=torch.float32, device=kernels.device)
            if isinstance(state, Recurrent)
            else paged(1, state)[0]
            for state in states
        )

    def __call__(self, batch: Batch, cache: Cache) -> Output:
        """For the batch's output rows, with the logits in float32. Running a batch again leaves the same in `cache`."""
        for fill in batch.cross_fills:
            self._fill(fill, cache)
        step = self._step(batch)
        needs_more = batch.wants_all_hidden and len(step.output_rows) < len(step.token_ids)
        x: Any = self._embed(batch, step) if batch.embeddings is None else batch.embeddings
        is_base = all(own is self._base for own in batch.modules)
        if self._fused and is_base and not self.observer and (self._fuses_media or not step.media_rows):
            rotations = list(step.rotations.values())
            if needs_more:
                rows = torch.arange(len(x), dtype=torch.int32, device=x.device)
                hidden, _ = self._fused_without_logits(x, rotations, step.batch, cache, rows)
                logits = self._base[-1]["output"](hidden[step.output_rows])
            else:
                hidden, logits = self._fused(x, rotations, step.batch, cache, step.output_rows)
        else:
            for index, block in enumerate(self._blocks[1:], 1):
                if self.observer:
                    self.observer(self._prefixes[index - 1], x)
                stream = x
                x = block.run([own[index] for own in batch.modules], x, step, cache[self._own_states[index]])
            hidden, logits = x
            if needs_more:
                hidden = mixed([own[-1] for own in batch.modules], [own.tokens for own in batch.groups])["norm"](stream)
        if batch.logits is not None:
            logits = batch.logits.copy_(logits)
        elif logits.dtype is not torch.float32:
            logits = logits.float()
        if self._spec.logit_scale != 1:
            logits.mul_(self._spec.logit_scale)
        if cap := self._spec.logit_soft_cap:
            logits.div_(cap).tanh_().mul_(cap)
        return hidden, logits

    def embed(self, batch: Batch) -> Tensor:
        """Its `embeddings`."""
        return self._embed(batch, self._step(batch, rotates=False))

    def _embed(self, batch: Batch, step: Step) -> Tensor:
        x: Tensor = self._blocks[0].run([own[0] for own in batch.modules], step.token_ids, step, ())
        return x

    def _step(self, batch: Batch, *, rotates: bool = True) -> Step:
        arrays, tables = batch.arrays, self._rotations if rotates else {}
        if "pages" in arrays:
            arrays = {**arrays, "page_table": batch.page_table(arrays)}
        return Step(
            kernels=self._kernels,
            token_ids=arrays["token_ids"],
            positions=arrays["positions"],
            rotations={key: own(arrays["positions"], arrays["long_rotary"]) for key, own in tables.items()},
            batch=PagedBatch(**{name: arrays[name] for name in _PAGED if name in arrays}),
            shares_keys=self._shares_keys,
            media_rows=batch.media_rows,
            output_rows=arrays["output_rows"],
            groups=batch.groups,
            carried=dict(batch.carried),
        )

    @cached_property
    def _fused_without_logits(self) -> FusedStep:
        """A fused step gives hidden states only beside their logits, so this one has a vocabulary of one."""
        *blocks, head = self._records
        nothing = self._kernels.pack(torch.zeros(1, self._spec.hidden_size, dtype=self._kernels.dtype))
        fused = fuse(self._kernels, blocks, replace(head, output=Projection(matrix=nothing)))
        assert fused
        return fused

    def _fill(self, fill: CrossFill, cache: Cache) -> None:
        kernels, first = self._kernels, fill.first_slot
        rows = fill.rows[:, : self._spec.hidden_size].to(kernels.device, kernels.dtype)
        slots = torch.arange(first, first + len(rows), dtype=torch.int32, device=kernels.device)
        for block, modules, own in zip(self._blocks, fill.modules, self._own_states, strict=True):
            if isinstance(block, CrossAttention):
                kernels.write_cache(*block.keys_and_values(modules, rows), slots, cache[own.start])

    def _record(self, block: DecoderBlock[Any], modules: Modules) -> Any:
        record = block.fused(modules)
        if isinstance(record, FusedAttention) and block.rotaries:
            return replace(record, rotation=list(self._rotations).index(block.rotaries[0]))
        return record
