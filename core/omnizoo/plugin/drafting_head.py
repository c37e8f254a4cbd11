"""A checkpoint's own head for guessing further tokens (multi-token prediction), as data. Provisional."""

from dataclasses import dataclass

from omnizoo.blocks.attention import Attention
from omnizoo.plugin.decoder import Layer
from omnizoo.types import CheckpointError


@dataclass(frozen=True, kw_only=True)
class DraftingHead:
    """From the decoder's final hidden state at a token, and the embedding of the next, it predicts the one after.

    `projection([embedding_norm(embedding); hidden_norm(hidden)])` passes `layer`, at the first token's position, then
    `final_norm` and the decoder's own head. The strings are modules' names, and the norms are of the spec's kind.
    """

    embedding_norm: str
    hidden_norm: str
    projection: str
    layer: Layer
    """An `Attention` over the whole sequence, and then blocks without a state."""
    layer_name: str
    final_norm: str

    def __post_init__(self) -> None:
        mixer = self.layer[0] if self.layer else None
        if type(mixer) is not Attention or mixer.rule.window or mixer.shares_layer is not None:
            raise CheckpointError("A drafting head's layer must begin with an Attention of its own keys and no window.")
        if any(block.states or block.borrows_from is not None for block in self.layer[1:]):
            raise CheckpointError("In a drafting head's layer, only the first block can have a state.")
