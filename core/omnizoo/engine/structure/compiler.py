"""Compiling requests' grammars, on their callers' threads. Importing this imports llguidance."""

import re
from functools import lru_cache, partial

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from omnizoo.engine.structure import lark
from omnizoo.engine.structure.calls import CallReader
from omnizoo.engine.structure.constraint import Constraint
from omnizoo.engine.structure.vocabulary import Vocabulary
from omnizoo.plugin import Family, ToolFormat
from omnizoo.prompt.tokenizer import PromptTokenizer, require_unicode
from omnizoo.prompt.tools import ToolSettings
from omnizoo.sampling_params import SamplingParams, StructuredOutputsParams
from omnizoo.types import InputError

_CACHED_GRAMMARS = 32
_LONGEST_REASON = 400
_QUOTATION = re.compile(r"^at \d+\(\d+\):|^ *\d* *\|.*|^ *\^+ *$", re.MULTILINE)


class Compiler:
    def __init__(self, family: Family, tokenizer: PromptTokenizer) -> None:
        self._family = family
        self._form = form = family.prompt_format.tool_format or ToolFormat()
        self._vocabulary = Vocabulary(tokenizer, family.decoder.vocab_size, (form.opening, form.closing))
        tokens = LLTokenizer(TokenizerWrapper(self._vocabulary))
        self._compile = lru_cache(_CACHED_GRAMMARS)(partial(_compile, tokens))

    def constraints(self, params: SamplingParams, tools: ToolSettings | None) -> list[Constraint]:
        """One for each answer. `tools` are those that may be called."""
        structure = params.structure
        opens_freely = bool(tools and tools.choice == "auto" and not structure)
        if tools:
            self._check_tools(tools, structure)
            matcher, padded = self._compile("tools", lark.tool_grammar(tools, self._form, structure)), not opens_freely
        else:
            assert structure
            matcher, padded = self._for_structure(structure)
        _refuse_conflicts(params, "tools" if tools else "structured_outputs")
        return [
            Constraint(
                matcher.deep_copy(),
                self._vocabulary,
                CallReader(self._form, after_text=opens_freely) if tools else None,
                padded=padded,
                opens_freely=opens_freely,
                skip_special_tokens=params.skip_special_tokens,
            )
            for _ in range(params.n)
        ]

    def _for_structure(self, structure: StructuredOutputsParams) -> tuple[LLMatcher, bool]:
        """Many models begin every answer with a space. They may, where it cannot be taken for part of the answer."""
        if structure.grammar is not None:
            return self._compile("structured_outputs (the grammar)", lark.own_grammar(structure.grammar)), False
        form = "JSON schema" if structure.is_json else "choice" if structure.choice else "regex"
        for text in (structure.regex or "", *(structure.choice or ())):
            require_unicode(text)
        what, rule = f"structured_outputs (the {form})", lark.answer_rule(structure)
        if not structure.is_json:
            exact = self._compile(what, f"start: answer\n{rule}")
            if exact.deep_copy().validate_tokens(self._vocabulary(b" ")):
                return exact, False
        return self._compile(what, f'start: " "? answer\n{rule}'), True

    def _check_tools(self, tools: ToolSettings, structure: StructuredOutputsParams | None) -> None:
        if tools.choice == "auto" and self._family.prompt_format.tool_format is None:
            raise InputError(
                f'tool_choice is "auto", the default, but {self._family.name} has not learnt when to call a tool. '
                'Pass tool_choice="required" or name a tool, and "none" for an answer in words.'
            )
        if structure and not (tools.choice == "auto" and structure.is_json):
            raise InputError(
                'With tools, structured_outputs needs tool_choice="none", or "auto" if it is JSON. Remove one of them.'
            )


def _compile(tokens: LLTokenizer, what: str, grammar: str) -> LLMatcher:
    """The result is shared: advance only copies of it."""
    source = LLMatcher.grammar_from_lark(require_unicode(grammar))
    matcher = LLMatcher(tokens, source, log_level=0, limits=LLParserLimits(verbose_errors=False))
    if not matcher.is_error():
        matcher.compute_bitmask()  # finds a grammar that nothing can satisfy
    if reason := matcher.get_error() or "; ".join(matcher.get_grammar_warnings()):
        raise InputError(f"{what} cannot be enforced: {_explain(reason)}. Mend or remove that part.")
    return matcher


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
