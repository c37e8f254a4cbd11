"""The bodies of requests, and how each becomes the engine's records."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field, SkipValidation, create_model

from omnizoo.fields import fields_of, hints_of, shown
from omnizoo.prompt.inputs import ChatSettings, PromptInput, is_token_list, read_prompt
from omnizoo.prompt.messages import REASONING_KEYS, chat_settings, read_chat
from omnizoo.prompt.tools import mode_of
from omnizoo.protocol.body import Body, only
from omnizoo.protocol.errors import RequestError, in_field
from omnizoo.protocol.payloads import replace_payloads
from omnizoo.protocol.sound import FILE_FORMATS
from omnizoo.protocol.spoken import Transcripts, voice_warnings
from omnizoo.protocol.tensors import read_embeddings
from omnizoo.sampling_params import DefaultLimit, RequestOutputKind, SamplingParams, StructuredOutputsParams

NO_BUDGET = -1
"""As some clients spell a `thinking_token_budget` of None."""
_COMPLETION_MAX_TOKENS = DefaultLimit(16)
_MOST_LIST_ENTRIES = {"stop": 64, "bad_words": 1024}
_MOST_ENTRY_CHARACTERS = 1024
_MOST_SPEECH_CHARACTERS = 4096
_SAMPLING = (
    *("n", "temperature", "top_p", "top_k", "min_p", "seed", "presence_penalty", "frequency_penalty"),
    *("repetition_penalty", "max_tokens", "min_tokens", "stop", "stop_token_ids", "ignore_eos", "logit_bias"),
    *("include_stop_str_in_output", "allowed_token_ids", "bad_words", "prompt_logprobs", "skip_special_tokens"),
    *("spaces_between_special_tokens", "response_format", "no_repeat_ngram_size", "thinking_token_budget"),
    *("prediction", "repetition_detection"),
)
_GUIDED = ("json", "regex", "choice", "grammar")
# They describe the request to its provider, or ask for speed, and change no answer.
_HARMLESS = (
    *("user", "metadata", "safety_identifier", "service_tier", "guided_decoding_backend"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
)
# The answer is the same without them, but the client expects something else to happen.
_NOT_DONE = {"store": "completions are not stored", "moderation": "there is no moderation model"}


def _sampling_field(name: str) -> tuple[Any, Any]:
    """`SamplingParams` checks it, so here it is only described."""
    hint, text = hints_of(SamplingParams)[name], fields_of(SamplingParams)[name].metadata["help"]
    return Annotated[hint, SkipValidation], Field(None, description=text)


if TYPE_CHECKING:
    _ListedFields = Body
else:
    _ListedFields = create_model(
        "ListedFields",
        __base__=Body,
        **{name: _sampling_field(name) for name in _SAMPLING},
        **{f"guided_{key}": (Any, None) for key in _GUIDED},
        **{name: (Any, Field(None, description="It has no effect.")) for name in (*_HARMLESS, *_NOT_DONE)},
    )


@dataclass(frozen=True)
class Policy:
    """What the server, or a batch job, grants every request."""

    defaults: SamplingParams
    """For the sampling fields that are left out."""
    transcripts: Transcripts | None = None
    """Without them, speech is refused."""
    allow_torch_save: bool = False
    most_choices: int | None = None
    include_reasoning: bool = True
    """For a request that does not say."""


@dataclass(frozen=True, kw_only=True)
class ParsedRequest:
    """A body, and what the engine runs for it."""

    body: "GenerationRequest"
    prompts: list[PromptInput]
    params: SamplingParams
    warnings: list[str]
    audio_format: str | None = None
    """None unless the answer is to be spoken."""
    include_reasoning: bool = False


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False  # padding, which no client reads


class AudioOptions(Body):
    format: str | None = None
    voice: Any = None


class GenerationRequest(_ListedFields):
    """What chat and completions share."""

    model: str | None = None
    request_id: str | None = None
    priority: int = 0
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    structured_outputs: dict[str, Any] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    media_io_kwargs: dict[str, Any] | None = None
    cache_salt: str | None = None
    best_of: Any = None

    # These are honoured by one of the two subclasses.
    echo: Any = only(False, because="only completions echo")
    modalities: Any = only(["text"], because="only chat speaks")
    audio: Any = only([], because="it belongs to chat")
    functions: Any = only([], because="it belongs to chat")
    function_call: Any = only([], because="it belongs to chat")
    reasoning_effort: Any = only("none", because="it belongs to chat")

    verbosity: Any = only("medium", because="the model has no such control, though a prompt can ask for brevity")
    web_search_options: Any = only(because="the server searches nothing")
    suffix: Any = only("", because="the model only continues a text")
    chat_template: Any = only(because="only the server's own template is run")
    prompt_embeds: Any = only(because="only media can be given as embeddings")
    truncate_prompt_tokens: Any = only(because="prompts are never cut")
    guided_whitespace_pattern: Any = only(because="it is whitespace_pattern in structured_outputs")
    use_beam_search: Any = only(False, because="there is no beam search")
    length_penalty: Any = only(1, because="there is no beam search")
    return_tokens_as_token_ids: Any = only(False, because="return_token_ids gives the ids")
    documents: Any = only([], because="documents belong in messages")
    logits_processors: Any = only([], because="a request runs no code")
    logprob_token_ids: Any = only([], because="only the likeliest tokens are reported")
    vllm_xargs: Any = only({}, because="there are no extensions to read it")
    kv_transfer_params: Any = only({}, because="keys and values stay in one engine")
    multi_modal_data: Any = only({}, because="media belong in the parts of chat messages")

    @abstractmethod
    def parse(self, policy: Policy) -> ParsedRequest:
        """Raises `InputError`. No path or URL is opened."""

    def warnings(self, prefix: str = "") -> list[str]:
        not_done = [f"{name} has no effect: {reason}." for name, reason in _NOT_DONE.items() if getattr(self, name)]
        return not_done + super().warnings(prefix)

    def _sampling_params(self, defaults: SamplingParams, usual_limit: int | None, **changes: Any) -> SamplingParams:
        values = {name: getattr(self, name) for name in _SAMPLING if name in self.model_fields_set}
        if values.get("thinking_token_budget") == NO_BUDGET:
            values["thinking_token_budget"] = None
        if self.stream_options.model_fields_set and not self.stream:
            raise RequestError("stream_options needs stream to be true.", "stream_options")
        if self.stream and "prompt_logprobs" in values:
            raise RequestError("prompt_logprobs cannot be streamed. Leave out one of the two.", "prompt_logprobs")
        for name, most in _MOST_LIST_ENTRIES.items():  # each is searched for at every token, on the engine's thread
            entries = values[name] if isinstance(values.get(name), list) else [values.get(name)]
            if len(entries) > most or any(len(str(entry)) > _MOST_ENTRY_CHARACTERS for entry in entries):
                raise RequestError(f"{name} takes at most {most} strings of {_MOST_ENTRY_CHARACTERS} characters.", name)
        if isinstance(defaults.max_tokens, DefaultLimit):
            values.setdefault("max_tokens", usual_limit)
        values["structured_outputs"] = self._structured_outputs() or defaults.structured_outputs
        values["output_kind"] = RequestOutputKind.DELTA if self.stream else RequestOutputKind.FINAL_ONLY
        params = replace(defaults, **values | changes)
        if self.best_of not in (None, params.n):
            raise RequestError("best_of must equal n: all answers are returned, each with its logprobs.", "best_of")
        return params

    def _structured_outputs(self) -> StructuredOutputsParams | None:
        given = {
            f"guided_{key}": {key: form} for key in _GUIDED if (form := getattr(self, f"guided_{key}")) is not None
        }
        if self.structured_outputs:
            given["structured_outputs"] = self.structured_outputs
        if len(given) > 1:
            raise RequestError(f"Give only one of {' and '.join(given)}.", next(iter(given)))
        for name, fields in given.items():
            with in_field(name):
                return StructuredOutputsParams(**fields)
        return None


class CompletionRequest(GenerationRequest):
    prompt: Any = None
    echo: bool = False
    logprobs: int | None = None
    add_special_tokens: Any = only(True, because="a prompt of token ids is taken as it is, and text is not")

    def parse(self, policy: Policy) -> ParsedRequest:
        given = self.prompt if isinstance(self.prompt, list) and not is_token_list(self.prompt) else [self.prompt]
        if not given or not all(isinstance(prompt, str) or is_token_list(prompt) for prompt in given):
            raise RequestError("prompt must be a string, a list of token ids, or a list of either.", "prompt")
        echoed = {"prompt_logprobs": self.logprobs} if self.echo and self.logprobs is not None else {}
        params = self._sampling_params(policy.defaults, _COMPLETION_MAX_TOKENS, logprobs=self.logprobs, **echoed)
        if (most := policy.most_choices) and len(given) * params.n > most:
            raise RequestError(f"prompt and n ask for more than {most} choices. Split the request.", "prompt")
        options: dict[str, Any] = {"media_io_kwargs": self.media_io_kwargs, "cache_salt": self.cache_salt or ""}
        prompts = [replace(read_prompt(prompt, self.mm_processor_kwargs), **options) for prompt in given]
        return ParsedRequest(body=self, prompts=prompts, params=params, warnings=self.warnings())


class ChatCompletionRequest(GenerationRequest):
    messages: list[Any] = []
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tools: list[Any] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    functions: list[Any] | None = None
    function_call: Any = None
    modalities: list[Any] | None = None
    audio: AudioOptions | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    enable_thinking: bool | None = None
    reasoning_effort: str | None = None
    include_reasoning: bool | None = None
    add_special_tokens: Any = only(False, because="the chat template writes them")

    def parse(self, policy: Policy) -> ParsedRequest:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        changes: dict[str, Any] = {"logprobs": self.top_logprobs if self.logprobs else None}
        if self.max_completion_tokens is not None:
            changes["max_tokens"] = self.max_completion_tokens
        # An agent sends the form of its last answer at every step, also where only a call may come.
        if self.tools and mode_of(self.tool_choice) in ("required", "named"):
            changes["response_format"] = None
        options = self._settings(), self.mm_processor_kwargs, self.media_io_kwargs, self.cache_salt
        return ParsedRequest(
            body=self,
            prompts=[_read_messages(self.messages, policy, *options)],
            params=self._sampling_params(policy.defaults, None, **changes),
            audio_format=self._audio_format(may_speak=policy.transcripts is not None),
            include_reasoning=policy.include_reasoning if self.include_reasoning is None else self.include_reasoning,
            warnings=voice_warnings(self.audio and self.audio.voice) + self.warnings(),
        )

    def warnings(self, prefix: str = "") -> list[str]:
        given = [(key, each.get(key)) for each in self.messages if isinstance(each, dict) for key in REASONING_KEYS]
        unread = dict.fromkeys(key for key, value in given if value and not isinstance(value, str))
        return [
            f"A message's {key} is not a string, so it is not read as thoughts." for key in unread
        ] + super().warnings(prefix)

    def _settings(self) -> ChatSettings:
        if "chat_template" in self.chat_template_kwargs:
            raise RequestError("A request cannot supply a template in chat_template_kwargs.", "chat_template_kwargs")
        tools, choice, parallel = self.tools, self.tool_choice, self.parallel_tool_calls
        if self.functions:  # how OpenAI spelt tools before a message could hold several calls
            if tools is not None or choice is not None:
                raise RequestError("functions is the older spelling of tools. Give only one of the two.", "functions")
            tools, choice, parallel = self.functions, self.function_call, False
        elif self.function_call not in (None, "none", "auto"):
            raise RequestError("function_call asks for a call, but there are no functions.", "function_call")
        switches = self.add_generation_prompt, self.continue_final_message
        thinking = self.enable_thinking, self.reasoning_effort
        return chat_settings(None, "auto", *switches, tools, self.chat_template_kwargs, choice, parallel, *thinking)

    def _audio_format(self, may_speak: bool) -> str | None:
        if self.modalities in (None, ["text"]):
            if self.audio:
                raise RequestError('audio needs modalities to be ["text", "audio"].', "audio")
            return None
        if self.modalities not in (["text", "audio"], ["audio", "text"], ["audio"]):
            raise RequestError('modalities must be ["text"] or ["text", "audio"].', "modalities")
        if not may_speak:
            raise RequestError("Only the server answers with audio. Leave out modalities and audio.", "modalities")
        formats = ["pcm16"] if self.stream else [*FILE_FORMATS, "pcm16"]
        if (wanted := self.audio.format if self.audio else None) not in (None, *formats):
            raise RequestError(f"audio.format must be {' or '.join(formats)}, not {shown(wanted)}.", "audio.format")
        return wanted or formats[0]


class TokenizeChatRequest(ChatCompletionRequest):
    return_token_strs: bool = False


class TokenizeCompletionRequest(CompletionRequest):
    prompt: str | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False


class DetokenizeRequest(Body):
    model: str | None = None
    tokens: Any = None


class SpeechRequest(Body):
    model: str | None = None
    input: str = ""
    voice: Any = None
    response_format: Literal[*FILE_FORMATS, "pcm"] = "mp3"  # type: ignore[valid-type]
    messages: list[Any] = []
    temperature: Any = None
    mm_processor_kwargs: dict[str, Any] | None = None
    speed: Any = only(1, because="the model speaks at its own pace")
    instructions: Any = only("", because="the voice follows a sample in messages")
    stream_format: Any = only("audio", because="this route sends one file, and chat streams speech")

    def parse(self, policy: Policy) -> PromptInput:
        """The conversation that gives the voice, which may be empty."""
        if not self.input.strip() or len(self.input) > _MOST_SPEECH_CHARACTERS:
            raise RequestError(f"input must be the text to say, of 1 to {_MOST_SPEECH_CHARACTERS} characters.", "input")
        return _read_messages(self.messages, policy) if self.messages else PromptInput()

    def warnings(self, prefix: str = "") -> list[str]:
        return voice_warnings(self.voice) + super().warnings(prefix)


def _read_messages(messages: list[Any], policy: Policy, *options: Any) -> PromptInput:
    """`options` are those of `read_chat`."""
    with in_field("messages"):
        chat = read_chat((policy.transcripts or Transcripts()).filled_in(messages), *options)
    return replace_payloads(chat, partial(read_embeddings, allow_torch_save=policy.allow_torch_save))
