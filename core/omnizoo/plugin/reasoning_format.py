"""How a model sets its thoughts apart from its answer."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ReasoningFormat:
    """Thoughts come first in an answer, between `opening` and `closing`. The prompt may already hold the opening.

    Either may be several tokens, special or not. White space round the thoughts belongs to neither part.
    """

    opening: str = "<think>"
    closing: str = "</think>"
    answer_opening: str = ""
    """A tag that the model puts before its answer, and that chat leaves out. Make its counterpart a stop token."""
