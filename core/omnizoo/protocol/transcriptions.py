"""The forms of `/v1/audio/transcriptions` and `/v1/audio/translations`, and the events that answer them."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from omnizoo.outputs import Abilities, LoRARequest, Transcription
from omnizoo.protocol.body import Body, only
from omnizoo.protocol.errors import RequestError
from omnizoo.protocol.transcript_formats import SUBTITLES, Format
from omnizoo.transcription import Order

_Strings = Annotated[list[str], BeforeValidator(lambda given: [given] if isinstance(given, str) else given)]
_NO_SAMPLING = "a transcription takes only temperature and seed"
_NO_SPEAKERS = "speakers are not told apart"
_NO_WORD_LISTS = "names and rare words go in prompt"
_TIMED = ("verbose_json", *SUBTITLES)


class TranscriptionRequest(Body, strict=False, allow_inf_nan=False):
    """Every field of a form is text, so numbers and truth values are read from that."""

    task: ClassVar[Literal["transcribe", "translate"]] = "transcribe"

    file: bytes | None = Field(None, description="Audio, or a video with sound.")
    model: str | None = None
    language: str | None = Field(None, description="The one spoken, as a code or an English name. Default: detected.")
    prompt: str | None = None
    response_format: Format = "json"
    temperature: float | None = Field(None, ge=0, le=2)
    timestamp_granularities: _Strings | None = only(["segment"], because="segments are timed, but not words")
    stream: bool = False
    seed: int = 0
    priority: int = 0
    stream_include_usage: bool = Field(False, description="The last event always has it.")

    chunking_strategy: Any = only("auto", because="the model's own windows divide a recording")
    include: Any = only(because="verbose_json has each segment's avg_logprob, and no more")
    keywords: Any = only(because=_NO_WORD_LISTS)
    hotwords: Any = only(because=_NO_WORD_LISTS)
    languages: Any = only(because="language names the one that is spoken")
    to_language: Any = only(because="/v1/audio/translations gives English, and no other language")
    known_speaker_names: Any = only(because=_NO_SPEAKERS)
    known_speaker_references: Any = only(because=_NO_SPEAKERS)
    stream_continuous_usage_stats: bool | None = only(False, because="only the last event has the usage")
    use_beam_search: bool | None = only(False, because="there is no beam search")
    length_penalty: float | None = only(1, because="there is no beam search")
    n: int | None = only(1, because="a recording gets one transcription")
    max_completion_tokens: Any = only(because="a transcription is never cut")
    top_p: float | None = only(1, because=_NO_SAMPLING)
    top_k: int | None = only(0, -1, because=_NO_SAMPLING)
    min_p: float | None = only(0, because=_NO_SAMPLING)
    frequency_penalty: float | None = only(0, because=_NO_SAMPLING)
    presence_penalty: float | None = only(0, because=_NO_SAMPLING)
    repetition_penalty: float | None = only(1, because=_NO_SAMPLING)
    include_stop_str_in_output: bool | None = only(False, because=_NO_SAMPLING)
    vllm_xargs: Any = only("{}", because="there are no extensions to read it")

    def order(self, abilities: Abilities, adapter: LoRARequest | None) -> Order:
        form = self.response_format
        if not abilities.transcribes:
            raise RequestError("This model takes no audio here, so it cannot transcribe. Serve one that does.", "model")
        if self.task == "translate" and not abilities.translates:
            raise RequestError("This model does not translate. Use /v1/audio/transcriptions.", "model")
        if self.file is None:
            raise RequestError("file is missing. Upload the recording under that name.", "file")
        if self.stream and form in _TIMED:
            raise RequestError(f"{form} cannot be streamed. Ask for json or text, or leave out stream.", "stream")
        if not abilities.timestamps and (form in SUBTITLES or self.timestamp_granularities):
            param = "response_format" if form in SUBTITLES else "timestamp_granularities"
            raise RequestError(f"{param}: this model gives no timestamps. Ask for json or text, without them.", param)
        if self.timestamp_granularities and form not in _TIMED:
            message = f"timestamp_granularities needs response_format to be {' or '.join(_TIMED)}."
            raise RequestError(message, "timestamp_granularities")
        return Order(
            task=self.task,
            language=self.language,
            prompt=self.prompt,
            temperature=self.temperature,
            seed=self.seed,
            lora_request=adapter,
            priority=self.priority,
        )


class TranslationRequest(TranscriptionRequest):
    task = "translate"

    to_language: Any = only("en", because="speech is translated only into English")


def delta_event(delta: str, heard: Transcription) -> dict[str, Any]:
    progress = {"seconds_done": heard.seconds_done, "duration": heard.duration}
    return {"type": "transcript.text.delta", "delta": delta, **progress}


def done_event(heard: Transcription) -> dict[str, Any]:
    read, written = heard.num_prompt_tokens, heard.num_generated_tokens
    return {
        "type": "transcript.text.done",
        "text": heard.text,
        "usage": {"type": "tokens", "input_tokens": read, "output_tokens": written, "total_tokens": read + written},
        "warnings": heard.warnings,
    }
