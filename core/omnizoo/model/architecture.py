"""A family's decoder as one list of blocks, from the embedding to the head. Whatever needs its shape asks these."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, cast

import torch

from omnizoo.blocks.adapters import Modules
from omnizoo.blocks.attention import Attention
from omnizoo.blocks.block import CrossKeysAndValues, DecoderBlock, KeysAndValues, Recurrent, State
from omnizoo.blocks.drafting import DraftAttention, DraftEmbedding
from omnizoo.blocks.embedding import DeepStack, Embedding
from omnizoo.blocks.head import Head
from omnizoo.blocks.module import PluginModule
from omnizoo.layers import Weights
from omnizoo.layers.weights import WeightSource
from omnizoo.plugin import DecoderSpec, DraftingHead, Family
from omnizoo.plugin.decoder import norm_of
from omnizoo.types import CheckpointError


class DecoderModules(list[Modules]):
    """Each block's, for the base model or one adapter. Unlike a plain list, it can be referred to weakly."""


@dataclass(frozen=True, eq=False)
class Architecture:
    spec: DecoderSpec
    blocks: Sequence[tuple[str, DecoderBlock[Any]]]
    """Each with the prefix of its tensors' names."""
    drafting_head: "Architecture | None" = None
    """A decoder of one layer, with this one's embedding, head and page numbers."""

    @classmethod
    def of(cls, family: Family) -> Self:
        spec, names = family.decoder, family.decoder.names
        positions = (names.positions, spec.context_length) if names.positions else None
        embedding = Embedding(
            name=names.embedding, vocab_size=spec.vocab_size, scale=spec.embedding_scale, positions=positions
        )
        blocks: list[tuple[str, DecoderBlock[Any]]] = [("", embedding)]
        blocks += [("", block) for block in spec.before_layers]
        if family.decoder_module is not None:
            module = PluginModule(
                factory=family.decoder_module,
                layers=spec.expand_layers(),
                vocab_size=spec.vocab_size,
                feature_levels=spec.feature_levels,
            )
            return cls(spec, [*blocks, ("", module)])
        for index, layer in enumerate(spec.expand_layers()):
            levels = [DeepStack(index + 1)] if index < spec.feature_levels else []
            blocks += [(f"{names.layers}.{index}", block) for block in (*layer, *levels)]
        norm = norm_of(spec, names.final_norm)
        return cls(spec, [*blocks, ("", Head(norm=norm, name=names.head, vocab_size=spec.vocab_size))])

    def with_drafting_head(self, head: DraftingHead) -> Self:
        spec, (_, last), (attention, *others) = self.spec, self.blocks[-1], head.layer
        if not isinstance(last, Head):
            raise CheckpointError("A family with a decoder_module cannot have a drafting_head.")
        embedding = DraftEmbedding(
            name=spec.names.embedding,
            vocab_size=spec.vocab_size,
            scale=spec.embedding_scale,
            embedding_norm=norm_of(spec, head.embedding_norm),
            hidden_norm=norm_of(spec, head.hidden_norm),
            projection=head.projection,
        )
        layer = [(head.layer_name, block) for block in (DraftAttention.of(cast(Attention, attention)), *others)]
        last = replace(last, norm=norm_of(spec, head.final_norm))
        return replace(self, drafting_head=Architecture(spec, [("", embedding), *layer, ("", last)]))

    def load(self, source: WeightSource) -> DecoderModules:
        return DecoderModules(
            block.load(Weights(source, prefix), self.spec.hidden_size) for prefix, block in self.blocks
        )

    @property
    def states(self) -> list[State]:
        return [state for _, block in self.blocks for state in block.states]

    @property
    def values_per_token(self) -> int:
        """In the layers that see the whole sequence, the drafting head's among them."""
        drafting = self.drafting_head.values_per_token if self.drafting_head else 0
        return drafting + sum(state.values_per_token for state in self._paged if not state.window)

    @property
    def window_values_per_token(self) -> int:
        return sum(state.values_per_token for state in self._paged if state.window)

    @property
    def cross_values(self) -> list[int]:
        """For each row of an item, in each block of cross attention."""
        return [state.values_per_row for state in self.states if isinstance(state, CrossKeysAndValues)]

    @property
    def window(self) -> int | None:
        """The longest, if any layer has one."""
        return max((state.window for state in self._paged if state.window), default=None)

    @property
    def sees_ahead(self) -> bool:
        return any(block.sees_ahead for _, block in self.blocks)

    @property
    def pads_prompts(self) -> bool:
        """Whether a step with prompts reads nothing back to the host, as a plugin's own recurrence does."""
        return not any(isinstance(state, Recurrent) for block in self._foreign for state in block.states)

    @property
    def pads_media(self) -> bool:
        """Whether, after the embedding, features of zero are as good as none."""
        return all(isinstance(block, DeepStack) for block in self._foreign)

    @property
    def _foreign(self) -> list[DecoderBlock[Any]]:
        """The blocks whose arithmetic no back end knows."""
        return [block for _, block in self.blocks[1:] if type(block).fused is DecoderBlock.fused]

    def states_by_block(self) -> list[slice]:
        """Which of the `states` each block is given: its own, or the keys and values that it borrows."""
        given, lent, start = [], {}, 0
        for prefix, block in self.blocks:
            for index, state in enumerate(block.states, start):
                if isinstance(state, KeysAndValues):
                    lent[prefix] = slice(index, index + 1)
            if block.borrows_from is None:
                given.append(slice(start, start + len(block.states)))
            else:
                given.append(lent[f"{self.spec.names.layers}.{block.borrows_from}"])
            start += len(block.states)
        return given

    @property
    def _paged(self) -> list[KeysAndValues]:
        return [state for state in self.states if isinstance(state, KeysAndValues)]

    @property
    def slot_bytes(self) -> int:
        """One sequence's recurrent state at one token. 0 if no block is recurrent."""
        return sum(state.num_values for state in self.states if isinstance(state, Recurrent)) * torch.float32.itemsize

    def working_values(self, native: bool) -> int:
        """For each token: copies of the stream, the features, and the widest layer's own."""
        by_layer: Counter[str] = Counter()
        for prefix, block in self.blocks:
            by_layer[prefix] += block.working_values(native) + block.stream_copies * self.spec.hidden_size
        own = 3 * self.spec.hidden_size + self.spec.feature_size + max(by_layer.values())
        if head := self.drafting_head:  # it runs between steps, on hidden states that are kept, copied and joined
            return 3 * self.spec.hidden_size + max(own, head.working_values(native))
        return own
