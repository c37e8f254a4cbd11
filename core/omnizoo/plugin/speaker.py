"""Speech output: how a family turns an answer's text and one hidden state into sound. Provisional."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

from torch import Tensor

from omnizoo.layers import Weights

OpenWeights: TypeAlias = Callable[[str], tuple[Weights, Mapping[str, tuple[int, ...]]]]


class Speaker(Protocol):
    """Says one text. Its methods give float32 samples in short pieces; other texts take turns between two pieces."""

    def say(self, text: str) -> Iterator[Tensor]:
        """A text that is known in full. Nothing else is called."""

    def add(self, text: str) -> Iterator[Tensor]:
        """More of a text that is being written, and whatever can be said by now."""

    def finish(self) -> Iterator[Tensor]:
        """The rest, after the last `add`."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Speech:
    """Data only: nothing is loaded before the first request for audio."""

    sample_rate: int
    state_token: str
    """The voice is the final norm's output at the prompt's last such token."""
    load: Callable[[Weights, OpenWeights], Callable[[Tensor, float | None, int], Speaker]]
    """Given the checkpoint's weights, and a function from the name of a further weight file to its float32 weights
    and their shapes (none for dummy weights). Returns what makes a speaker from a voice, a temperature (None for the
    authors' own) and a seed. List the tensors that it reads in the family's `unused_tensors`."""
    layers: Callable[[Weights, OpenWeights], object] | None = None
    """Builds the layers that `load` does, and opens no other file. The memory plan calls it on zeros to size them."""
    prompt_options: Mapping[str, Any] = field(default_factory=dict)
    """The `mm_processor_kwargs` under which chat writes `state_token`."""
    end_token: str | None = None
    """What an answer has from this token on is not spoken."""
