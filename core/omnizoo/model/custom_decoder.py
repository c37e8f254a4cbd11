"""One step of a family's own decoder module, on the core's embedding, positions and paged attention."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from omnizoo.kernels import Kernels, PagedBatch, Rotation
from omnizoo.layers import Weights
from omnizoo.model.decoder import Decoder, Step
from omnizoo.model.decoder_weights import DecoderModules, Embedding
from omnizoo.model.rotations import Rotations
from omnizoo.plugin import DecoderModule, DecoderSpec


class CustomModules(DecoderModules):
    """The embedding, with the family's module in place of the spec's layers, final norm and head."""

    def __init__(self, weights: Weights, spec: DecoderSpec, module: DecoderModule) -> None:
        self.spec = spec
        self.embedding = Embedding(weights / spec.names.embedding, spec)
        self.module = module


class CustomDecoder(Decoder):
    """Each adapter has a module of its own, so the tokens of each take their turn."""

    def __init__(self, spec: DecoderSpec, kernels: Kernels) -> None:
        self.spec = spec
        self._kernels = kernels
        self._rotations = Rotations(spec.rotary, kernels.device)

    def __call__(self, step: Step, cache: Tensor) -> Tensor:
        spec, num_axes = self.spec, self.spec.rotary.num_axes
        x = torch.cat([group.modules.embedding(group.token_ids) for group in step.groups])
        for start, rows in step.media_rows:
            x[start : start + len(rows)] = rows
        rotation = step.rotation or self._rotations(step.positions, step.long_rotary)
        parts = []
        for group in step.groups:
            assert isinstance(group.modules, CustomModules)
            module, tokens = group.modules.module, group.tokens
            own = _ModuleStep(
                spec,
                self._kernels,
                step.positions[tokens.start * num_axes : tokens.stop * num_axes],
                replace(rotation, cos=rotation.cos[tokens], sin=rotation.sin[tokens]),
                step.batch if len(step.groups) == 1 else _part_of(step.batch, tokens),
                cache,
            )
            hidden = module(x[tokens], own)
            own.check_finished()
            if len(wanted := step.output_rows[group.outputs]):
                parts.append(module.logits(hidden[wanted - tokens.start]))
                _check_shape("logits", parts[-1], len(wanted), spec.vocab_size)
        if not parts:
            return x.new_empty(0, spec.vocab_size, dtype=torch.float32)
        logits = (parts[0] if len(parts) == 1 else torch.cat(parts)).float().contiguous()
        return logits if spec.logit_scale == 1 else logits.mul_(spec.logit_scale)


class _ModuleStep:
    """A `DecoderStep` that checks its use: a slip would leave wrong keys in the cache for later requests."""

    def __init__(
        self,
        spec: DecoderSpec,
        kernels: Kernels,
        positions: Sequence[int],
        rotation: Rotation,
        batch: PagedBatch,
        cache: Tensor,
    ) -> None:
        self.rotation = rotation
        self._spec = spec
        self._kernels = kernels
        self._positions = positions
        self._batch = batch
        self._cache = cache
        self._layers_left = set(range(spec.num_layers))

    @cached_property
    def positions(self) -> Tensor:
        return torch.tensor(self._positions, device=self._kernels.device).view(-1, self._spec.rotary.num_axes)

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        spec, count = self._spec, len(self._batch.slots)
        if layer not in self._layers_left:
            raise RuntimeError(
                f"The decoder module must attend once in each of the layers 0 to {spec.num_layers - 1}, "
                f"so it cannot attend in layer {layer} now."
            )
        self._layers_left.remove(layer)
        _check_shape("queries", queries, count, spec.num_heads, spec.head_size)
        _check_shape("keys", keys, count, spec.num_kv_heads, spec.head_size)
        _check_shape("values", values, count, spec.num_kv_heads, spec.head_size)
        q, k, v = (
            (x if x.stride(-1) == 1 else x.contiguous()).to(self._kernels.dtype) for x in (queries, keys, values)
        )
        return self._kernels.paged_attention(q, k, v, self._batch, self._cache[layer])

    def check_finished(self) -> None:
        if self._layers_left:
            raise RuntimeError(f"The decoder module did not attend in layer {min(self._layers_left)}.")


def _check_shape(name: str, tensor: Tensor, *shape: int) -> None:
    if tensor.shape != shape:
        raise RuntimeError(f"The decoder module gave {name} of {list(tensor.shape)}, but its spec needs {list(shape)}.")


def _part_of(batch: PagedBatch, tokens: slice) -> PagedBatch:
    """The sequences that feed these tokens."""
    starts = batch.query_starts.tolist()
    first, stop = starts.index(tokens.start), starts.index(tokens.stop)
    return PagedBatch(
        query_starts=batch.query_starts[first : stop + 1] - tokens.start,
        lengths=batch.lengths[first:stop],
        page_table=batch.page_table[first:stop],
        slots=batch.slots[tokens],
    )
