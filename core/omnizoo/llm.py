"""`LLM`: whole batches, from ordinary Python."""

import copy
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from itertools import chain
from types import SimpleNamespace
from typing import Any, Literal, Self

from tqdm import tqdm

from omnizoo.base_llm import BaseLLM
from omnizoo.engine.failures import detached
from omnizoo.engine.request import Request
from omnizoo.fields import refuse_unknown
from omnizoo.frontend import checks_keywords
from omnizoo.media.arrays import is_array
from omnizoo.outputs import LoRARequest, Metric, RequestOutput, Transcription
from omnizoo.prompt.inputs import PromptInput, is_several, is_token_list, read_prompt
from omnizoo.prompt.messages import chat_settings, is_conversation, read_chat
from omnizoo.sampling_params import SamplingParams
from omnizoo.sessions.session import Session
from omnizoo.speech.voices import audio_of
from omnizoo.startup.hf_overrides import ConfigView
from omnizoo.transcription import Order, in_threads, transcribe
from omnizoo.types import Audio, InputError
from omnizoo.work import on_threads

OnError = Literal["raise", "return"]
Progress = bool | Callable[..., Any]


class LLM(BaseLLM):
    """A model and its engine. The keywords are the fields of `EngineArgs`."""

    @checks_keywords
    def generate(
        self,
        prompts: Any,
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: Progress = True,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        priority: int | Sequence[int] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        on_error: OnError = "raise",
    ) -> list[RequestOutput]:
        """Continue one prompt or many, which hold a placeholder for each item. Outputs are in the same order."""
        several = isinstance(prompts, Sequence) and not isinstance(prompts, str | bytes) and not is_token_list(prompts)
        readers = [partial(read_prompt, prompt, mm_processor_kwargs) for prompt in (prompts if several else [prompts])]
        return self._run(readers, sampling_params, lora_request, priority, use_tqdm, on_error)

    @checks_keywords
    def chat(
        self,
        messages: Any,
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: Progress = True,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        chat_template: str | None = None,
        chat_template_content_format: Literal["auto"] = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        *,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool | None = None,
        enable_thinking: bool | None = None,
        reasoning_effort: str | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        media_io_kwargs: Mapping[str, Any] | None = None,
        cache_salt: str | None = None,
        priority: int | Sequence[int] | None = None,
        on_error: OnError = "raise",
        modalities: Sequence[str] | None = None,
    ) -> list[RequestOutput]:
        """Answer one conversation or many. Outputs are in the same order."""
        settings = chat_settings(
            chat_template,
            chat_template_content_format,
            add_generation_prompt,
            continue_final_message,
            tools,
            chat_template_kwargs,
            tool_choice,
            parallel_tool_calls,
            enable_thinking,
            reasoning_effort,
        )
        several = isinstance(messages, list | tuple) and not is_conversation(messages)
        readers = [
            partial(read_chat, one, settings, mm_processor_kwargs, media_io_kwargs, cache_salt)
            for one in (messages if several else [messages])
        ]
        return self._run(readers, sampling_params, lora_request, priority, use_tqdm, on_error, modalities)

    @checks_keywords
    def transcribe(
        self,
        source: Any,
        *,
        language: str | None = None,
        task: Literal["transcribe", "translate"] = "transcribe",
        prompt: str | None = None,
        temperature: float | list[float] | None = None,
        timestamps: bool | None = None,
        seed: int = 0,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        use_tqdm: Progress = True,
        on_error: OnError = "raise",
    ) -> Any:
        """The `Transcription` of a sound or a video of any length, or a list of them for a list."""
        refuse_unknown("value of on_error", [on_error], ["raise", "return"])
        order = Order(
            language=language,
            task=task,
            prompt=prompt,
            temperature=temperature,
            timestamps=timestamps,
            seed=seed,
            lora_request=lora_request,
            priority=priority,
        )
        order.task_for(self._front.config.family, self.abilities)  # a refusal here concerns no one recording
        sources = list(source) if (several := is_several("audio", source)) else [source]
        results = [Transcription()] * len(sources)
        make_bar = use_tqdm if callable(use_tqdm) else partial(tqdm, disable=not use_tqdm, delay=2)
        with make_bar(total=0, desc="Transcribing", unit="s") as bar:
            watch = partial(_note_progress, results, bar, threading.Lock())
            calls = [partial(transcribe, self._front, one, order, partial(watch, i)) for i, one in enumerate(sources)]
            with closing(in_threads(self._front, calls)) as outcomes:
                for index, outcome in outcomes:
                    try:
                        outcome.result()
                    except Exception as error:
                        if on_error == "raise":
                            raise (_naming(index, error) if several else error) from error.__cause__
                        watch(index, Transcription(finished=True, error=detached(error)))
        return results if several else results[0]

    @checks_keywords
    def speak(
        self,
        text: str,
        messages: Any = None,
        temperature: float | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> Audio:
        """Say `text`, in the voice that `messages` ask for. A temperature of 0 is greedy, and None is the authors'."""
        request = self._front.prepare_speech(self._front.next_id(), text, messages, temperature, mm_processor_kwargs)
        return audio_of(self._front.handle().result(request))

    def session(
        self,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        lora_request: LoRARequest | None = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Session:
        """A conversation whose parts are encoded and prefilled as they are appended."""
        return Session(self._front, mm_processor_kwargs, lora_request, chat_template_kwargs)

    def count_tokens(self, prompt_or_messages: Any, mm_processor_kwargs: Mapping[str, Any] | None = None) -> int:
        """The exact length of a prompt or a conversation, from the sizes of its media alone."""
        return self._front.count_tokens(prompt_or_messages, mm_processor_kwargs)

    def encode(
        self,
        multi_modal_data: Mapping[str, Any],
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        lora_request: LoRARequest | None = None,
    ) -> dict[str, Any]:
        """Precomputed embeddings: the same dict, with each kind's media in the form that stands in for them."""
        return self._front.encode(multi_modal_data, mm_processor_kwargs, lora_request)

    @property
    def llm_engine(self) -> Any:
        """Only `model_config`, with `max_model_len`, `hf_config` and `hf_text_config`, for scripts written for vLLM."""
        config = ConfigView(self._front.config.checkpoint.config)
        model_config = SimpleNamespace(
            max_model_len=self.memory_plan.max_model_len,
            hf_config=config,
            hf_text_config=config.get("text_config") or config,
        )
        return SimpleNamespace(model_config=model_config)

    def get_metrics(self) -> list[Metric]:
        return self._front.metrics().result()

    def reset_prefix_cache(self) -> bool:
        self._front.reset_prefix_cache().result()
        return True

    def reset_mm_cache(self) -> None:
        self._front.reset_mm_cache().result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def _run(
        self,
        readers: Sequence[Callable[[], PromptInput]],
        params: Any,
        lora_request: Any,
        priority: Any,
        use_tqdm: Progress,
        on_error: OnError,
        modalities: Any = None,
    ) -> list[RequestOutput]:
        refuse_unknown("value of on_error", [on_error], ["raise", "return"])
        count, front = len(readers), self._front
        columns = {
            "sampling_params": params,
            "lora_request": lora_request,
            "priority": 0 if priority is None else priority,
        }
        rows = zip(readers, *(_one_each(name, value, count) for name, value in columns.items()), strict=True)
        places = {front.next_id(): index for index in range(count)}
        requests: list[Request] = []
        refused: dict[str, RequestOutput] = {}

        @contextmanager
        def refusing(request_id: str) -> Iterator[None]:
            try:
                yield
            except Exception as error:
                if on_error == "raise":
                    raise _naming(places[request_id], error) from error.__cause__
                refused[request_id] = _refused(request_id, error)

        for request_id, (read, *settings) in zip(places, rows, strict=True):
            with refusing(request_id):
                requests.append(front.prepare(request_id, read(), *settings, modalities=modalities, admits=count == 1))
        with_media = [request for request in requests if request.prompt.spans and count > 1]
        calls = [partial(front.admit, request) for request in with_media]
        with on_threads(calls, front.config.sizing.items_at_once // 2, "omnizoo-hash") as outcomes:
            for request, outcome in zip(with_media, outcomes, strict=True):
                with refusing(request.request_id):
                    outcome.result()
        outputs: dict[str, RequestOutput] = {}
        make_bar = use_tqdm if callable(use_tqdm) else partial(tqdm, disable=not use_tqdm or count < 2)
        results = front.handle().results([request for request in requests if request.request_id not in refused])
        with closing(results), make_bar(total=count, desc="Answering", unit="request") as bar:
            for output in chain(refused.values(), results):
                if output.error and on_error == "raise":
                    raise _naming(places[output.request_id], copy.copy(output.error)) from output.error.__cause__
                outputs[output.request_id] = output
                bar.update()
        return [outputs[request_id] for request_id in places]


def _note_progress(results: list[Transcription], bar: Any, lock: Any, index: int, result: Transcription) -> None:
    """In whole seconds of sound. The total grows as recordings are opened."""
    with lock:
        before, results[index] = results[index], result
        bar.total = (bar.total or 0) + round(result.duration) - round(before.duration)
        bar.update(round(result.seconds_done) - round(before.seconds_done))


def _one_each(name: str, value: Any, count: int) -> Sequence[Any]:
    value = value.tolist() if is_array(value) else value
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise InputError(f"{name} has {len(value)} entries for {count} prompts. Give one, or one for each.")
    return value


def _naming(index: int, error: Exception) -> Exception:
    if not isinstance(error, InputError):
        error.__notes__ = [*getattr(error, "__notes__", ()), f"This concerns request {index}."]  # copies share the list
        return error
    return InputError(f"Request {index}: {error}")


def _refused(request_id: str, error: Exception) -> RequestOutput:
    return RequestOutput(
        request_id=request_id, prompt=None, prompt_token_ids=[], outputs=[], finished=True, error=detached(error)
    )
