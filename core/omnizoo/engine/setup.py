"""All that follows from the engine's options and the checkpoint before any weights are loaded."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from omnizoo.checkpoint import Checkpoint, Files, generation, open_files
from omnizoo.engine.config import apply_overrides
from omnizoo.engine.memory import plan_memory
from omnizoo.engine_args import EngineArgs
from omnizoo.log import logger
from omnizoo.media.settings import MediaSettings
from omnizoo.model.backends import choose_kernels, choose_precision
from omnizoo.model.model import Blueprint, Model, stored_dtype
from omnizoo.plugin.discovery import Plugins
from omnizoo.prompt.builder import PromptBuilder
from omnizoo.prompt.items import ItemReader
from omnizoo.prompt.limits import Limits
from omnizoo.prompt.tokenizer import PromptTokenizer
from omnizoo.sampling_params import SamplingParams
from omnizoo.types import CheckpointError, InputError

_WEIGHT_FILES = {"safetensors": ("model.safetensors",), "pt": ("pytorch_model.bin",)}


class Setup:
    def __init__(self, args: EngineArgs, *, needs_weights: bool = True) -> None:
        """Without `needs_weights`, none are downloaded, and the config stands in for those that are absent."""
        self.args = args
        if idle := args.given_without_effect():
            logger.info("Accepted for vLLM's sake, and without effect here: %s", ", ".join(idle))
        self._plugins = Plugins()
        self.checkpoint = checkpoint = _open_checkpoint(args, needs_weights)
        self.family = family = self._plugins.family(checkpoint, args.plugin)
        self.precision = choose_precision(args, stored_dtype(checkpoint))
        if family.decoder_module is not None:
            self.args = args = _for_own_decoder(args, family.name, on_gpu=self.precision.device.type == "cuda")
        self.limits = Limits(args.limit_mm_per_prompt, family, text_only=args.language_model_only)
        settings = MediaSettings.of_engine(args.media_io_kwargs, args.media_limits)
        self.items = ItemReader(family, args.mm_processor_kwargs or {}, self.limits, settings)
        self._dummy = dummy = args.load_format == "dummy" or not (needs_weights or checkpoint.tensor_shapes)
        self.blueprint = Blueprint(family, checkpoint, dummy=dummy)
        self.worst_cases = {
            m.kind: self.limits.settle(m, self.items.options(m.options, []), settings.limits)
            for m in family.modalities
            if self.limits.declared[m.kind].count != 0
        }
        self.plan, self.sizing = plan_memory(args, self.blueprint, self.precision, self.worst_cases)
        self.limits.keep_within(self.sizing.max_piece_costs, self.plan.max_model_len)

    def load_model(self) -> Model:
        if (args := self.args).tensor_parallel_size > 1:
            from omnizoo.parallel.leader import ParallelModel
            from omnizoo.parallel.messages import Recipe

            recipe = Recipe(
                checkpoint=self.checkpoint,
                plugin=args.plugin,
                dummy=self._dummy,
                kinds=tuple(self.worst_cases),
                kernels=args.kernels,
                precision=self.precision,
                quantization=args.quantization,
                size=args.tensor_parallel_size,
            )
            return ParallelModel(recipe, self.blueprint, self._plugins)
        kernels = choose_kernels(self.args.kernels, self.precision, self._plugins)
        return Model(self.blueprint, self.worst_cases, kernels, self.precision.matrices, self.args.quantization)

    @cached_property
    def tokenizer(self) -> PromptTokenizer:
        family, config = self.family, self.checkpoint.config
        stops: list[str | int] = list(family.stop_tokens)
        for source in (config, config.get("text_config") or {}):
            stops += [] if "eos_token_id" in self._generation_config else _as_list(source.get("eos_token_id"))
        stops += _as_list(self._generation_config.get("eos_token_id"))
        stops += _as_list(family.prompt_format.named_tokens.get("eos_token"))
        stops = [stop for stop in stops if isinstance(stop, str) or 0 <= stop < family.decoder.vocab_size]
        return PromptTokenizer(family.prompt_format, stops, [modality.placeholder for modality in family.modalities])

    @cached_property
    def builder(self) -> PromptBuilder:
        template = _read_template(self.args.chat_template)
        _ = self.family.prompt_format.checkpoint_template  # downloaded now, so that chat works offline later
        return PromptBuilder(self.family, self.tokenizer, self.items, template, self.plan.max_model_len)

    @cached_property
    def default_params(self) -> SamplingParams:
        """What the model's authors would sample with."""
        if self.args.generation_config == "vllm":
            return SamplingParams()
        config = self._generation_config
        if keys := generation.not_applied(config):
            logger.warning(
                "generation_config.json sets %s, which this engine does not apply, so answers may differ from "
                "transformers'. SamplingParams has min_tokens, stop, bad_words and logit_bias.",
                ", ".join(keys),
            )
        try:
            return SamplingParams(**{**generation.sampling_defaults(config), **self.family.sampling})
        except InputError as error:
            raise CheckpointError(
                f'generation_config.json: {error} Mend it, or pass generation_config="vllm".'
            ) from None

    @cached_property
    def _generation_config(self) -> Mapping[str, Any]:
        return self.checkpoint.files.json("generation_config.json")


def _open_checkpoint(args: EngineArgs, needs_weights: bool) -> Checkpoint:
    def opened(name: str, anchor: str, revision: str | None) -> Files:
        return open_files(name, anchor, revision=revision, cache_dir=args.download_dir, token=args.hf_token)

    files = tokenizer_files = opened(args.model, "config.json", args.revision)
    if args.tokenizer not in (None, args.model) or args.tokenizer_revision not in (None, args.revision):
        tokenizer_files = opened(args.tokenizer or args.model, "tokenizer_config.json", args.tokenizer_revision)
    config = apply_overrides(files.json("config.json"), args.hf_overrides)
    _refuse_quantised(files.name, config)
    if files.has("adapter_config.json"):
        logger.warning(
            "%s also holds an adapter (adapter_config.json), which transformers would apply and this engine does not "
            "unless asked. Pass enable_lora=True, and name the same place in a LoRARequest or in --lora-modules.",
            files.name,
        )
    return Checkpoint(
        files,
        config=config,
        tokenizer_files=tokenizer_files,
        weight_files=_WEIGHT_FILES.get(args.load_format) or sum(_WEIGHT_FILES.values(), ()),
        needs_weights=needs_weights and args.load_format != "dummy",
    )


def _for_own_decoder(args: EngineArgs, name: str, *, on_gpu: bool) -> EngineArgs:
    """The core can neither cut a plugin's module into shards, nor know that it is safe to capture."""
    if args.tensor_parallel_size > 1:
        raise InputError(
            f"{name} has a decoder module of its own, which tensor parallelism cannot split. "
            "Pass tensor_parallel_size=1."
        )
    if not on_gpu or args.enforce_eager:
        return args
    logger.info("%s has a decoder module of its own, so it decodes without CUDA graphs.", name)
    return replace(args, enforce_eager=True)


def _refuse_quantised(name: str, config: Mapping[str, Any]) -> None:
    for section in (config, config.get("text_config") or {}):
        if settings := section.get("quantization_config") or section.get("quantization"):
            method = settings.get("quant_method") if isinstance(settings, Mapping) else None
            raise CheckpointError(
                f"{name} is already quantised{f' ({method})' if method else ''}, and such checkpoints cannot be read. "
                'Give the original model, with quantization="int8" or "int4".'
            )


def _read_template(template: str | None) -> str | None:
    if template is None or "{" in template:
        return template
    path = Path(template).expanduser()
    if not path.is_file():
        raise InputError(f"chat_template {template!r} is neither a file nor a Jinja template. Check the path.")
    if not (source := Files(str(path.parent), path.parent).text(path.name)).strip():
        raise InputError(f"The chat_template file {template} is empty. Fill it, or leave the option out.")
    return source


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
