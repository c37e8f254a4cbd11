"""How a request's tokens are chosen, and when it ends."""

import enum
import json
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from omnizoo.fields import Checked, option, refuse_unknown, require_mapping, shown
from omnizoo.types import InputError


class RequestOutputKind(enum.Enum):
    """What each output of a stream holds."""

    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


class DefaultLimit(int):
    """A `max_tokens` that the user did not choose. An answer that it cuts short gets a warning."""


@dataclass(kw_only=True)
class StructuredOutputsParams(Checked):
    """The form that an answer must have: exactly one of the first five fields."""

    json: Any = option(None, "A JSON schema: a dict, its text, or a pydantic model.")
    regex: str | None = option(None, "A regular expression that the whole answer matches.")
    choice: list[str] | None = option(None, "The answer is one of these.")
    grammar: str | None = option(None, "A grammar in Lark's notation or in GBNF.")
    json_object: bool | None = option(None, "Any JSON object.")
    disable_any_whitespace: bool = option(False, "No whitespace in JSON but a space after each comma and colon.")
    disable_additional_properties: bool = option(False, "Objects have only the properties that the schema lists.")
    whitespace_pattern: str | None = option(None, "A regular expression for the whitespace between JSON's tokens.")
    strict: bool = option(True, "False enforces what it can of a schema, and warns of the rest.")
    backend: Literal["auto", "guidance"] | None = option(None, "Accepted for vLLM's sake.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.json_object = self.json_object or None
        forms = ("json", "regex", "choice", "grammar", "json_object")
        if len(given := [name for name in forms if getattr(self, name) is not None]) != 1:
            raise InputError(
                f"structured_outputs needs exactly one of {', '.join(forms)}, and has {' and '.join(given) or 'none'}."
            )
        if self.json is not None:
            self.json = read_schema(self.json)
        if self.choice == []:
            raise InputError("choice is empty, so there could be no answer. List at least one string.")
        for name in ("disable_any_whitespace", "disable_additional_properties", "whitespace_pattern"):
            if getattr(self, name) and not self.is_json:
                raise InputError(f"{name} applies to json and json_object, not to {given[0]}. Remove it.")
        if self.disable_any_whitespace and self.whitespace_pattern is not None:
            raise InputError("disable_any_whitespace contradicts whitespace_pattern. Remove one.")

    @property
    def is_json(self) -> bool:
        return self.json is not None or bool(self.json_object)


GuidedDecodingParams = StructuredOutputsParams


@dataclass
class RepetitionDetectionParams(Checked):
    """An answer ends once its last tokens are `min_count` copies of one pattern."""

    max_pattern_size: int = option(0, "The longest pattern, in tokens; 0 is off.", minimum=0, maximum=4096)
    min_pattern_size: int = option(0, "The shortest pattern.", minimum=0)
    min_count: int = option(0, "Copies in a row that end the answer; at least 2.", minimum=0, maximum=1 << 20)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.min_pattern_size > self.max_pattern_size:
            raise InputError("repetition_detection has a min_pattern_size above its max_pattern_size. Lower it.")
        if self.max_pattern_size and self.min_count < 2:
            raise InputError(f"repetition_detection needs a min_count of at least 2, not {self.min_count}.")


@dataclass(kw_only=True)
class SamplingParams(Checked):
    n: int = option(1, "Answers to the prompt.", minimum=1, maximum=1024)
    temperature: float = option(1.0, "0 takes the likeliest token.", minimum=0, maximum=2)
    top_p: float = option(1.0, "Keep the likeliest tokens that together reach this probability.", minimum=0, maximum=1)
    top_k: int = option(0, "Keep this many of the likeliest tokens; 0 and -1 keep all.", minimum=-1)
    min_p: float = option(0.0, "Keep tokens at least this likely, relative to the likeliest.", minimum=0, maximum=1)
    seed: int | None = option(
        None, "Makes sampling repeatable, whatever else the engine is running.", minimum=-(2**63), maximum=2**64
    )
    presence_penalty: float = option(0.0, "Subtracted for tokens already in the answer.", minimum=-2, maximum=2)
    frequency_penalty: float = option(0.0, "Subtracted once for each use in the answer.", minimum=-2, maximum=2)
    repetition_penalty: float = option(1.0, "Divides the logits of tokens in the prompt or the answer.", above=0)
    no_repeat_ngram_size: int = option(
        0, "No run of this many tokens occurs twice in the prompt and the answer; 0 is off.", minimum=0
    )
    repetition_detection: RepetitionDetectionParams | dict[str, Any] | bool | None = option(
        None,
        "End an answer that is plainly looping: true, false, or max_pattern_size, min_pattern_size and min_count. "
        "Default: on for document models.",
    )
    max_tokens: int | None = option(DefaultLimit(1024), "Longest answer; None fills the context.", minimum=1)
    min_tokens: int = option(0, "Tokens before the answer may stop.", minimum=0)
    thinking_token_budget: int | None = option(
        None, "Close a chat's thoughts after this many tokens, and go on to the answer.", minimum=0
    )
    stop: str | list[str] | None = option(None, "Strings that end the answer.")
    stop_token_ids: list[int] | None = option(None, "Tokens that end the answer, besides the model's own.")
    ignore_eos: bool = option(False, "Carry on past the model's own stop tokens.")
    include_stop_str_in_output: bool = option(False, "Keep the stop string or token in the text.")
    logit_bias: dict[Any, float] | None = option(None, "Added to these token ids' logits; -100 to 100.")
    allowed_token_ids: list[int] | None = option(None, "Choose among these tokens only.")
    bad_words: list[str] | None = option(None, "Words that the answer may not contain, with or without a space before.")
    logprobs: int | None = option(None, "Report the chosen token and this many of the likeliest; -1 all.", minimum=-1)
    prompt_logprobs: int | None = option(None, "Like logprobs, for each token of the prompt.", minimum=-1)
    detokenize: bool = option(True, "False leaves the text empty.")
    skip_special_tokens: bool = option(True, "Leave special tokens out of the text.")
    spaces_between_special_tokens: bool = option(True, "Accepted for vLLM's sake; no spaces are ever added.")
    structured_outputs: StructuredOutputsParams | dict[str, Any] | None = option(
        None, "The form that the answer must have: one of json, regex, choice, grammar and json_object."
    )
    response_format: dict[str, Any] | None = option(None, "structured_outputs, in OpenAI's spelling.")
    guided_decoding: StructuredOutputsParams | dict[str, Any] | None = option(None)
    prediction: str | dict[str, Any] | None = option(
        None, "Text that the answer is likely to repeat, or OpenAI's dict. It only makes the answer quicker."
    )
    output_kind: RequestOutputKind = option(RequestOutputKind.CUMULATIVE, "What each output of a stream holds.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.stop = [self.stop] if isinstance(self.stop, str) else self.stop or []
        self.stop_token_ids = self.stop_token_ids or []
        if "" in self.stop or not all(word.strip() for word in self.bad_words or ()):
            raise InputError("stop and bad_words cannot hold an empty string.")
        if self.stop and not self.detokenize:
            raise InputError("Stop strings need the text: remove detokenize=False, or use stop_token_ids.")
        if self.allowed_token_ids == []:
            raise InputError("allowed_token_ids is empty, so no token could be chosen. Pass None to allow all.")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InputError(
                f"min_tokens ({self.min_tokens}) exceeds max_tokens ({self.max_tokens}); raise max_tokens."
            )
        if self.logit_bias is not None:
            self.logit_bias = dict(_bias_entry(token, bias) for token, bias in self.logit_bias.items())
        if isinstance(self.prediction, dict):
            self.prediction = _read_prediction(self.prediction)
        if not isinstance(loops := self.repetition_detection, bool | None):
            fields = require_mapping("repetition_detection", loops) if isinstance(loops, dict) else vars(loops)
            self.repetition_detection = RepetitionDetectionParams(**fields)
        self._gather_structure()

    @property
    def structure(self) -> StructuredOutputsParams | None:
        """`structured_outputs`, into which every spelling has been read."""
        assert not isinstance(self.structured_outputs, dict)
        return self.structured_outputs

    def clone(self) -> Self:
        """A copy that shares nothing, checked again in case a field was assigned."""
        return replace(self)

    def _gather_structure(self) -> None:
        spellings = {
            "structured_outputs": self.structured_outputs,
            "guided_decoding": self.guided_decoding,
            "response_format": _read_response_format(self.response_format),
        }
        given = {name: value for name, value in spellings.items() if value is not None}
        if len(given) > 1:
            raise InputError(f"{' and '.join(given)} each set the answer's form. Keep one.")
        for name, value in given.items():
            fields = require_mapping(name, value) if isinstance(value, dict) else vars(value)
            self.structured_outputs = StructuredOutputsParams(**{k: v for k, v in fields.items() if v is not None})
        self.guided_decoding = self.response_format = None


def read_schema(schema: Any) -> dict[str, Any]:
    """A JSON schema as a dict of our own, from a dict, its text, or a pydantic model or `TypeAdapter`."""
    describe = getattr(schema, "model_json_schema", None) or getattr(schema, "json_schema", None)
    try:
        schema = describe() if callable(describe) else schema
        text = schema.removeprefix("\ufeff") if isinstance(schema, str) else json.dumps(schema)
        read = json.loads(text)
        json.dumps(read, allow_nan=False, ensure_ascii=False).encode()  # refuses NaN and lone surrogates
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"The JSON schema cannot be read: {error}. Pass a dict, JSON or a pydantic model.") from None
    if not isinstance(read, dict):
        raise InputError(f'A JSON schema must be an object such as {{"type": "object"}}, not {type(read).__name__}.')
    return read


def _read_response_format(given: dict[str, Any] | None) -> dict[str, Any] | None:
    if given is None:
        return None
    kind: Any = given.get("type")
    refuse_unknown("type of response_format", [kind], ("text", "json_object", "json_schema"))
    keys = [key for key, value in given.items() if value is not None]
    refuse_unknown(f"key of a response_format of type {kind}", keys, {"type", kind} - {"text", "json_object"})
    if kind != "json_schema":
        return {"json_object": True} if kind == "json_object" else None
    described = require_mapping("response_format.json_schema", given.get("json_schema"))
    if described.get("schema") is not None:
        return {"json": described["schema"], "strict": described.get("strict")}
    if "name" not in described or described.keys() - {"name", "description", "schema", "strict"}:
        raise InputError('response_format needs its schema, as "json_schema": {"name": ..., "schema": {...}}.')
    return {"json_object": True}


def _read_prediction(given: dict[str, Any]) -> str:
    with suppress(TypeError, KeyError):
        if given["type"] == "content":
            content = given["content"]
            return content if isinstance(content, str) else "".join(part["text"] for part in content)
    raise InputError(f'prediction must be {{"type": "content", "content": text or text parts}}, not {shown(given)}.')


def _bias_entry(token: Any, bias: Any) -> tuple[int, float]:
    with suppress(TypeError, ValueError, RuntimeError):
        number = bias.item() if hasattr(bias, "item") else bias  # a tensor or an array that holds one number
        if not isinstance(number, bool) and -100 <= number <= 100:
            return int(str(token)), float(number)  # JSON can only give the id as a string
    raise InputError(f"logit_bias must map token ids to numbers from -100 to 100, not {shown(token)} to {shown(bias)}.")
