"""A family's own decoder module, as one block in place of the layers and the head."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from omnizoo.blocks.adapters import Modules
from omnizoo.blocks.attention import Attention
from omnizoo.blocks.block import DecoderBlock, KeysAndValues, State, Step
from omnizoo.blocks.head import Output
from omnizoo.kernels import Cache
from omnizoo.layers import Weights
from omnizoo.types import CheckpointError


@dataclass(frozen=True, kw_only=True)
class PluginModule(DecoderBlock[Output]):
    factory: Callable[[Weights], Any]
    layers: Sequence[Sequence[DecoderBlock[Tensor]]]
    """Those of its spec, which give the sizes."""
    vocab_size: int

    def __post_init__(self) -> None:
        if not all(isinstance(state, KeysAndValues) for state in self.states):
            raise CheckpointError("A decoder module can only attend, so its spec's layers cannot be recurrent.")

    def load(self, weights: Weights, hidden_size: int) -> Modules:
        return {"module": self.factory(weights)}

    def forward(self, modules: Modules, x: Tensor, step: Step, cache: Cache) -> Output:
        attentions = [block for layer in self.layers for block in layer if isinstance(block, Attention)]
        hidden = modules["module"](x, own := _ModuleStep(attentions, step, cache))
        own.check_finished()
        if not len(step.output_rows):
            return None, x.new_empty(0, self.vocab_size, dtype=torch.float32)
        logits = modules["module"].logits(hidden[step.output_rows])
        _check_shape("logits", logits, len(step.output_rows), self.vocab_size)
        return None, logits

    def run(self, modules: Sequence[Modules], x: Tensor, step: Step, cache: Cache) -> Output:
        """Each adapter has a module of its own, so the tokens of each take their turn."""
        turns = zip(modules, step.groups, strict=True)
        return None, torch.cat([self.forward(own, x[g.tokens], step.part(g), cache)[1] for own, g in turns])

    @property
    def states(self) -> Sequence[State]:
        return [state for layer in self.layers for block in layer for state in block.states]

    def working_values(self, native: bool) -> int:
        return max(sum(block.working_values(native) for block in layer) for layer in self.layers)


class _ModuleStep:
    """A `DecoderStep` that checks its use: a slip would leave wrong keys in the cache for later requests."""

    def __init__(self, attentions: Sequence[Attention], step: Step, cache: Cache) -> None:
        self.rotation = step.rotation
        self._attentions, self._step, self._cache = attentions, step, cache
        self._layers_left = set(range(len(attentions)))

    @cached_property
    def positions(self) -> Tensor:
        return self._step.positions.long()

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        if layer not in self._layers_left:
            raise RuntimeError(
                f"The decoder module must attend once in each of the layers 0 to {len(self._attentions) - 1}, "
                f"so it cannot attend in layer {layer} now."
            )
        self._layers_left.remove(layer)
        sizes, kernels, batch = self._attentions[layer], self._step.kernels, self._step.batch
        _check_shape("queries", queries, len(batch.slots), sizes.num_heads, sizes.head_size)
        _check_shape("keys", keys, len(batch.slots), sizes.num_kv_heads, sizes.head_size)
        _check_shape("values", values, len(batch.slots), sizes.num_kv_heads, sizes.head_size)
        q, k, v = ((x if x.stride(-1) == 1 else x.contiguous()).to(kernels.dtype) for x in (queries, keys, values))
        return kernels.paged_attention(q, k, v, batch, self._cache[layer])

    def check_finished(self) -> None:
        if self._layers_left:
            raise RuntimeError(f"The decoder module did not attend in layer {min(self._layers_left)}.")


def _check_shape(name: str, tensor: Tensor, *shape: int) -> None:
    if tensor.shape != shape:
        raise RuntimeError(f"The decoder module gave {name} of {list(tensor.shape)}, but its spec needs {list(shape)}.")
