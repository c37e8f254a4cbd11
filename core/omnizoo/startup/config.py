"""All that follows from the engine's options and the checkpoint before any weights are loaded."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch

from omnizoo.checkpoint import Checkpoint, Files, open_files
from omnizoo.checkpoint.gguf.checkpoint import GgufCheckpoint
from omnizoo.engine_args import EngineArgs
from omnizoo.kernels import Kernels
from omnizoo.log import logger
from omnizoo.media.settings import MediaSettings
from omnizoo.model.backends import Precision, choose_kernels, choose_precision, is_native
from omnizoo.model.loading.blueprint import Blueprint, stored_dtype
from omnizoo.model.loading.formats import own_quantization
from omnizoo.model.model import Model
from omnizoo.plugin import Family
from omnizoo.plugin.discovery import FoundPlugin, Plugins
from omnizoo.prompt.limits import Limits, WorstCase
from omnizoo.prompt.reader import ItemReader
from omnizoo.startup.budgets import Budgets
from omnizoo.startup.cache_key import disk_cache
from omnizoo.startup.gguf import open_gguf
from omnizoo.startup.hf_overrides import apply_overrides
from omnizoo.startup.machine import vacate_gpu
from omnizoo.startup.memory import MemoryPlan, Sizing
from omnizoo.startup.planner import plan_memory
from omnizoo.startup.quantization import check_quantization
from omnizoo.types import CheckpointError, InputError, Kind

_WEIGHT_FILES = {"safetensors": ("model.safetensors",), "pt": ("pytorch_model.bin",)}


@dataclass(frozen=True, kw_only=True, eq=False)
class EngineConfig:
    args: EngineArgs
    """With the values that were chosen for the device."""
    plugins: Plugins
    checkpoint: Checkpoint
    opened_ns: int
    """The time from which the checkpoint's files were read."""
    plugin: FoundPlugin
    family: Family
    precision: Precision
    blueprint: Blueprint
    worst_cases: Mapping[Kind, WorstCase]
    """For each kind of media that is loaded."""
    limits: Limits
    items: ItemReader
    plan: MemoryPlan
    sizing: Sizing
    budgets: Budgets
    fallback: "EngineConfig | None"
    """The same with the least steps, if these are larger. It serves should they take more memory than was planned."""


def configure(args: EngineArgs, *, needs_weights: bool = True) -> EngineConfig:
    """Without `needs_weights`, none are downloaded, and the config stands in for those that are absent."""
    if idle := args.given_without_effect():
        logger.info("Accepted for vLLM's sake, and without effect here: %s", ", ".join(idle))
    opened_ns = time.time_ns()
    plugins, checkpoint = Plugins(), open_gguf(args, needs_weights) or _open_checkpoint(args, needs_weights)
    check_quantization(args, checkpoint)
    plugin, family = plugins.claim(checkpoint, args.plugin)
    stored = stored_dtype(checkpoint)
    # The F16 and F32 matrices of a GGUF hold the original's values, which thus fit its quicker type.
    may_round = family.runs_in_16_bits or (isinstance(checkpoint, GgufCheckpoint) and stored == torch.bfloat16)
    precision = choose_precision(args, stored, may_round=may_round)
    if family.overflows_float16 and precision.activations == torch.float16:
        raise InputError(f'{family.name} overflows float16 on {precision.device}. Pass dtype="bfloat16" or "float32".')
    if family.decoder_module is not None:
        args = _for_own_decoder(args, family.name, on_gpu=precision.device.type == "cuda")
    if args.speculative_config is None and (family.decoder_module or args.tensor_parallel_size > 2):
        # A module's own arithmetic, and the order in which ranks add up, may depend on a step's other rows.
        args = replace(args, speculative_config=False)
    limits = Limits.read(args.limit_mm_per_prompt, family, text_only=args.language_model_only)
    settings, options = MediaSettings.of_engine(args.media_io_kwargs, args.media_limits), args.mm_processor_kwargs or {}
    unplanned = ItemReader(family, options, limits, settings)
    dummy = args.load_format == "dummy" or not (needs_weights or checkpoint.tensor_shapes)
    blueprint = _blueprint(args, family, checkpoint, precision, dummy=dummy)
    worst_cases = {
        m.kind: WorstCase.of(m, limits.declared[m.kind], unplanned.options(m.options, []), settings.limits)
        for m in family.modalities
        if limits.declared[m.kind].count != 0
    }
    vacate_gpu(precision.device)
    config = None
    for plan, sizing in reversed(plan_memory(args, blueprint, precision, worst_cases)):
        budgets = Budgets(sizing, args)
        limits = replace(
            limits,
            budgets={kind: worst.budget for kind, worst in worst_cases.items() if kind != "audio"},
            max_piece_costs=sizing.max_piece_costs,
            max_model_len=plan.max_model_len,
        )
        config = EngineConfig(
            args=replace(args, max_num_seqs=plan.max_num_seqs, max_num_batched_tokens=plan.max_num_batched_tokens),
            plugins=plugins,
            checkpoint=checkpoint,
            opened_ns=opened_ns,
            plugin=plugin,
            family=family,
            precision=precision,
            blueprint=blueprint,
            worst_cases=worst_cases,
            limits=limits,
            items=ItemReader(family, options, limits, replace(settings, room=budgets.requests)),
            plan=plan,
            sizing=sizing,
            budgets=budgets,
            fallback=config,
        )
    assert config
    return config


def load_model(config: EngineConfig) -> Model:
    args, kinds = config.args, tuple(config.worst_cases)
    if args.tensor_parallel_size > 1:
        from omnizoo.parallel.leader import ParallelModel

        return ParallelModel(args, config.precision, config.blueprint, kinds, config.plugins)
    kernels = choose_kernels(args.kernels, config.precision, config.plugins)
    dtype, quantization = config.precision.matrices, own_quantization(args)
    cache = disk_cache(config.blueprint, config.plugin, kernels, dtype, quantization, config.opened_ns)
    return Model(config.blueprint, kinds, kernels, dtype, quantization, cache=cache)


def longest_draft(config: EngineConfig, kernels: Kernels) -> int:
    """0 without speculation. Only the cpu kernels give a row the same bits in any chunk, so others wait to be asked."""
    speculation = config.args.speculation
    return 0 if speculation is None or (speculation.is_default and kernels.name != "cpu") else speculation.num_tokens


def _blueprint(args: EngineArgs, family: Family, checkpoint: Checkpoint, on: Precision, *, dummy: bool) -> Blueprint:
    """With the drafting head if that is asked for, and otherwise where it is there, fits and may pay."""
    build = partial(Blueprint, family, checkpoint, dummy=dummy)
    method = args.speculation and args.speculation.method
    if method == "mtp":
        if not (blueprint := build(drafts=True)).architecture.drafting_head:
            raise InputError(
                f'speculative_config asks for "mtp", but {checkpoint.files.name} has no drafting head that the '
                f'{family.name} plugin reads. Fine-tunes often lack it. Leave the option out, or ask for "ngram".'
            )
        return blueprint
    if not (family.drafting_head and method == "auto" and is_native(args.kernels, on.device)):
        return build()
    try:
        return build(drafts=True)
    except CheckpointError as error:
        blueprint = build()
        logger.warning("The drafting head is left out, which changes no answer. %s", error)
        return blueprint


def _open_checkpoint(args: EngineArgs, needs_weights: bool) -> Checkpoint:
    def opened(name: str, anchor: str, revision: str | None) -> Files:
        return open_files(name, anchor, revision=revision, cache_dir=args.download_dir, token=args.hf_token)

    files = tokenizer_files = opened(args.model, "config.json", args.revision)
    if args.tokenizer not in (None, args.model) or args.tokenizer_revision not in (None, args.revision):
        tokenizer_files = opened(args.tokenizer or args.model, "tokenizer_config.json", args.tokenizer_revision)
    config = apply_overrides(files.json("config.json"), args.hf_overrides)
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
