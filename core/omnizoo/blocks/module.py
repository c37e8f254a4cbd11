"""A family's own decoder module, as one block in place of the layers and the head."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

import torch
from torch import Tensor

from omnizoo.blocks.adapters import Modules
from omnizoo.blocks.attention import Attention
from omnizoo.blocks.block import DecoderBlock, KeysAndValues, Recurrent, State, Step
from omnizoo.blocks.cross_attention import CrossAttention
from omnizoo.blocks.head import Output
from omnizoo.blocks.recurrence import Recurrence
from omnizoo.blocks.rotary import Rotary
from omnizoo.kernels import Cache, Rotation
from omnizoo.layers import Weights
from omnizoo.types import CheckpointError


@dataclass(frozen=True, kw_only=True)
class ModuleState(DecoderBlock[Tensor]):
    """Stands in a spec's `layers` for a decoder module's own recurrent mixer, of which the core needs only this."""

    num_values: int

    def load(self, weights: Weights, hidden_size: int) -> NoReturn:
        raise CheckpointError("A ModuleState has no arithmetic, so its family needs a decoder_module.")

    def forward(self, modules: Modules, x: Tensor, step: Step, cache: Cache) -> NoReturn:
        raise AssertionError("it cannot be loaded")

    @property
    def states(self) -> Sequence[Recurrent]:
        return [Recurrent(self.num_values)]


@dataclass(frozen=True, kw_only=True)
class PluginModule(DecoderBlock[Output]):
    factory: Callable[[Weights], Any]
    layers: Sequence[Sequence[DecoderBlock[Tensor]]]
    """Those of its spec, which give the sizes."""
    vocab_size: int
    feature_levels: int

    def __post_init__(self) -> None:
        for index, layer in enumerate(self.layers):
            paged = [b for b in layer if b.borrows_from is not None or KeysAndValues in map(type, b.states)]
            if len(paged) > 1 or not all(isinstance(block, Attention) for block in paged):
                raise CheckpointError(f"A decoder module attends by one Attention in a layer. Change layer {index}.")
            if any(isinstance(block, CrossAttention) for block in layer):
                raise CheckpointError(f"A decoder module cannot have cross attention. List blocks for layer {index}.")
            if sum(isinstance(state, Recurrent) for block in layer for state in block.states) > 1:
                raise CheckpointError(f"A decoder module has one recurrent state in a layer. Join those of {index}.")

    def load(self, weights: Weights, hidden_size: int) -> Modules:
        return {"module": self.factory(weights)}

    def forward(self, modules: Modules, x: Tensor, step: Step, cache: Cache) -> Output:
        hidden = modules["module"](x, own := _ModuleStep(self, step, cache, x.shape[1]))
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

    @cached_property
    def attentions(self) -> dict[int, Attention]:
        """By layer."""
        return {index: b for index, layer in enumerate(self.layers) for b in layer if isinstance(b, Attention)}

    @cached_property
    def owned_states(self) -> list[tuple[int, State]]:
        """Each with its layer."""
        return [(index, state) for index, layer in enumerate(self.layers) for b in layer for state in b.states]

    @property
    def states(self) -> Sequence[State]:
        return [state for _, state in self.owned_states]

    @property
    def rotaries(self) -> Sequence[Rotary]:
        return [rotary for block in self.attentions.values() for rotary in block.rotaries]

    @property
    def sees_ahead(self) -> bool:
        return any(block.sees_ahead for block in self.attentions.values())

    def working_values(self, native: bool) -> int:
        return max(sum(block.working_values(native) for block in layer) for layer in self.layers)

    @property
    def stream_copies(self) -> int:
        return bool(self.feature_levels) + max(sum(block.stream_copies for block in layer) for layer in self.layers)


class _ModuleStep:
    """A `DecoderStep` that checks its use: a slip would leave wrong keys or states in the cache for later requests."""

    def __init__(self, module: PluginModule, step: Step, cache: Cache, hidden_size: int) -> None:
        self.token_ids, self.rotation = step.token_ids, step.rotation
        self._attentions, self._step, self._hidden_size = module.attentions, step, hidden_size
        self._cache = {(layer, type(state)): cache[index] for index, (layer, state) in enumerate(module.owned_states)}
        self._levels = range(1, module.feature_levels + 1)
        self._levels_left = set(self._levels)
        self._layers = {"attend": [*self._attentions], "scan": [at for at, kind in self._cache if kind is Recurrent]}
        self._layers_left = {verb: set(layers) for verb, layers in self._layers.items()}

    @cached_property
    def positions(self) -> Tensor:
        return self._step.positions.long()

    def rotation_of(self, layer: int) -> Rotation:
        return self._step.rotation_of(self._attentions[layer].rotary if layer in self._attentions else None)

    def attend(self, layer: int, queries: Tensor, keys: Tensor | None, values: Tensor | None) -> Tensor:
        self._begin("attend", layer)
        block, tokens = self._attentions[layer], len(self.token_ids)
        queries = self._heads("queries", queries, tokens, block.num_heads, block.head_size)
        if (lender := block.shares_layer) is None:
            keys = self._heads("keys", keys, tokens, block.num_kv_heads, block.head_size)
            values = self._heads("values", values, tokens, block.num_kv_heads, block.head_size)
        elif keys is not None or values is not None or lender in self._layers_left["attend"]:
            raise RuntimeError(f"Layer {layer} shares the keys of layer {lender}: attend after it, and give None.")
        cache = self._cache[layer if lender is None else lender, KeysAndValues]
        return self._step.attend(queries, keys, values, cache, block.rule)

    def scan(self, layer: int, function: Recurrence, x: Tensor) -> Tensor:
        self._begin("scan", layer)
        return self._step.scan(function, x, self._cache[layer, Recurrent])

    def features(self, level: int) -> Tensor:
        if level not in self._levels:
            raise RuntimeError(
                f"The spec has {len(self._levels)} feature_levels, counted from 1, and no level {level}."
            )
        self._levels_left.discard(level)
        kernels = self._step.kernels
        rows = torch.zeros(len(self.token_ids), self._hidden_size, dtype=kernels.dtype, device=kernels.device)
        for start, features in self._step.media_rows:
            rows[start : start + len(features)] = features.split(self._hidden_size, dim=1)[level]
        return rows

    def check_finished(self) -> None:
        for verb, layers in self._layers_left.items():
            if layers:
                raise RuntimeError(f"The decoder module did not {verb} in layer {min(layers)}.")
        if self._levels_left:
            raise RuntimeError(f"The decoder module did not take level {min(self._levels_left)} of the features.")

    def _begin(self, verb: str, layer: int) -> None:
        if layer not in self._layers_left[verb]:
            raise RuntimeError(
                f"By its spec the decoder module must {verb} once in each of the layers {self._layers[verb]}, "
                f"so it cannot {verb} in layer {layer} now."
            )
        self._layers_left[verb].remove(layer)

    def _heads(self, name: str, x: Tensor | None, *shape: int) -> Tensor:
        if x is None:
            raise RuntimeError(f"The decoder module gave no {name}, but its spec needs {list(shape)}.")
        _check_shape(name, x, *shape)
        return (x if x.stride(-1) == 1 else x.contiguous()).to(self._step.kernels.dtype)


def _check_shape(name: str, tensor: Tensor, *shape: int) -> None:
    if tensor.shape != shape:
        raise RuntimeError(f"The decoder module gave {name} of {list(tensor.shape)}, but its spec needs {list(shape)}.")
