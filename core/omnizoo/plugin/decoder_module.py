"""A family's own decoder, for an architecture that a list of blocks cannot describe. Provisional."""

from typing import Protocol

from torch import Tensor

from omnizoo.blocks.recurrence import Recurrence
from omnizoo.kernels import Rotation


class DecoderStep(Protocol):
    """The tokens being fed. They come from several sequences, each of which may have begun in an earlier step."""

    @property
    def token_ids(self) -> Tensor:
        """int64 `[tokens]`"""

    @property
    def positions(self) -> Tensor:
        """Each token's position: int64 `[tokens, axes]`."""

    @property
    def rotation(self) -> Rotation:
        """The angles that the spec's `rotary` gives those positions, for `kernels.rotate_`."""

    def rotation_of(self, layer: int) -> Rotation:
        """The same by the table of that layer's `Attention`, if it has its own."""

    def attend(self, layer: int, queries: Tensor, keys: Tensor | None, values: Tensor | None) -> Tensor:
        """Cache the keys and values, and attend by the layer's rule. Call it once for each layer with an `Attention`.

        Queries are `[tokens, heads, head_size]`, keys and values `[tokens, kv_heads, head_size]`. A layer that shares
        another's gives None for both. Returns `[tokens, heads * head_size]`.
        """

    def scan(self, layer: int, function: Recurrence, x: Tensor) -> Tensor:
        """Run each sequence's rows of x on from its state. Call it once for each layer with a recurrent state."""

    def features(self, level: int) -> Tensor:
        """One of the `feature_levels`, from 1, as `[tokens, hidden]` with zeros for text. Take each in every step."""


class DecoderModule(Protocol):
    """All that follows the token embedding. It keeps no state, and tokens meet only in `attend` and `scan`."""

    def __call__(self, x: Tensor, step: DecoderStep) -> Tensor:
        """Run the layers on `[tokens, hidden]`, in which the rows of media are in place. `x` may be overwritten."""

    def logits(self, x: Tensor) -> Tensor:
        """`[rows, vocabulary]` for one or more rows of the layers' output: the final norm and the head."""
