"""A family's own decoder, for an architecture that a `DecoderSpec` cannot describe. Provisional."""

from typing import Protocol

from torch import Tensor

from omnizoo.kernels import Rotation


class DecoderStep(Protocol):
    """The tokens being fed. They come from several sequences, each of which may have begun in an earlier step."""

    @property
    def positions(self) -> Tensor:
        """Each token's position: int64 `[tokens, axes]`."""

    @property
    def rotation(self) -> Rotation:
        """The angles that the spec's `rotary` gives those positions, for `kernels.rotate_`."""

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Cache the keys and values, and attend causally within each sequence. Call it once for each layer.

        Queries are `[tokens, heads, head_size]`, keys and values `[tokens, kv_heads, head_size]`. Scores are scaled
        by `head_size ** -0.5`. Returns `[tokens, heads * head_size]`.
        """


class DecoderModule(Protocol):
    """All that follows the token embedding. It keeps no state, and tokens meet only in `step.attend`."""

    def __call__(self, x: Tensor, step: DecoderStep) -> Tensor:
        """Run the layers on `[tokens, hidden]`, in which the rows of media are in place. `x` may be overwritten."""

    def logits(self, x: Tensor) -> Tensor:
        """`[rows, vocabulary]` for one or more rows of the layers' output: the final norm and the head."""
