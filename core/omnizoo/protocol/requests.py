"""A request's body, checked and turned into the arguments of `chat` or `generate`."""

import copy
from dataclasses import dataclass, field, replace
from typing import Any

from omnizoo.prompt.inputs import is_token_list
from omnizoo.prompt.tools import ToolMode, mode_of
from omnizoo.protocol.errors import RequestError, in_field
from omnizoo.protocol.fields import Fields
from omnizoo.protocol.parts import media_parts
from omnizoo.protocol.sound import FILE_FORMATS
from omnizoo.protocol.spoken import Transcripts, voice_warnings
from omnizoo.protocol.tensors import read_embeddings
from omnizoo.sampling_params import DefaultLimit, RequestOutputKind, SamplingParams, StructuredOutputsParams

_COMPLETION_MAX_TOKENS = DefaultLimit(16)
_MOST_LIST_ENTRIES = {"stop": 64, "bad_words": 1024}
_MOST_ENTRY_CHARACTERS = 1024
_MOST_SPEECH_CHARACTERS = 4096
_SAMPLING = (
    *("n", "temperature", "top_p", "top_k", "min_p", "seed", "presence_penalty", "frequency_penalty"),
    *("repetition_penalty", "max_tokens", "min_tokens", "stop", "stop_token_ids", "ignore_eos", "logit_bias"),
    *("include_stop_str_in_output", "allowed_token_ids", "bad_words", "prompt_logprobs", "skip_special_tokens"),
    *("spaces_between_special_tokens", "response_format", "no_repeat_ngram_size"),
)
_GUIDED = ("json", "regex", "choice", "grammar")
# They describe the request to its provider, or ask for speed, and change no answer.
_HARMLESS = (
    *("user", "metadata", "safety_identifier", "service_tier", "guided_decoding_backend", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
)
# The answer is the same without them, but the client expects something else to happen.
_NOT_DONE = {"store": "completions are not stored", "moderation": "there is no moderation model"}
# Known fields that cannot be honoured: why, and the values at which they ask for nothing.
_REFUSED: dict[str, tuple[Any, ...]] = {
    "reasoning_effort": ("this model does not reason before it answers", "none"),
    "verbosity": ("the model has no such control, though a prompt can ask for brevity", "medium"),
    "web_search_options": ("the server searches nothing",),
    "suffix": ("the model only continues a text", ""),
    "chat_template": ("only the server's own template is run",),
    "prompt_embeds": ("only media can be given as embeddings",),
    "truncate_prompt_tokens": ("prompts are never cut",),
    "guided_whitespace_pattern": ("it is whitespace_pattern in structured_outputs",),
    "use_beam_search": ("there is no beam search", False),
    "length_penalty": ("there is no beam search", 1),
    "return_tokens_as_token_ids": ("return_token_ids gives the ids", False),
    "documents": ("documents belong in messages", []),
    "logits_processors": ("a request runs no code", []),
    "logprob_token_ids": ("only the likeliest tokens are reported", []),
    "vllm_xargs": ("there are no extensions to read it", {}),
    "kv_transfer_params": ("keys and values stay in one engine", {}),
    "multi_modal_data": ("media belong in the parts of chat messages", {}),
}


@dataclass(kw_only=True)
class Call:
    is_chat: bool
    prompts: list[Any]
    """One conversation for `chat`, or prompts for `generate`."""
    params: SamplingParams
    keywords: dict[str, Any] = field(default_factory=dict)
    """For `chat` or `generate`; only those that the request gave."""
    model: str | None = None
    request_id: str | None = None
    stream: bool = False
    include_usage: bool = False
    continuous_usage: bool = False
    echo: bool = False
    return_token_ids: bool = False
    audio_format: str | None = None
    """None unless the answer is to be spoken."""
    calls_field: str = "tool_calls"
    """Or `function_call`, for a request with the older `functions`."""
    warnings: list[str] = field(default_factory=list)

    @property
    def tool_mode(self) -> ToolMode:
        return mode_of(self.keywords.get("tool_choice"))


@dataclass(kw_only=True)
class SpeechCall:
    text: str
    messages: list[Any] | None
    keywords: dict[str, Any]
    """For `speak`."""
    audio_format: str
    warnings: list[str]


def read_chat_request(
    body: Any, defaults: SamplingParams, *, allow_torch_save: bool = False, transcripts: Transcripts | None = None
) -> Call:
    """`defaults` serve for the sampling fields that are left out. The body is not changed.

    Without `transcripts`, speech is refused.
    """
    fields = Fields(body)
    fields.refuse("echo", False, because="only completions echo")
    fields.refuse("add_special_tokens", False, because="the chat template writes them")
    messages = _read_messages(fields, allow_torch_save, transcripts)
    wanted, count = fields.get("logprobs", bool), fields.get("top_logprobs", int)
    if count and not wanted:
        raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    changes = {"logprobs": (count or 0) if wanted else None}
    if (limit := fields.get("max_completion_tokens", int)) is not None:
        changes["max_tokens"] = limit
    params = _read_params(fields, defaults, None, changes)
    keywords = _read_chat_keywords(fields)
    call = Call(is_chat=True, prompts=[messages], params=params, keywords=keywords)
    _read_functions(fields, call)
    _read_modalities(fields, call, may_speak=transcripts is not None)
    return _finish(fields, call)


def read_speech_request(body: Any, transcripts: Transcripts) -> SpeechCall:
    fields = Fields(body)
    text = fields.get("input", str) or ""
    if not text.strip() or len(text) > _MOST_SPEECH_CHARACTERS:
        raise RequestError(f"input must be the text to say, of 1 to {_MOST_SPEECH_CHARACTERS} characters.", "input")
    fields.refuse("speed", 1, because="the model speaks at its own pace")
    fields.refuse("instructions", "", because="the voice follows a sample in messages")
    fields.refuse("stream_format", "audio", because="this route sends one file, and chat streams speech")
    fields.get("model", str)
    return SpeechCall(
        text=text,
        messages=_read_messages(fields, False, transcripts) if fields.get("messages", list) else None,
        keywords={"temperature": fields.any("temperature"), **fields.given(mm_processor_kwargs=dict)},
        audio_format=fields.choice("response_format", *FILE_FORMATS, "pcm") or "mp3",
        warnings=voice_warnings(fields.any("voice")) + fields.warnings(),
    )


def read_completion_request(body: Any, defaults: SamplingParams) -> Call:
    fields = Fields(body)
    fields.refuse("add_special_tokens", True, because="a prompt of token ids is taken as it is, and text is not")
    fields.refuse("modalities", ["text"], because="only chat speaks")
    for name in ("audio", "functions", "function_call"):
        fields.refuse(name, [], because="it belongs to chat")
    given = fields.any("prompt")
    prompts = given if isinstance(given, list) and not is_token_list(given) else [given]
    if not prompts or not all(isinstance(prompt, str) or is_token_list(prompt) for prompt in prompts):
        raise RequestError("prompt must be a string, a list of token ids, or a list of either.", "prompt")
    extras = fields.given(cache_salt=str, mm_processor_kwargs=dict, media_io_kwargs=dict)
    prompts = [{"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt, **extras} for prompt in prompts]
    echo, count = bool(fields.get("echo", bool)), fields.get("logprobs", int)
    changes = {"logprobs": count, **({"prompt_logprobs": count} if echo and count is not None else {})}
    params = _read_params(fields, defaults, _COMPLETION_MAX_TOKENS, changes)
    return _finish(fields, Call(is_chat=False, prompts=prompts, params=params, echo=echo))


def _read_functions(fields: Fields, call: Call) -> None:
    """How OpenAI spelt `tools` and `tool_choice` before a message could hold several calls."""
    functions, choice = fields.get("functions", list), fields.any("function_call")
    if not functions:
        fields.refuse("function_call", "none", "auto", because="there are no functions")
        return
    if call.keywords.keys() & {"tools", "tool_choice"}:
        raise RequestError("functions is the older spelling of tools. Give only one of the two.", "functions")
    call.keywords |= {"tools": functions, "tool_choice": choice, "parallel_tool_calls": False}
    call.calls_field = "function_call"


def _read_modalities(fields: Fields, call: Call, may_speak: bool) -> None:
    modalities, audio = fields.get("modalities", list), fields.within("audio")
    if modalities in (None, ["text"]):
        if fields.any("audio") is not None:
            raise RequestError('audio needs modalities to be ["text", "audio"].', "audio")
        return
    if modalities not in (["text", "audio"], ["audio", "text"], ["audio"]):
        raise RequestError('modalities must be ["text"] or ["text", "audio"].', "modalities")
    if not may_speak:
        raise RequestError("Only the server answers with audio. Leave out modalities and audio.", "modalities")
    formats = ["pcm16"] if fields.get("stream", bool) else [*FILE_FORMATS, "pcm16"]
    call.audio_format = audio.choice("format", *formats) or formats[0]
    call.keywords["modalities"] = ["text", "audio"]
    call.warnings += voice_warnings(audio.any("voice")) + audio.warnings()


def _read_messages(fields: Fields, allow_torch_save: bool, transcripts: Transcripts | None) -> list[Any]:
    messages = copy.deepcopy(fields.get("messages", list))
    with in_field("messages"):
        (transcripts or Transcripts()).fill_in(messages or [])
        parts = media_parts(messages)
    for part in parts:
        if part.media.embedded:
            with in_field(part.param):
                part.replace(read_embeddings(part.media.payload, part.media.kind, allow_torch_save))
    return messages or []


def _read_chat_keywords(fields: Fields) -> dict[str, Any]:
    keywords = fields.given(
        mm_processor_kwargs=dict,
        media_io_kwargs=dict,
        cache_salt=str,
        add_generation_prompt=bool,
        continue_final_message=bool,
        chat_template_kwargs=dict,
        tools=list,
        parallel_tool_calls=bool,
    )
    if "chat_template" in keywords.get("chat_template_kwargs", ()):
        raise RequestError("A request cannot supply a template in chat_template_kwargs.", "chat_template_kwargs")
    if (choice := fields.any("tool_choice")) is not None:
        keywords["tool_choice"] = choice
    return keywords


def _read_params(
    fields: Fields, defaults: SamplingParams, usual_limit: int | None, changes: dict[str, Any]
) -> SamplingParams:
    values = {name: value for name in _SAMPLING if (value := fields.any(name)) is not None} | changes
    for name, most in _MOST_LIST_ENTRIES.items():  # each is searched for at every token, on the engine's thread
        entries = values[name] if isinstance(values.get(name), list) else [values.get(name)]
        if len(entries) > most or any(len(str(entry)) > _MOST_ENTRY_CHARACTERS for entry in entries):
            raise RequestError(f"{name} takes at most {most} strings of {_MOST_ENTRY_CHARACTERS} characters.", name)
    if isinstance(defaults.max_tokens, DefaultLimit):
        values.setdefault("max_tokens", usual_limit)
    constraints = {
        f"guided_{key}": {key: value} for key in _GUIDED if (value := fields.any(f"guided_{key}")) is not None
    }
    if structured := fields.get("structured_outputs", dict):
        constraints["structured_outputs"] = structured
    if len(constraints) > 1:
        raise RequestError(f"Give only one of {' and '.join(constraints)}.", next(iter(constraints)))
    for name, constraint in constraints.items():
        with in_field(name):
            values["structured_outputs"] = StructuredOutputsParams(**constraint)
    kind = RequestOutputKind.DELTA if fields.get("stream", bool) else RequestOutputKind.FINAL_ONLY
    return replace(defaults, **values, output_kind=kind)


def _finish(fields: Fields, call: Call) -> Call:
    """Read what both kinds of request share."""
    for name, (reason, *harmless) in _REFUSED.items():
        fields.refuse(name, *harmless, because=reason)
    fields.refuse("best_of", call.params.n, because="all n answers are returned, each with its logprobs if asked")
    for name in _HARMLESS:
        fields.any(name)
    call.warnings += [f"{name} has no effect: {reason}." for name, reason in _NOT_DONE.items() if fields.any(name)]
    call.keywords |= fields.given(priority=int)
    call.model, call.request_id = fields.get("model", str), fields.get("request_id", str)
    call.stream = bool(fields.get("stream", bool))
    call.return_token_ids = bool(fields.get("return_token_ids", bool))
    stream_options = fields.get("stream_options", dict)
    if stream_options and not call.stream:
        raise RequestError("stream_options needs stream to be true.", "stream_options")
    if call.stream and fields.any("prompt_logprobs") is not None:
        raise RequestError("prompt_logprobs cannot be streamed. Leave out one of the two.", "prompt_logprobs")
    options = Fields(stream_options or {}, "stream_options.")
    options.get("include_obfuscation", bool)  # padding, which no client reads
    call.include_usage = bool(options.get("include_usage", bool))
    call.continuous_usage = bool(options.get("continuous_usage_stats", bool)) and call.include_usage
    call.warnings += fields.warnings() + options.warnings()
    return call
