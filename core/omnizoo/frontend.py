"""What `LLM` and `AsyncLLM` share: starting an engine, and turning what users pass into its requests."""

import inspect
import itertools
import os
import re
import threading
import time
import weakref
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, ParamSpec, Self, TypeVar

import torch
from torch import Tensor

from omnizoo.checkpoint import Files, open_files
from omnizoo.engine.encode_requests import EncodeRequest
from omnizoo.engine.failures import detached
from omnizoo.engine.handle import RequestHandle
from omnizoo.engine.lookup import spelt
from omnizoo.engine.request import Request
from omnizoo.engine.thread import EngineThread
from omnizoo.engine_args import EngineArgs
from omnizoo.fields import checked, fields_of, refuse_unknown, require_mapping
from omnizoo.log import logger
from omnizoo.media.decoders.worker import allow_workers
from omnizoo.model.device import made_current
from omnizoo.model.model import Model, Variant
from omnizoo.outputs import Abilities, LoRARequest, Metric, RequestMetrics, RequestOutput
from omnizoo.plugin import Embedded, Features
from omnizoo.prompt.builder import Prompt
from omnizoo.prompt.inputs import ChatSettings, PromptInput, read_media
from omnizoo.prompt.items import MediaItem
from omnizoo.prompt.messages import read_chat, read_prompt_or_chat
from omnizoo.prompt.tokenizer import without_marks
from omnizoo.prompt.tools import ToolSettings
from omnizoo.sampling.completion import Completion
from omnizoo.sampling.detokenizer import Detokenizer
from omnizoo.sampling.reasoning import Thoughts, ThoughtTags
from omnizoo.sampling.repetition import loop_detector
from omnizoo.sampling.structured.constraint import Constraint
from omnizoo.sampling_params import RequestOutputKind, SamplingParams
from omnizoo.speech.voices import Voices, check_script, wants_audio
from omnizoo.startup.abilities import abilities_of
from omnizoo.startup.config import EngineConfig, configure, load_model, longest_draft
from omnizoo.startup.machine import give_back_memory, gpu_memory_for, vacate_gpu
from omnizoo.startup.profile_run import profile_run
from omnizoo.startup.prompting import default_params, prompt_builder
from omnizoo.startup.threads import settle_thread_count
from omnizoo.types import CheckpointError, InputError
from omnizoo.work import current_work

if TYPE_CHECKING:
    from omnizoo.sampling.structured.compiler import Compiler

P = ParamSpec("P")
T = TypeVar("T")
_MOST_PREDICTED_CHARACTERS = 1 << 18
_REMEDIES = (
    "It has less free than was planned with, as when another process has taken some. Free that, or lower memory or "
    "gpu_memory_utilization; enforce_eager=True and quantization also save some."
)


class Frontend:
    """Its methods may be called from any thread."""

    def __init__(self, args: EngineArgs) -> None:
        settle_thread_count()
        config = configure(args)
        self.builder, self.default_params = prompt_builder(config), default_params(config)
        form = self.builder.reasoning_format
        self._thought_tags = ThoughtTags(form, self.builder.tokenizer) if form else None
        try:
            self._start(config)
        except BaseException as error:
            if config.precision.device.type == "cuda":
                detached(error)  # its frames would keep the card full for as long as anybody keeps the error
                give_back_memory(config.precision.device)
            raise
        config, model = self.config, self.model
        self.abilities: Abilities = abilities_of(config)
        self._voices = Voices(config, self.builder.tokenizer, model.kernels, self.thread)
        self._stop = weakref.finalize(self, _stop, self.thread, self._voices, model.kernels.device)
        self._numbers = itertools.count()
        self._hub_adapters: dict[str, Files] = {}
        self._compiler: Compiler | None = None
        self._compiler_lock = threading.Lock()
        logger.info("%s on the %s kernels\n%s", config.family.name, self.model.kernels.name, config.plan)

    def _start(self, planned: EngineConfig) -> None:
        with gpu_memory_for("as the weights load", _REMEDIES):
            self.model = model = load_model(planned)
        try:
            with made_current(device := model.kernels.device):
                self.config = config = _confirmed(planned, model) if device.type == "cuda" else planned
                if (config.items, config.plan.max_model_len) != (planned.items, planned.plan.max_model_len):
                    self.builder = prompt_builder(config)
                model.kernels.release_threads()
                allow_workers(config.sizing.items_at_once // 4)
                with gpu_memory_for("for the KV cache and CUDA graphs", _REMEDIES):
                    self.thread = EngineThread(config, model, self.builder.tokenizer)
        except BaseException:
            model.close()
            raise

    def shutdown(self) -> None:
        if self._stop.alive:
            self._stop()
            if self.model.kernels.device.type == "cpu":
                give_back_memory(self.model.kernels.device)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    @property
    def errored(self) -> bool:
        """Whether the engine has stopped, so that every request fails."""
        return self.thread.stopped is not None or self.model.is_lost

    def handle(self) -> RequestHandle:
        return RequestHandle(self.thread)

    def run(self, given: PromptInput, params: SamplingParams) -> RequestOutput:
        """One request's last output. Raises if it fails."""
        return self.handle().result(self.prepare(self.next_id(), given, params))

    def stream(self, given: PromptInput, *settings: Any, modalities: Any = None) -> AsyncGenerator[RequestOutput, None]:
        """One request's outputs as they come. The arguments are those of `prepare`."""
        return self.handle().stream(partial(self.prepare, self.next_id(), given, *settings, modalities=modalities))

    def metrics(self) -> Future[list[Metric]]:
        return self.thread.post(lambda engine: [Metric(f"vllm:{name}", n) for name, n in engine.metrics().items()])

    def reset_prefix_cache(self) -> Future[None]:
        return self.thread.post(lambda engine: engine.forget_prefixes())

    def reset_mm_cache(self) -> Future[None]:
        return self.thread.post(lambda engine: engine.forget_media())

    def next_id(self) -> str:
        return str(next(self._numbers))

    def prepare(
        self,
        request_id: str,
        given: PromptInput,
        params: Any,
        lora_request: Any = None,
        priority: Any = 0,
        *,
        modalities: Any = None,
        admits: bool = True,
    ) -> Request:
        """Check all that can be known without decoding any media. Unless it `admits` them, `admit` must follow."""
        self.thread.require_running()
        arrival_time, current_work().priority = time.time(), checked("priority", priority, int)
        prompt = self.builder.build(self.with_voice(given, modalities), self.config.plan.max_model_len - 1)
        request = self.request_for(
            request_id,
            prompt,
            params,
            lora_request,
            priority,
            tools=given.chat.tools,
            modalities=modalities,
            admits=admits,
        )
        request.metrics.arrival_time = arrival_time
        return request

    def with_voice(self, given: PromptInput, modalities: Any) -> PromptInput:
        """The prompt of a spoken answer also says which voice to use."""
        return self._voices.with_header(given) if wants_audio(modalities) else given

    def prepare_speech(
        self, request_id: str, text: Any, messages: Any, temperature: Any, mm_processor_kwargs: Mapping[str, Any] | None
    ) -> Request:
        """The conversation is run only for the voice that it gives."""
        check_script(text, temperature)
        messages = [{"role": "user", "content": "Please read the text aloud."}] if messages is None else messages
        given = self._voices.with_header(read_chat(messages, ChatSettings(), mm_processor_kwargs))
        params = SamplingParams(temperature=0, max_tokens=1, output_kind=RequestOutputKind.FINAL_ONLY)
        request = self.prepare(request_id, given, params)
        self._voices.attach(request, text, temperature)
        return request

    def request_for(
        self,
        request_id: str,
        prompt: Prompt,
        params: Any,
        lora_request: Any = None,
        priority: Any = 0,
        *,
        tools: ToolSettings | None = None,
        modalities: Any = None,
        admits: bool = True,
    ) -> Request:
        """For a prompt that is already built, and shorter than `max_model_len`."""
        metrics, tokenizer = RequestMetrics(arrival_time=time.time()), self.builder.tokenizer
        params = self._checked_params(params)
        priority = checked("priority", priority, int)
        variant, max_model_len = self.variant(lora_request), self.config.plan.max_model_len
        constraints, warnings = self._constraints(params, tools, prompt)
        if lora_request:
            self.model.kernels.release_threads()  # loading it computes on this thread
        writers: Sequence[Constraint | Detokenizer] = constraints or [
            Detokenizer(tokenizer, prompt, params.skip_special_tokens) for _ in range(params.n)
        ]
        if params.thinking_token_budget is not None and prompt.thinking is None:
            cause = "only chat tells thoughts apart" if self._thought_tags else "this model has no format for thoughts"
            warnings.append(f"thinking_token_budget has no effect: {cause}.")
        room = max_model_len - len(prompt.token_ids)
        hidden = tokenizer.hidden if params.stop and params.skip_special_tokens else {}
        named = {token: text for token, text in hidden.items() if any(text in stop for stop in params.stop or ())}
        words = [space + word.lstrip() for word in params.bad_words or () for space in ("", " ")]
        bad_words = [ids for word in words if (ids := tokenizer.encode(word))]
        think, rule = partial(self._thoughts, prompt, params), self.config.family.logit_rule
        loops = partial(loop_detector, params, self.config.family.document_format, tokenizer)
        request = Request(
            request_id=request_id,
            prompt=prompt,
            params=params,
            completions=[
                Completion(i, params, writer, tokenizer.stop_ids, named, bad_words, room, think(writer), rule, loops())
                for i, writer in enumerate(writers)
            ],
            variant=variant,
            lora_request=lora_request,
            priority=priority,
            metrics=metrics,
            warnings=[*variant.warnings, *warnings],
            expected_tokens=self._expected_tokens(prompt, params),
        )
        if admits:
            self.admit(request)
        if wants_audio(modalities):
            self._voices.attach(request)
        return request

    def admit(self, request: Request) -> None:
        """Hash its media, which for a picture in memory takes longer than all the rest."""
        current_work().priority = request.priority
        items = [*dict.fromkeys(span.item for span in request.prompt.spans)]
        self.config.budgets.admit(items)
        if any(item.features for item in items):
            self.model.kernels.release_threads()  # reading those computes on this thread

    @contextmanager
    def encoding(self, items: Sequence[MediaItem], variant: Variant) -> Iterator[list[Future[Tensor]]]:
        """Each item's rows, with no prompt round them. Leaving withdraws the work that is not yet done."""
        requests = [EncodeRequest(item, variant, call=items) for item in items]
        self.config.budgets.admit(items)
        try:
            self.thread.post(lambda engine: engine.encode_requests.add(requests))
            yield [request.result for request in requests]
        finally:
            for request in requests:
                request.result.cancel()

    def adapter_name(self, lora_request: Any) -> str:
        """All that can be checked without reading anything."""
        if not isinstance(lora_request, LoRARequest):
            raise InputError(f"lora_request must be a LoRARequest, not {type(lora_request).__name__}.")
        if not isinstance(path := lora_request.lora_path, str | os.PathLike):
            raise InputError(f"lora_path must be a folder or a name on the hub, not {path!r}.")
        if not self.config.args.enable_lora:
            raise InputError("This request names an adapter. Start the engine with enable_lora=True.")
        return os.fspath(path)

    def variant(self, lora_request: Any) -> Variant:
        """It may download and load an adapter, so keep it off an event loop."""
        self.thread.require_running()
        if lora_request is None:
            return self.model.base
        name = self.adapter_name(lora_request)
        try:
            with made_current(self.model.kernels.device):
                return self.model.adapted(self._open_adapter(name), self.config.budgets.adapters)
        except (CheckpointError, re.error, OSError) as error:
            raise InputError(f"The adapter {name} cannot be loaded. {error}") from None

    def _open_adapter(self, name: str) -> Files:
        """The hub is asked once about each name, so every request gets the same commit."""
        if name in self._hub_adapters:
            return self._hub_adapters[name]
        args = self.config.args
        files = open_files(name, "adapter_config.json", cache_dir=args.download_dir, token=args.hf_token)
        return files if os.path.isdir(os.path.expanduser(name)) else self._hub_adapters.setdefault(name, files)

    def count_tokens(self, prompt_or_messages: Any, mm_processor_kwargs: Mapping[str, Any] | None) -> int:
        return len(self.builder.build(read_prompt_or_chat(prompt_or_messages, mm_processor_kwargs)).token_ids)

    def encode(self, multi_modal_data: Any, mm_processor_kwargs: Any, lora_request: Any = None) -> dict[str, Any]:
        layers = [require_mapping("mm_processor_kwargs", mm_processor_kwargs)]
        variant = self.variant(lora_request)
        items = self.builder.items_alone(PromptInput(media=read_media(multi_modal_data), option_layers=layers))
        for warning in dict.fromkeys(warning for item in items for warning in item.warnings):
            logger.warning("encode: %s", warning)
        by_kind: dict[Any, list[Embedded]] = {}
        with self.encoding(items, variant) as futures:
            for item, rows in zip(items, futures, strict=True):
                features = Features(rows=rows.result().to("cpu", copy=True))
                by_kind.setdefault(item.modality.kind, []).append(Embedded(layout=item.layout, features=features))
        return {kind: self.builder.items.modalities[kind].to_embeddings(items) for kind, items in by_kind.items()}

    def _expected_tokens(self, prompt: Prompt, params: SamplingParams) -> str:
        """Of the prediction and the pages' own text. An answer breaks its lines elsewhere than a page does."""
        if params.max_tokens == 1 or not longest_draft(self.config, self.model.kernels):
            return ""
        text = str(params.prediction or "")[:_MOST_PREDICTED_CHARACTERS] + " ".join(prompt.text_layer().split())
        return spelt(self.builder.tokenizer.encode(without_marks(text))) if text else ""

    def _thoughts(self, prompt: Prompt, params: SamplingParams, writer: Constraint | Detokenizer) -> Thoughts | None:
        if not (self._thought_tags and prompt.thinking) or prompt.thinking.opening == "past":
            return None
        return Thoughts(
            self._thought_tags,
            Detokenizer(self.builder.tokenizer, prompt, params.skip_special_tokens),
            is_open=prompt.thinking.opening == "written",
            budget=0 if prompt.thinking.is_unwanted else params.thinking_token_budget,
            before_grammar=isinstance(writer, Constraint) and not writer.in_free_text,
        )

    def _constraints(
        self, params: SamplingParams, tools: ToolSettings | None, prompt: Prompt
    ) -> tuple[list[Constraint], list[str]]:
        """One for each answer, or none where the answers are free, and warnings."""
        tools = tools if tools and tools.choice != "none" else None
        if not (tools or params.structure):
            return [], []
        with self._compiler_lock:
            if self._compiler is None:
                from omnizoo.sampling.structured.compiler import Compiler

                self._compiler = Compiler(self.config.family, self.builder.tokenizer)
        return self._compiler.constraints(params, tools, prompt.prefill, prompt.answer_lead)

    def _checked_params(self, params: Any) -> SamplingParams:
        if params is None:
            return self.default_params.clone()
        if not isinstance(params, SamplingParams):
            raise InputError(f"sampling_params must be a SamplingParams, not {type(params).__name__}.")
        vocab_size, most = self.config.family.decoder.vocab_size, self.config.args.max_logprobs
        own: SamplingParams = params.clone()
        for name in ("stop_token_ids", "allowed_token_ids", "logit_bias"):
            for token in getattr(own, name) or ():
                if not 0 <= token < vocab_size:
                    raise InputError(
                        f"{name} has the token id {token}, but this model's run from 0 to {vocab_size - 1}."
                    )
        for name in ("logprobs", "prompt_logprobs"):
            if (count := getattr(own, name)) and most >= 0 and not 0 <= count <= most:
                raise InputError(f"{name} is {count}, but at most {most} are allowed. Raise max_logprobs.")
        return own


def _confirmed(config: EngineConfig, model: Model) -> EngineConfig:
    """With the plan that a profile run gives. Steps that nobody asked for yield if they do not fit."""
    try:
        return replace(config, plan=profile_run(config, model))
    except InputError:
        if not config.fallback:
            raise
    give_back_memory(model.kernels.device)
    return _confirmed(config.fallback, model)


def _stop(thread: EngineThread, voices: Voices, device: torch.device) -> None:
    """Also when the last reference goes. Other processes get a GPU's memory only once PyTorch has given it back."""
    thread.stop()
    voices.close()
    vacate_gpu(device)


def checks_keywords(method: Callable[P, T]) -> Callable[P, T]:
    """Answer an unknown keyword with a suggestion, where Python would only refuse it."""
    valid = set(inspect.signature(method).parameters) - {"self"}

    @wraps(method)
    def wrapper(*arguments: P.args, **keywords: P.kwargs) -> T:
        if misplaced := sorted(keywords.keys() & fields_of(SamplingParams).keys() - valid):
            raise InputError(f"{misplaced[0]} belongs in the sampling parameters: SamplingParams({misplaced[0]}=...).")
        refuse_unknown(f"argument of {method.__name__}", keywords, valid)
        return method(*arguments, **keywords)

    return wrapper
