"""What a session holds at one moment, and the two ways in which it grows. No context is ever changed."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from omnizoo.plugin import SessionState
from omnizoo.prompt.builder import Assembly, Prompt, PromptBuilder, inherit
from omnizoo.prompt.expansion import Span, assign_positions, expand, moved, with_items
from omnizoo.prompt.inputs import MessageInput, PromptInput
from omnizoo.prompt.items import ItemsByInput, MediaItem
from omnizoo.prompt.placeholders import split_text
from omnizoo.prompt.tokenizer import without_marks
from omnizoo.types import InputError

Encoded = Mapping[MediaItem, MediaItem]
"""For each new item, the same with its features in place of its source."""


@dataclass(frozen=True, kw_only=True)
class Generated:
    """As much of an answer as the caller has been given."""

    text: str = ""
    reasoning: str = ""
    token_ids: Sequence[int] = ()
    complete: bool = False


@dataclass(frozen=True, kw_only=True)
class Context(ABC):
    builder: PromptBuilder
    is_built: bool = False
    """Whether its latest prompt is of all that it holds. An append builds one, and an answer does not."""

    @abstractmethod
    def appended(self, given: PromptInput, items: ItemsByInput) -> Self:
        """`given` holds one message."""

    @abstractmethod
    def encoded(self, items: Encoded, state: SessionState | None) -> Self: ...

    @abstractmethod
    def answered(self, generated: Generated) -> Self: ...

    @abstractmethod
    def prompt(self) -> Prompt:
        """All of it, up to where an answer begins."""


@dataclass(frozen=True, kw_only=True)
class ChatContext(Context):
    """An ordinary chat, rendered anew each time. Only what then differs is tokenised and computed."""

    given: PromptInput
    items: ItemsByInput
    turn_is_open: bool = False
    latest: Assembly | None = None

    def appended(self, given: PromptInput, items: ItemsByInput) -> Self:
        earlier, (message,) = list(self.given.messages), given.messages
        if self.turn_is_open and (earlier[-1].role, earlier[-1].fields) == (message.role, message.fields):
            message = replace(message, parts=[*earlier.pop().parts, *message.parts])
        # The chat keeps its parts only as keys to their items, and must not keep the caller's media alive.
        keys = {entry: replace(entry, payload=None) for entry in items}
        parts = [part if isinstance(part, str) else keys.get(part, part) for part in message.parts]
        return replace(
            self,
            given=replace(self.given, messages=[*earlier, replace(message, parts=parts)]),
            items=self.items | {keys[entry]: group for entry, group in items.items()},
            turn_is_open=message.role != "tool",
        )._built()

    def encoded(self, items: Encoded, state: SessionState | None) -> Self:
        if not items:
            return self
        by_input = {key: [items.get(i, i) for i in group] for key, group in self.items.items()}
        context = replace(self, items=by_input)
        if self.latest and items.keys() <= {span.item for span in self.latest.prompt.spans}:
            return replace(context, latest=self.latest.with_items(items))
        return context._built()  # the prompt has other items in their place, joined or renumbered

    def answered(self, generated: Generated) -> Self:
        fields = dict.fromkeys(("reasoning", "reasoning_content"), generated.reasoning) if generated.reasoning else {}
        messages = [*self.given.messages, MessageInput(role="assistant", parts=[generated.text], fields=fields)]
        return replace(self, given=replace(self.given, messages=messages), turn_is_open=False, is_built=False)

    def prompt(self) -> Prompt:
        return (self.latest if self.latest and self.is_built else self._assembled()).prompt

    def _built(self) -> Self:
        return replace(self, latest=self._assembled(), is_built=True)

    def _assembled(self) -> Assembly:
        try:
            return self.builder.assemble(self.given, self.items, None, self.latest)
        except InputError:
            if any(message.role == "user" for message in self.given.messages):
                raise
        # Some templates refuse a chat without a question, which here is still to come.
        asked = replace(self.given, messages=[*self.given.messages, MessageInput(role="user", parts=[""], fields={})])
        return self.builder.assemble(asked, self.items, None, self.latest)


@dataclass(frozen=True, kw_only=True)
class FormattedContext(Context):
    """Tokens that are only ever added to, as the family's `SessionFormat` writes them."""

    state: SessionState
    roles: Sequence[str]
    num_axes: int
    text: str = ""
    token_ids: Sequence[int] = ()
    spans: Sequence[Span] = ()
    latest: Prompt | None = None

    def appended(self, given: PromptInput, items: ItemsByInput) -> Self:
        message = self.builder.message(given.messages[0], items, {*self.roles})
        guard = self.builder.tokenizer.guard_all
        text, state = self.state.append(
            replace(message, parts=tuple(guard(message.parts)), fields=guard(message.fields))
        )
        context = replace(self._extended(text, [item for group in items.values() for item in group]), state=state)
        return replace(context, latest=context.prompt(), is_built=True)

    def encoded(self, items: Encoded, state: SessionState | None) -> Self:
        state = state or self.state
        return replace(
            self,
            spans=with_items(self.spans, items),
            state=state,
            latest=self.latest and replace(self.latest, spans=with_items(self.latest.spans, items)),
            is_built=self.is_built and state.answer_header() == self.state.answer_header(),
        )

    def answered(self, generated: Generated) -> Self:
        asked = self._extended(self.state.answer_header())
        return replace(
            asked,
            text=asked.text + generated.text,
            token_ids=[*asked.token_ids, *generated.token_ids[:-1]],
            state=self.state.answered(complete=generated.complete),
        )

    def prompt(self) -> Prompt:
        if self.latest and self.is_built:
            return self.latest
        asked = self._extended(self.state.answer_header())
        known, page_keys = inherit(self.latest, asked.token_ids, asked.spans)
        positions, next_position = assign_positions(len(asked.token_ids), asked.spans, self.num_axes, known)
        return Prompt(
            text=asked.text,
            token_ids=list(asked.token_ids),
            spans=asked.spans,
            positions=positions,
            next_position=next_position,
            warnings=(),
            cache_salt="",
            page_keys=page_keys,
        )

    def _extended(self, text: str, items: Sequence[MediaItem] = ()) -> Self:
        segments = split_text(text, self.builder.items.modalities, items, chat=True)
        added = expand(segments, {}, self.builder.tokenizer)
        return replace(
            self,
            text=self.text + without_marks(text),
            token_ids=[*self.token_ids, *added.token_ids],
            spans=[*self.spans, *moved(added.spans, len(self.token_ids))],
            is_built=False,
        )
