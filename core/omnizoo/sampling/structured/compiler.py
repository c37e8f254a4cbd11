"""Compiling requests' grammars, on their callers' threads. Importing this imports llguidance."""

import json
import re
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache, partial
from itertools import chain
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from omnizoo.plugin import Family, QuotedParameters, TaggedParameters, ToolFormat
from omnizoo.prompt.tokenizer import PromptTokenizer, require_unicode
from omnizoo.prompt.tool_text import call_tags
from omnizoo.prompt.tools import ToolSettings
from omnizoo.sampling.structured import lark
from omnizoo.sampling.structured.calls import CallReader, JsonCallReader, QuotedCallReader, TaggedCallReader
from omnizoo.sampling.structured.constraint import Constraint
from omnizoo.sampling.structured.json_text import DigitCounter, unfinished_json
from omnizoo.sampling.structured.parameters import parameters_of
from omnizoo.sampling.structured.quoted import QuotedArguments
from omnizoo.sampling.structured.schemas import Schema, UnenforceableError, closed, enforceable, grammar_faults
from omnizoo.sampling.structured.tagged import TaggedArguments
from omnizoo.sampling.structured.vocabulary import Vocabulary
from omnizoo.sampling_params import SamplingParams, StructuredOutputsParams
from omnizoo.types import InputError

_CACHED_GRAMMARS = 32
_LONGEST_REASON = 400
_QUOTATION = re.compile(r"^at \d+\(\d+\):|^ *\d* *\|.*|^ *\^+ *$", re.MULTILINE)


class Compiler:
    def __init__(self, family: Family, tokenizer: PromptTokenizer) -> None:
        self._form = form = family.prompt_format.tool_format or ToolFormat()
        thoughts = family.prompt_format.reasoning_format
        self._answer_opening = thoughts.answer_opening if thoughts else ""
        self._vocabulary = Vocabulary(tokenizer, family.decoder.vocab_size, call_tags(form))
        tokens = LLTokenizer(TokenizerWrapper(self._vocabulary))
        self._compile = lru_cache(_CACHED_GRAMMARS)(partial(_compile, tokens))

    def constraints(
        self, params: SamplingParams, tools: ToolSettings | None, prefill: str = "", lead: str = ""
    ) -> tuple[list[Constraint], list[str]]:
        """One for each answer, and warnings. `tools` are those that may be called; the rest is from `Prompt`."""
        structure, warnings, prefill = params.structure, list[str](), prefill.removeprefix(self._answer_opening)
        if tools and structure and not (tools.choice == "auto" and structure.is_json):
            raise InputError(
                'With tools, structured_outputs needs tool_choice="none", or "auto" if it is JSON. Remove one of them.'
            )
        opens_freely = bool(tools and tools.choice == "auto" and not structure)
        arguments = {name: self._arguments(name, tools, warnings) for name in tools.schemas} if tools else {}
        if tools or (structure and structure.is_json):
            matchers = self._for_json(structure, tools, arguments, warnings)
            matcher, begun = self._after_prefill(matchers, prefill, self._form.opening if tools else None)
            padding = lead if opens_freely else " "
        else:
            assert structure
            matcher, padding = self._for_text(structure)
            begun = self._accepted(matcher, prefill) or []
            if begun and (rest := matcher.deep_copy()).consume_tokens(begun) and rest.is_accepting():
                begun = []  # words that happen to match as they stand are no beginning of an answer
        _refuse_conflicts(params, "tools" if tools else "structured_outputs")
        constraints = [
            Constraint(
                matcher.deep_copy(),
                self._vocabulary,
                self._reader(arguments, opens_freely) if tools else None,
                DigitCounter() if tools or (structure and structure.is_json) else None,
                padding=padding,
                opens_freely=opens_freely,
                skip_special_tokens=params.skip_special_tokens,
            )
            for _ in range(params.n)
        ]
        for constraint in constraints:
            for token in begun:
                constraint.add(token)
        return constraints, warnings

    def _for_text(self, structure: StructuredOutputsParams) -> tuple[LLMatcher, str]:
        """Many models begin every answer with a space. They may, where it cannot be taken for part of the answer."""
        if structure.grammar is not None:
            return self._compile("structured_outputs (the grammar)", lark.own_grammar(structure.grammar)), ""
        for text in (structure.regex or "", *(structure.choice or ())):
            require_unicode(text)
        what, rule = f"structured_outputs (the {'choice' if structure.choice else 'regex'})", lark.text_rule(structure)
        if self._accepted(exact := self._compile(what, f"start: answer\n{rule}"), " "):
            return exact, ""
        return self._compile(what, f'start: " "? answer\n{rule}'), " "

    def _arguments(self, name: str, tools: ToolSettings, warnings: list[str]) -> lark.Arguments:
        what, strict, syntax = f"tools: the schema of {name!r}", name in tools.strict, self._form.parameters
        schema = _enforceable(what, tools.schemas[name], strict, by_property=syntax is not None)
        own: Schema | TaggedArguments | QuotedArguments = schema
        if isinstance(syntax, TaggedParameters):
            own = TaggedArguments(parameters_of(schema), syntax)
        elif isinstance(syntax, QuotedParameters):
            own = QuotedArguments(schema, syntax.quote, f"tool_{[*tools.schemas].index(name)}")
        warnings += _passed_over(what, [*dict.fromkeys([*schema.unenforced, *own.unenforced])], strict)
        return own

    def _reader(self, arguments: Mapping[str, lark.Arguments], after_text: bool) -> CallReader:
        form, syntax = self._form, self._form.parameters
        if isinstance(syntax, TaggedParameters):
            tools = {name: own.parameters for name, own in arguments.items() if isinstance(own, TaggedArguments)}
            return TaggedCallReader(form, syntax, tools, self._fits, after_text=after_text)
        if isinstance(syntax, QuotedParameters):
            return QuotedCallReader(form, syntax, after_text=after_text)
        return JsonCallReader(form, after_text=after_text)

    def _fits(self, schema: Schema, value: Any) -> bool:
        matcher = self._compile("tools", f"start: {schema.rule(lark.FREE_LAYOUT)}", True).deep_copy()
        text = json.dumps(value, allow_nan=False, ensure_ascii=False)
        if matcher.consume_tokens(self._vocabulary(text.encode())) and matcher.is_accepting():
            return True
        # A grammar fixes the order of an object's keys. Whether a schema can be satisfied does not depend on that.
        return "{" in text and not grammar_faults(f"start: {schema.only(value).rule({})}")[0]

    def _for_json(
        self,
        structure: StructuredOutputsParams | None,
        tools: ToolSettings | None,
        arguments: Mapping[str, lark.Arguments],
        warnings: list[str],
    ) -> Iterator[LLMatcher]:
        """In the usual layout, and then in any."""
        answer, what = None, "structured_outputs (the JSON schema)"
        if structure:
            body = {"type": "object"} if structure.json_object else structure.json
            body = closed(body) if structure.disable_additional_properties else body
            answer = _enforceable(what, body, structure.strict)
            warnings += _passed_over(what, answer.unenforced, structure.strict)
        for layout in (lark.USUAL_LAYOUT, lark.FREE_LAYOUT):
            rule = lark.json_rule(structure, answer, layout) if structure and answer else None
            if tools:
                yield self._compile(
                    "tools", lark.tool_grammar(tools, arguments, self._form, rule, layout), bool(warnings)
                )
            else:
                yield self._compile(what, f'start: " "? answer\n{rule}', bool(warnings))

    def _after_prefill(
        self, matchers: Iterator[LLMatcher], prefill: str, opening: str | None
    ) -> tuple[LLMatcher, list[int]]:
        """The grammar, and the tokens of it that the prefill has written. Words before the JSON are no part of it."""
        usual = next(matchers)
        if (begun := self._accepted(usual, prefill)) is not None:
            return usual, begun
        brackets = "".join(bracket for bracket in "[{" if self._accepted(usual, bracket))
        is_call = opening and opening in prefill
        start = prefill[prefill.index(opening or "") :] if is_call else unfinished_json(prefill, brackets)
        for matcher in chain([usual], matchers):
            if (begun := self._accepted(matcher, start or "")) is not None:
                return matcher, begun
        raise InputError(
            f"continue_final_message: the last message ends in {reprlib.repr(start)}, which is not how the schema lets "
            "an answer begin. Mend it; properties come in the schema's order."
        )

    def _accepted(self, matcher: LLMatcher, text: str) -> list[int] | None:
        """The tokens of `text`, if the grammar can begin with it."""
        tokens = self._vocabulary(text.encode()) if text else []
        return tokens if not tokens or matcher.deep_copy().validate_tokens(tokens) == len(tokens) else None


def _compile(tokens: LLTokenizer, what: str, grammar: str, has_warned: bool = False) -> LLMatcher:
    """The result is shared: advance only copies of it."""
    source = LLMatcher.grammar_from_lark(require_unicode(grammar))
    matcher = LLMatcher(tokens, source, log_level=0, limits=LLParserLimits(verbose_errors=False))
    if not matcher.is_error():
        matcher.compute_bitmask()  # finds a grammar that nothing can satisfy
    if reason := matcher.get_error() or ("" if has_warned else "; ".join(matcher.get_grammar_warnings())):
        raise _unenforceable(what, reason)
    return matcher


def _enforceable(what: str, body: Mapping[str, Any], strict: bool, by_property: bool = False) -> Schema:
    try:
        return enforceable(json.dumps(body), strict, by_property)
    except UnenforceableError as error:
        raise _unenforceable(what, str(error)) from None


def _passed_over(what: str, unenforced: Sequence[str], strict: bool) -> list[str]:
    """A warning, if there is cause for one."""
    if not unenforced:
        return []
    if strict:
        raise _unenforceable(what, unenforced[0])
    reasons = _explain("; ".join(unenforced)).rstrip(".")
    return [f"{what} is enforced only in part, so check the answer against it: {reasons}."]


def _unenforceable(what: str, reason: str) -> InputError:
    return InputError(f"{what} cannot be enforced: {_explain(reason)}. Mend or remove that part.")


def _explain(reason: str) -> str:
    """llguidance's message, less its quotations from a grammar that the user has never seen."""
    if reason.startswith("NoExtension"):
        return "no answer can satisfy it"
    reason = re.sub(r"Enable 'coerce_one_of'.*", "Use anyOf", reason)
    return " ".join(_QUOTATION.sub("", reason).split())[:_LONGEST_REASON]


def _refuse_conflicts(params: SamplingParams, what: str) -> None:
    conflicts = {
        "min_tokens": "the answer ends when it is complete",
        "ignore_eos": "the answer ends when it is complete",
        "allowed_token_ids": "the grammar decides which tokens are allowed",
        **({"stop": "it could cut the answer short"} if params.structure else {}),
    }
    for name, reason in conflicts.items():
        if getattr(params, name):
            raise InputError(f"{name} cannot be combined with {what}: {reason}. Remove {name}.")
