"""The steps of a session's calls. `Session` and `AsyncSession` differ only in how they wait between them.

A session holds its media's rows itself, and no pages. An append runs the context as a request, which leaves its keys
and values in the prefix cache. So an idle session blocks nobody, and losing pages only costs computing them again.
"""

import secrets
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

from omnizoo.engine.request import Request
from omnizoo.engine.scheduler import GrowingPrompt
from omnizoo.fields import require_mapping
from omnizoo.frontend import Frontend
from omnizoo.model.model import Variant
from omnizoo.outputs import LoRARequest, RequestOutput
from omnizoo.prompt.builder import Prompt
from omnizoo.prompt.inputs import ChatSettings, MessageInput, PromptInput
from omnizoo.prompt.items import ItemsByInput, MediaItem
from omnizoo.prompt.messages import read_chat
from omnizoo.prompt.overflow import refuse_endless_text
from omnizoo.prompt.thinking import with_switches
from omnizoo.sampling_params import RequestOutputKind, SamplingParams
from omnizoo.sessions.context import ChatContext, Context, FormattedContext, Generated
from omnizoo.sessions.encoding import AppendEncoding
from omnizoo.sessions.ledger import Ledger
from omnizoo.types import InputError, Kind

_TOKEN_BYTES = 128
"""A token's id, text and position, as Python keeps them in the context and in its latest prompt."""


@dataclass(frozen=True, kw_only=True)
class Held:
    context: Context
    counts: Counter[Kind] = field(default_factory=Counter)
    num_bytes: int = 0
    """0 until something is appended."""
    warnings: Sequence[str] = ()
    """Of what has been appended since the last answer."""


@dataclass(frozen=True, kw_only=True)
class Draft:
    """An append that has been checked, and whose media are still to encode."""

    held: Held
    items: Sequence[MediaItem]
    variant: Variant


@dataclass
class Call:
    held: Held
    """What the session keeps when the call ends."""


_ledgers: WeakKeyDictionary[Frontend, Ledger[Held]] = WeakKeyDictionary()


class Conversation:
    """Takes one call at a time. Only `call` changes it, so a step that is abandoned on its thread does no harm."""

    def __init__(
        self, front: Frontend, mm_processor_kwargs: Any, lora_request: LoRARequest | None, chat_template_kwargs: Any
    ) -> None:
        config, builder = front.config, front.builder
        if config.plan.cross_cache_items:
            raise InputError(
                f"{config.family.name} attends to one whole item in each request, so it has no sessions. "
                "Use generate, or transcribe for a recording."
            )
        self._front = front
        self._format = form = config.family.session_format
        self._lora_request = lora_request
        self._salt = secrets.token_hex()
        engine_options = config.args.mm_processor_kwargs or {}
        defaults = {key: value for key, value in form.options.items() if key not in engine_options} if form else {}
        self._layers = [defaults, dict(require_mapping("mm_processor_kwargs", mm_processor_kwargs))]
        builder.items.check_options(self._layers)
        if lora_request is not None:
            front.adapter_name(lora_request)
        variables = with_switches(require_mapping("chat_template_kwargs", chat_template_kwargs), None, None)
        given = PromptInput(option_layers=self._layers, chat=ChatSettings(template_variables=variables))
        context: Context = ChatContext(builder=builder, given=given, items={})
        if form:
            if variables:
                raise InputError(f"{config.family.name}'s sessions use no template. Leave out chat_template_kwargs.")
            roles, num_axes = config.family.prompt_format.roles, config.family.decoder.rotary.num_axes
            context = FormattedContext(builder=builder, state=form.start, roles=roles, num_axes=num_axes)
        self._ledger = _ledgers.setdefault(front, Ledger(config.sizing.session_bytes, config.args.session_idle_seconds))
        self._account = self._ledger.open(Held(context=context))

    @contextmanager
    def call(self) -> Iterator[Call]:
        call = Call(self._ledger.begin_call(self._account))
        try:
            yield call
        finally:
            self._ledger.end_call(self._account, call.held, call.held.num_bytes)

    def close(self) -> None:
        self._ledger.close(self._account, "is closed")

    def draft(self, held: Held, message: Any) -> Draft:
        builder, variant = self._front.builder, self._front.variant(self._lora_request)
        if not isinstance(message, Mapping | MessageInput):
            raise InputError('append takes one message, such as {"role": "user", "content": "Hello"}.')
        given = replace(read_chat([message], ChatSettings(), None), option_layers=self._layers)
        refuse_endless_text(given, builder.tokenizer, self._front.config.plan.max_model_len, counting=False)
        counts = held.counts.copy()
        by_input = self._numbered(builder.items.read(given), counts)
        items = [item for group in by_input.values() for item in group]
        self._require_room(sum(item.layout.num_rows for item in items), "this message's media alone take")
        context = held.context.appended(given, by_input)
        prompt = context.prompt()
        self._require_room(len(prompt.token_ids), "with this message it would have")
        items_to_encode = [item for item in items if item.source is not None]
        self._front.config.budgets.admit(items_to_encode)  # here, off any event loop
        self._front.model.kernels.release_threads()  # reading embeddings or an adapter computes on this thread
        warnings = [*held.warnings, *(warning for item in items for warning in item.warnings)]
        drafted = Held(context=context, counts=counts, num_bytes=self._bytes_of(prompt, counts), warnings=warnings)
        return Draft(held=drafted, items=items_to_encode, variant=variant)

    def encoding(self, draft: Draft) -> AppendEncoding:
        self._ledger.reserve(self._account, draft.held.num_bytes)
        state = context.state if isinstance(context := draft.held.context, FormattedContext) else None
        carried_kinds = self._format.carried_kinds if self._format else ()
        return AppendEncoding(self._front, draft.items, draft.variant, state, carried_kinds)

    def absorb(self, draft: Draft, encoding: AppendEncoding) -> Held:
        return replace(draft.held, context=draft.held.context.encoded(encoding.encoded(), encoding.state))

    def prefill(self, held: Held) -> Request:
        """A request whose one token is thrown away."""
        params = SamplingParams(
            max_tokens=1, temperature=0, seed=0, detokenize=False, output_kind=RequestOutputKind.FINAL_ONLY
        )
        return self.request(held, params, None)

    def request(self, held: Held, params: Any, modalities: Any) -> Request:
        if not held.num_bytes:
            raise InputError("The session is empty. Append a message first.")
        if isinstance(params, SamplingParams) and params.n != 1:
            raise InputError(f"A session goes on from one answer, so n must be 1, not {params.n}.")
        prompt = held.context.prompt()
        self._require_room(len(prompt.token_ids), "with its last answer it has")
        warnings = list(dict.fromkeys([*held.warnings, *prompt.warnings]))
        token_ids = prompt.token_ids.copy()  # the caller gets this list, and may change it
        growing = GrowingPrompt(**vars(replace(prompt, token_ids=token_ids, warnings=warnings, cache_salt=self._salt)))
        return self._front.request_for(
            self._front.next_id(), growing, params, self._lora_request, modalities=modalities
        )

    def heard(self, generated: Generated, output: RequestOutput, params: SamplingParams) -> Generated:
        """What the caller has been given, once it has this output too."""
        tokenizer = self._front.builder.tokenizer
        for answer in output.outputs:
            before = generated if params.output_kind is RequestOutputKind.DELTA else Generated()
            token_ids = [*before.token_ids, *answer.token_ids]
            generated = Generated(
                text=before.text + answer.text if params.detokenize else tokenizer.decode(token_ids, True),
                reasoning=before.reasoning + (answer.reasoning or ""),
                token_ids=token_ids,
                complete=bool(token_ids) and token_ids[-1] in tokenizer.stop_ids and not params.ignore_eos,
            )
        return generated

    def answered(self, held: Held, generated: Generated) -> Held:
        if not generated.token_ids:
            return held
        num_bytes = held.num_bytes + len(generated.token_ids) * _TOKEN_BYTES
        return replace(held, context=held.context.answered(generated), num_bytes=num_bytes, warnings=())

    def _numbered(self, items: ItemsByInput, counts: Counter[Kind]) -> ItemsByInput:
        """With indices that go on from the session's earlier items. Adds to `counts`."""
        numbered: ItemsByInput = {entry: [] for entry in items}
        for entry, group in items.items():
            for item in group:
                kind, most = item.modality.kind, item.modality.max_items
                if most is not None and counts[kind] >= most:
                    name = self._front.config.family.name
                    raise InputError(f"{name} takes at most {most} {kind}(s) in a session. Start a new one.")
                numbered[entry].append(replace(item, index=counts[kind]))
                counts[kind] += 1
        return numbered

    def _require_room(self, num_tokens: int, subject: str) -> None:
        if num_tokens >= (most := self._front.config.plan.max_model_len):
            raise InputError(
                f"The session's context is full: {subject} {num_tokens} tokens, and max_model_len={most} must also "
                "hold an answer. Start a new session, or raise max_model_len."
            )

    def _bytes_of(self, prompt: Prompt, counts: Counter[Kind]) -> int:
        values = sum(span.stop - span.start for span in prompt.spans) * self._front.config.family.decoder.feature_size
        if self._format and any(counts[kind] for kind in self._format.carried_kinds):
            values += self._format.carried_values
        return values * self._front.model.kernels.dtype.itemsize + len(prompt.token_ids) * _TOKEN_BYTES
