"""How a family writes streamed input, where its chat format does not serve. Provisional."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from torch import Tensor

from omnizoo.plugin.modality import Encoder
from omnizoo.plugin.request import Message
from omnizoo.types import Kind


class SessionState(ABC):
    """Where one session stands. Methods return the next state and leave this one valid, since a step may fail."""

    @abstractmethod
    def append(self, message: Message) -> tuple[str, Self]:
        """The text that a message adds, with each item's placeholder. It is tokenised by itself."""

    @abstractmethod
    def answer_header(self) -> str:
        """The text that comes before an answer."""

    @abstractmethod
    def answered(self, *, complete: bool) -> Self:
        """After an answer, whose tokens stay in the context but for the last. `complete`: that was a stop token."""

    def encode(self, encoder: Encoder, pieces: Sequence[Any]) -> tuple[Tensor, Self]:
        """The rows of an item of one of `carried_kinds`. Called after `append`, for each such item in order.

        A piece that is given to `encoder.encode` alone stays in this process, so it may carry a cache to write to.
        """
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class SessionFormat:
    start: SessionState
    """Of an empty session."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Processor options, under the engine's and the session's own."""
    carried_kinds: tuple[Kind, ...] = ()
    """Media whose rows depend on earlier appends, and which the state therefore encodes."""
    carried_values: int = 0
    """The most numbers that a state holds for them."""
