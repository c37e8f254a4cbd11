"""A request's road from what the user passed to a `Prompt`."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from omnizoo.fields import unknown_name
from omnizoo.kernels import PAGE_SIZE
from omnizoo.outputs import PromptItem
from omnizoo.plugin import Family, Item, Message, Request, ToolFormat
from omnizoo.plugin.reasoning_format import choose_reasoning_format
from omnizoo.plugin.template import compile_template
from omnizoo.prompt import thinking
from omnizoo.prompt.expansion import Expansion, Span, assign_positions, expand, moved, num_equal, with_items
from omnizoo.prompt.fitting import fit_clips
from omnizoo.prompt.inputs import MessageInput, PromptInput
from omnizoo.prompt.items import ItemsByInput, MediaItem, num_rows, renumbered
from omnizoo.prompt.layout import joined_item
from omnizoo.prompt.memo import TextMemo
from omnizoo.prompt.options import merged
from omnizoo.prompt.overflow import refuse_endless_text
from omnizoo.prompt.placeholders import Segment, split_text, split_token_ids
from omnizoo.prompt.reader import ItemReader
from omnizoo.prompt.thinking import Switches, Thinking
from omnizoo.prompt.tokenizer import PromptTokenizer, map_strings, without_marks
from omnizoo.prompt.tool_results import in_call_order
from omnizoo.prompt.tool_text import write_tools
from omnizoo.types import InputError

_END_OF_FINAL_MESSAGE = "\ud802"
_PROBE = "PROBE"
# Far beyond any context. Merely listing the tokens of more rows could exhaust the memory.
_MOST_ROWS = 1 << 22
_MOST_TEXT_LAYERS = 8


@dataclass(frozen=True, kw_only=True, eq=False)
class Prompt:
    text: str | None
    """With placeholders not yet expanded."""
    token_ids: list[int]
    spans: Sequence[Span]
    positions: NDArray[np.int64]
    """`[tokens, axes]`."""
    next_position: int
    """Of the first generated token, on every axis."""
    warnings: Sequence[str]
    cache_salt: str
    prefill: str = ""
    """The start of the answer, under `continue_final_message`."""
    answer_lead: str = ""
    """Whitespace that the template writes before each answer, but leaves to the model in the last."""
    thinking: Thinking | None = None
    """None where the answer's text stays whole."""
    page_keys: dict[Hashable, list[bytes]] = field(default_factory=dict)
    """Of its first full pages, under all else that decides them. The engine adds those that it works out."""
    cross_item: MediaItem | None = None
    """The one that cross attention reads. It has no span."""

    def text_layer(self) -> str:
        """What its first PDF pages say that they hold, for drafts. It waits for a worker: keep it off the engine."""
        sources = dict.fromkeys(span.item.source for span in self.spans)
        texts = (source.text_layer() for source in [*filter(None, sources)][:_MOST_TEXT_LAYERS])
        return "\n".join(filter(None, texts))

    @cached_property
    def longest_whole_span(self) -> int:
        """Of those that see ahead, which no step may cut."""
        return max((span.stop - span.start for span in self.spans if span.sees_ahead), default=0)

    @cached_property
    def items(self) -> list[PromptItem]:
        tokens: Counter[MediaItem] = Counter({self.cross_item: 0} if self.cross_item else {})
        for span in self.spans:
            tokens[span.item] += span.stop - span.start
        return [
            PromptItem(
                kind=item.modality.kind,
                index=item.index,
                tokens=count,
                width=size.width if (size := item.layout.seen_size) else None,
                height=size.height if size else None,
            )
            for item, count in tokens.items()
        ]


class Inherited(NamedTuple):
    """What holds for the start of a prompt, because an earlier one starts with the same tokens and media."""

    positions: NDArray[np.int64] | None
    page_keys: dict[Hashable, list[bytes]]


def inherit(earlier: Prompt | None, token_ids: Sequence[int], spans: Sequence[Span]) -> Inherited:
    if earlier is None:
        return Inherited(None, {})
    place = attrgetter("start", "stop", "item", "first_row")
    same = num_equal([*map(place, spans)], [*map(place, earlier.spans)])
    first_others = (*spans[same : same + 1], *earlier.spans[same : same + 1])
    length = min([num_equal(token_ids, earlier.token_ids), *(span.start for span in first_others)])
    known = earlier.page_keys.copy()  # an aborted request may still be adding to it
    return Inherited(earlier.positions[:length], {root: keys[: length // PAGE_SIZE] for root, keys in known.items()})


@dataclass(frozen=True, kw_only=True)
class Assembly:
    """A prompt, and the workings from which one that starts like it is made sooner."""

    prompt: Prompt
    expansion: Expansion
    memo: TextMemo

    def with_items(self, items: Mapping[MediaItem, MediaItem]) -> Self:
        """With other items of the same layouts."""
        segments = [items.get(each, each) if isinstance(each, MediaItem) else each for each in self.expansion.segments]
        expansion = self.expansion._replace(segments=segments, spans=with_items(self.expansion.spans, items))
        return replace(
            self, prompt=replace(self.prompt, spans=with_items(self.prompt.spans, items)), expansion=expansion
        )


class PromptBuilder:
    def __init__(
        self,
        family: Family,
        tokenizer: PromptTokenizer,
        items: ItemReader,
        chat_template: str | None,
        max_model_len: int | None = None,
        *,
        reasoning_parser: str | None = None,
        template_defaults: Mapping[str, Any] | None = None,
    ) -> None:
        self._max_model_len = max_model_len or family.decoder.context_length
        self.tokenizer = tokenizer
        self.items = items
        self._family = family
        self._format = family.prompt_format
        self._sees_ahead = any(block.sees_ahead for layer in family.decoder.expand_layers() for block in layer)
        self._chat_template = chat_template
        self._template_defaults = thinking.with_switches(template_defaults or {}, None, None)
        self.reasoning_format = choose_reasoning_format(reasoning_parser, self._format.reasoning_format)
        if self._template_defaults:
            self._check_template_defaults()

    def build(self, given: PromptInput, max_length: int | None = None) -> Prompt:
        """A prompt of more than `max_length` tokens is refused. Video files are fitted to that, or to the context."""
        return self.assemble(given, self.fitted_items(given, max_length), max_length).prompt

    def fitted_items(self, given: PromptInput, max_length: int | None = None) -> ItemsByInput:
        refuse_endless_text(given, self.tokenizer, self._max_model_len, counting=max_length is None)
        return fit_clips(
            self.items.read(given),
            self._max_model_len if max_length is None else max_length + 1,
            lambda candidate: len(self.assemble(given, candidate, None).prompt.token_ids),
        )

    def items_alone(self, given: PromptInput) -> list[MediaItem]:
        """Each as the only item of a prompt would be, since the memory plan has room for no larger one."""
        items, most = [], self._max_model_len
        for entry, group in self.items.read(given).items():
            for item in fit_clips({entry: group}, most, lambda _: 0)[entry]:
                if item.layout.num_rows >= most and not item.modality.is_cross_attended:
                    raise InputError(
                        f"{item.label}: it takes {item.layout.num_rows} tokens, and memory is planned for "
                        f"max_model_len={most}. Make it cheaper with mm_processor_kwargs, or raise max_model_len."
                    )
                items.append(item)
        return items

    def assemble(
        self, given: PromptInput, by_input: ItemsByInput, max_length: int | None, earlier: Assembly | None = None
    ) -> Assembly:
        """`earlier` only saves work. A template may rewrite any turn, so what has stayed is found after rendering."""
        messages = given.messages
        if given.involves_tools:
            messages = in_call_order(messages)
            parts = (part for message in messages for part in message.parts)
            by_input = renumbered({part: by_input[part] for part in parts if not isinstance(part, str)})
        items = [item for group in by_input.values() for item in group]
        if (rows := num_rows(items)) > _MOST_ROWS:
            raise InputError(
                f"The media take {rows} tokens, and the model allows {self._family.decoder.context_length}. "
                "Pass less, or make them cheaper with mm_processor_kwargs."
            )
        roles = {*self._format.roles, *(("tool",) if given.involves_tools else ())}
        request = self._format.arrange(
            Request(
                prompt=given.text,
                messages=tuple(self.message(message, by_input, roles) for message in messages),
                items=tuple(item.public for item in items),
                options=merged(self._format.options, self.items.layers(given)),
                add_generation_prompt=given.chat.add_generation_prompt,
                template_variables=thinking.over_defaults(self._template_defaults, given.chat.template_variables),
            )
        )
        cross_item = self._cross_item(items)
        by_public = {item.public: item for item in items} if request.joins else {}
        joins = [[by_public[member] for member in group] for group in request.joins]
        joined = {
            member: whole for group in joins for whole in [joined_item(group, self.items.limits)] for member in group
        }
        template = given.chat.template or self._chat_template
        switches = self._switches(request, template)
        request = replace(request, template_variables=switches.variables)
        lead = self._answer_lead(request, template) if request.messages else ""
        memo = TextMemo(self.tokenizer, earlier.memo if earlier else None)
        text, segments = self._segments(_without_lead(request, lead), given, items, memo)
        expansion = expand(segments, joined, memo, earlier.expansion if earlier else None)
        start, prefill, unheeded = self._thinking(given, text, switches.unheeded)
        memo.forget_earlier()
        token_ids, spans, prefix = expansion.token_ids, expansion.spans, self.tokenizer.prefix
        # Most templates write it themselves.
        if request.messages and self._format.adds_bos_to_chats and token_ids[: len(prefix)] != prefix:
            token_ids, spans = prefix + token_ids, moved(spans, len(prefix))
        if not self._sees_ahead:  # so a step may cut them, as the memory plan assumes
            spans = [replace(span, sees_ahead=False) if span.sees_ahead else span for span in spans]
        self._check(token_ids, spans, max_length)
        known, page_keys = inherit(earlier.prompt if earlier else None, token_ids, spans)
        positions, next_position = assign_positions(len(token_ids), spans, self._family.decoder.rotary.num_axes, known)
        warnings = dict.fromkeys(w for item in items for w in item.warnings)  # a clip's frames all say the same
        warnings |= dict.fromkeys(self._too_many_pages(items))
        prompt = Prompt(
            text=without_marks(text) if request.messages and text else text,
            token_ids=token_ids,
            spans=spans,
            positions=positions,
            next_position=next_position,
            warnings=[*request.warnings, *warnings, *_spare_rows(joined, spans), *switches.warnings, *unheeded],
            cache_salt=given.cache_salt,
            prefill=prefill,
            answer_lead=lead if given.chat.add_generation_prompt else "",
            thinking=start,
            page_keys=page_keys,
            cross_item=cross_item,
        )
        return Assembly(prompt=prompt, expansion=expansion, memo=memo)

    def message(self, message: MessageInput, items: ItemsByInput, roles: set[str]) -> Message:
        role = "system" if message.role == "developer" else message.role
        if role not in roles:
            raise unknown_name(f"role for {self._family.name}", message.role, roles)
        parts: list[str | Item] = []
        for part in message.parts:
            parts += [part] if isinstance(part, str) else [item.public for item in items[part]]
        return Message(role=role, parts=tuple(parts), fields=message.fields)

    def _too_many_pages(self, items: Sequence[MediaItem]) -> list[str]:
        count = sum(item.modality.kind == "image" for item in items)
        document = self._family.document_format
        if count < 2 or not (document and document.one_page_at_a_time):
            return []
        return [
            f"This model reads one page at a time, and the request has {count}, so it may drop or invent text. "
            'Send a request for each page, with "pages" in the part, or use omnizoo batch --per-page.'
        ]

    def _cross_item(self, items: Sequence[MediaItem]) -> MediaItem | None:
        kinds = [modality.kind for modality in self._family.modalities if modality.is_cross_attended]
        found = [item for item in items if item.modality.is_cross_attended]
        if kinds and len(found) != 1:
            raise InputError(
                f"{self._family.name} attends to exactly one {' or '.join(kinds)}, and this request has {len(found)}. "
                "Give one in multi_modal_data."
            )
        return found[0] if found else None

    def _check_template_defaults(self) -> None:
        """One that the template cannot take would fail every chat."""
        question, defaults = Message(role="user", parts=("?",)), self._template_defaults
        probe = Request(messages=(question,), options=self._format.options, template_variables=defaults)
        try:
            variables = self._switches(probe, self._chat_template).variables
            self._format.render(replace(probe, template_variables=variables), self._chat_template)
        except InputError as error:
            raise InputError(f"default_chat_template_kwargs: {error}") from None

    def _switches(self, request: Request, template: str | None) -> Switches:
        if not (request.messages and request.template_variables):
            return Switches(dict(request.template_variables))
        source = template or self._format.template(request)
        read = compile_template(source).variables if source else ()
        return thinking.fit_switches(request.template_variables, read, self.reasoning_format is not None)

    def _thinking(
        self, given: PromptInput, text: str | None, wanted: bool | None
    ) -> tuple[Thinking | None, str, list[str]]:
        """Also the prefill without its thoughts, and warnings. `wanted` is a switch that the template does not read."""
        form, prefill = self.reasoning_format, _prefill(given)
        if not (form and given.messages and text):
            return None, prefill, []
        if given.chat.continue_final_message and given.messages[-1].role != "assistant":
            return Thinking("past"), prefill, []
        start = Thinking(thinking.find_opening(form, text, self.tokenizer.guard(prefill)), is_unwanted=wanted is False)
        if start.opening == "written":
            return start, "", []
        _, closed, rest = prefill.rpartition(form.closing.strip())
        unheeded = "The chat template does not read enable_thinking, so the model decides whether to think."
        return start, rest.lstrip() if closed else prefill, [unheeded] if wanted else []

    def _answer_lead(self, request: Request, template: str | None) -> str:
        """Found by comparing a chat that asks for an answer with the same chat after that answer."""
        question, answer = Message(role="user", parts=("?",)), Message(role="assistant", parts=(_PROBE,))
        variables = {name: value for name, value in request.template_variables.items() if name != "tools"}
        probe = replace(request, messages=(question,), add_generation_prompt=True, template_variables=variables)
        try:
            asked = self._format.render(probe, template)
            answered = self._format.render(replace(probe, messages=(question, answer)), template)
        except Exception:  # a format that takes no such chat
            return ""
        lead = answered.removeprefix(asked).partition(_PROBE)[0]
        return lead if lead.isspace() else ""

    def _segments(
        self, request: Request, given: PromptInput, items: list[MediaItem], memo: TextMemo
    ) -> tuple[str | None, list[Segment]]:
        modalities = {kind: each for kind, each in self.items.modalities.items() if not each.is_cross_attended}
        tokenizer = self.tokenizer
        if request.messages:
            text = self._render(request, given, memo)
            return text, split_text(text, modalities, items, chat=True)
        if request.prompt is not None:
            segments = split_text(request.prompt, modalities, items, chat=False)
            return given.text, [tokenizer.prefix, *segments, tokenizer.suffix]
        assert given.token_ids is not None
        return None, split_token_ids(given.token_ids, modalities, items, tokenizer.encode)

    def _render(self, request: Request, given: PromptInput, memo: TextMemo) -> str:
        def guarded(message: Message) -> Message:
            parts = tuple([memo.guard(part) if isinstance(part, str) else part for part in message.parts])
            if parts == message.parts and not message.fields:
                return message
            return replace(message, parts=parts, fields=map_strings(memo.guard, dict(message.fields)))

        variables = map_strings(memo.guard, dict(request.template_variables))
        request = replace(request, messages=tuple(map(guarded, request.messages)), template_variables=variables)
        if self.reasoning_format:
            request = thinking.tags_as_text(request, self.reasoning_format)
        template = given.chat.template or self._chat_template
        if given.involves_tools and (source := template or self._format.template(request)):
            form = self._format.tool_format or ToolFormat()
            request = write_tools(request, given.chat.tools, form, source, self._format.roles)
        if given.chat.continue_final_message:
            *earlier, final = request.messages
            *parts, last = final.parts or ("",)
            if not isinstance(last, str):
                raise InputError("continue_final_message needs the last message to end in text.")
            final = replace(final, parts=(*parts, last + _END_OF_FINAL_MESSAGE))
            request = replace(request, messages=(*earlier, final))
        text = self._format.render(request, template)
        if given.chat.continue_final_message and _END_OF_FINAL_MESSAGE not in text:
            raise InputError("continue_final_message cannot work: the chat template leaves out the last message.")
        text, thoughts = text.partition(_END_OF_FINAL_MESSAGE)[0], self.reasoning_format
        return thinking.with_own_tags(thoughts, text, self.tokenizer.guard(_prefill(given))) if thoughts else text

    def _check(self, token_ids: list[int], spans: Sequence[Span], max_length: int | None) -> None:
        if not token_ids:
            raise InputError("The prompt is empty.")
        vocab_size = self._family.decoder.vocab_size
        if not 0 <= min(token_ids) <= max(token_ids) < vocab_size:
            token = next(token for token in token_ids if not 0 <= token < vocab_size)
            raise InputError(f"The prompt has the token id {token}, but this model's run from 0 to {vocab_size - 1}.")
        if max_length is not None and len(token_ids) > max_length:
            media = sum(span.stop - span.start for span in spans)
            options = ", ".join(sorted({key for span in spans for key in span.item.options.keys()}))  # noqa: SIM118
            raise InputError(
                f"The prompt has {len(token_ids)} tokens"
                + (f", {media} of them for media" if media else "")
                + f", and max_model_len={max_length + 1} must also hold the answer. Shorten it, "
                + (f"make the media cheaper with mm_processor_kwargs ({options}), " if options else "")
                + f"or raise max_model_len (the model allows {self._family.decoder.context_length})."
            )


def _without_lead(request: Request, lead: str) -> Request:
    """An earlier answer that still has its lead must not get a second one from the template."""

    def bare(message: Message) -> Message:
        if message.role == "assistant" and message.parts and isinstance(first := message.parts[0], str):
            return replace(message, parts=(first.removeprefix(lead), *message.parts[1:]))
        return message

    return replace(request, messages=tuple(map(bare, request.messages))) if lead else request


def _prefill(given: PromptInput) -> str:
    if not given.chat.continue_final_message or given.messages[-1].role != "assistant":
        return ""
    return "".join(part for part in given.messages[-1].parts if isinstance(part, str))


def _spare_rows(joined: Mapping[MediaItem, MediaItem], spans: Sequence[Span]) -> list[str]:
    warnings = []
    for whole in dict.fromkeys(joined.values()):
        if spare := whole.layout.num_rows - sum(span.stop - span.start for span in spans if span.item is whole):
            warnings.append(f"{whole.label}: the last {spare} row(s) have no place in the prompt and were dropped.")
    return warnings
