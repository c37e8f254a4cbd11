"""What guesses a sequence's next tokens. A guess is checked against the model, so a wrong one costs only time."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from omnizoo.engine.scheduler import Chunk
from omnizoo.engine.sequence import Sequence


class Draft(NamedTuple):
    tokens: list[int]
    chances: list[float]
    """That each is right if those before it are. Give a few distinct values: each is corrected by how it has fared."""


class Proposer(ABC):
    """Its methods run on the engine's thread."""

    token_cost = 0.0
    """Of proposing one token for every sequence, as a share of a step.

    One that has a cost is a model. It is asked only while that pays, and only once the pages for its draft are there.
    """

    @abstractmethod
    def propose(self, wanted: Mapping[Sequence, int]) -> Mapping[Sequence, Draft]:
        """At most so many tokens to follow the `token_ids` of each, of which all but the last are computed."""

    def follow(self, chunks: list[Chunk], hidden: Tensor | None) -> None:  # noqa: B027
        """After every committed step, while even the sequences that it has finished hold their pages.

        The chunks are in the batch's order, and `hidden` has `num_outputs` rows for each. The step has settled the
        tokens from a chunk's `start` to its sequence's `num_computed`; any later rows are of a rejected draft.
        """

    def forget(self, sequence: Sequence) -> None:  # noqa: B027
        """It has ended."""


class ForcedTokens(Proposer):
    """Those between which a grammar leaves no choice, such as the rest of a schema's key."""

    def propose(self, wanted: Mapping[Sequence, int]) -> Mapping[Sequence, Draft]:
        return {
            sequence: Draft(tokens, [1.0] * len(tokens))
            for sequence, count in wanted.items()
            if (constraint := sequence.completion.constraint)
            and not sequence.completion.is_thinking
            and (tokens := constraint.forced_tokens()[:count])
        }
