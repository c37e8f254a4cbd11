"""How a model sets its thoughts apart from its answer."""

import tomllib
from dataclasses import dataclass
from importlib import resources

from omnizoo.fields import refuse_unknown


@dataclass(frozen=True, kw_only=True)
class ReasoningFormat:
    """Thoughts come first in an answer, between `opening` and `closing`. The prompt may already hold the opening.

    Either may be several tokens, special or not. White space round the thoughts belongs to neither part.
    """

    opening: str = "<think>"
    closing: str = "</think>"
    answer_opening: str = ""
    """A tag that the model puts before its answer, and that chat leaves out. Make its counterpart a stop token."""
    name: str | None = None
    """vLLM's name for it, which users may give as `reasoning_parser`."""


def choose_reasoning_format(parser: str | None, own: ReasoningFormat | None) -> ReasoningFormat | None:
    """The family's `own`, unless the user's `reasoning_parser` names another."""
    if not parser:
        return own
    table = resources.files("omnizoo.plugin").joinpath("reasoning_parsers.toml").read_text(encoding="utf-8")
    known = {name: ReasoningFormat(name=name, **tags) for name, tags in tomllib.loads(table).items()}
    if own and own.name:
        known[own.name] = own
    refuse_unknown("reasoning_parser", [parser], known)
    return known[parser]
