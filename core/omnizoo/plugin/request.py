"""A request as a prompt format sees it: text, and media known only by their sizes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from omnizoo.plugin.modality import Layout
from omnizoo.plugin.options import Options
from omnizoo.types import Kind, Size


@dataclass(frozen=True, kw_only=True)
class Item:
    kind: Kind
    index: int
    """Among the request's items of this kind, from 0."""
    size: Size | None
    """None for precomputed embeddings."""
    layout: Layout
    placeholder: str
    """What chat writes for it."""


@dataclass(frozen=True, kw_only=True)
class Message:
    role: str
    parts: tuple[str | Item, ...]
    fields: Mapping[str, Any] = field(default_factory=dict)
    """The message's other keys, such as `name` and `tool_calls`."""

    @property
    def items(self) -> list[Item]:
        return [part for part in self.parts if isinstance(part, Item)]


@dataclass(frozen=True, kw_only=True)
class Request:
    prompt: str | None = None
    """The text of a raw prompt. None for a chat, and for a prompt of token ids."""
    messages: tuple[Message, ...] = ()
    """A chat, if there are any."""
    items: tuple[Item, ...] = ()
    options: Options = field(default_factory=Options)
    """The prompt format's."""
    add_generation_prompt: bool = True
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    """`chat_template_kwargs`, and `tools`."""
    joins: tuple[tuple[Item, ...], ...] = ()
    """Groups of sounds, each encoded as one. Its rows are dealt out in order over the members' own replacements."""
    warnings: tuple[str, ...] = ()
