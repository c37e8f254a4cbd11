"""The engine's options: one definition for the keyword arguments, the command's flags and the manual."""

import dataclasses
import numbers
import os
import re
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from omnizoo.fields import Checked, checked, fields_of, option, refuse_unknown, require_mapping, shown
from omnizoo.types import InputError

_StoredFormat = Literal[
    "awq",
    "awq_marlin",
    "auto_awq",
    "gptq",
    "gptq_marlin",
    "auto_gptq",
    "moe_wna16",
    "compressed-tensors",
    "fp8",
    "gguf",
]
DType = Literal["auto", "float32", "float16", "bfloat16"]
_DTYPE_SPELLINGS = {"half": "float16", "float": "float32"}
# These tune vLLM's drafts. Ours adapt by themselves, and no value could change a result.
_ADAPTIVE = ("prompt_lookup_min", "prompt_lookup_max", "disable_by_batch_size", "disable_logprobs", "enforce_eager")
_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([KMGT])(I?B|I)?|B)?\s*", re.IGNORECASE)


class Unset(int):
    """A default that the user did not choose, and that may therefore follow the device."""


def _without_effect(default: Any = None) -> Any:
    """An argument of vLLM's that tunes something this engine does not have. No value could change a result."""
    return dataclasses.field(default=default, metadata={"without_effect": True})


def _only(*values: Any) -> Any:
    """An argument of vLLM's that is accepted at these values, and refused at those that would ask for more."""
    return dataclasses.field(default=values[0], metadata={"only": values})


@dataclass(frozen=True)
class Speculation:
    """`speculative_config`, once read."""

    method: Literal["auto", "ngram", "mtp"] = "auto"
    """Whether a checkpoint's drafting head is used: where that pays, never or always. Lookups always are."""
    num_tokens: int = 15
    """In the longest draft."""
    is_default: bool = False


@dataclass
class EngineArgs(Checked):
    model: str = option("", "A folder, or a name on the Hugging Face hub.")
    _: KW_ONLY
    tokenizer: str | None = option(None, "Take the tokenizer from this folder or hub name.")
    hf_config_path: str | None = option(None, "Take config.json and the other settings of a GGUF from here.")
    mmproj: str | None = option(None, "The file with a GGUF's encoders, instead of the one found beside it.")
    revision: str | None = option(None, "A branch, tag or commit on the hub.")
    tokenizer_revision: str | None = option(None, "The same for the tokenizer.")
    download_dir: str | None = option(None, "Where downloads are kept, instead of the hub's usual cache.")
    hf_token: str | bool | None = option(None, "The token for a gated model, instead of HF_TOKEN or a login.")
    hf_overrides: Any = option(None, "Changes to config.json: a dict, or a function that edits the config.")
    plugin: str | None = option(None, "The plugin to use, where several claim the checkpoint.")
    load_format: Literal["auto", "safetensors", "pt", "gguf", "dummy"] = option("auto", "dummy gives random weights.")
    dtype: DType = option("auto", "Of weights and KV cache. float32 is exact; auto keeps a checkpoint's 16 bits.")
    quantization: Literal["int8", "int4", _StoredFormat] | None = option(
        None, "Round weights as they load: int8 for speed, int4 for the least memory. The rest are never needed."
    )
    device: str = option("auto", "cpu or cuda; auto takes a GPU if there is one.")
    kernels: str = option("auto", "The back end: cpu, triton, reference, or a plugin's.")
    enforce_eager: bool = option(False, "On a GPU, run without CUDA graphs or steps launched ahead: a quicker start.")
    tensor_parallel_size: int = option(1, "Share the model among this many GPUs, or processes on a CPU.", minimum=1)
    seed: int | None = option(0, "Seeds requests that have no seed of their own; None differs from run to run.")
    max_model_len: int | None = option(None, "Most tokens in a prompt and its answer. Default: the model's.", minimum=2)
    max_num_seqs: int = option(
        Unset(64), "Most sequences running at once. A GPU raises the default, up to 1,024.", minimum=1
    )
    max_num_batched_tokens: int = option(
        Unset(512),
        "Most tokens in one step; longer prompts go in chunks. A GPU raises the default, up to 8,192.",
        minimum=1,
    )
    kv_cache_memory_bytes: int | None = option(
        None, "Size of the KV cache, instead of what the plan leaves.", minimum=1
    )
    state_memory_bytes: int | None = option(
        None, "For recurrent layers' states and snapshots. Default: as memory allows.", minimum=1
    )
    memory: float | str | None = option(
        None, "All the memory to plan with, in bytes or as 12GiB. Default: what is free."
    )
    gpu_memory_utilization: float = option(
        0.9, "Without memory, the share to plan with; on a CPU too.", above=0, maximum=1
    )
    enable_prefix_caching: bool = option(True, "Reuse the keys and values of prompts that begin alike.")
    speculative_config: Any = option(
        None, "Draft tokens ahead, with the same answers: true, false or vLLM's dict. Default: on with the cpu kernels."
    )
    mm_processor_cache_gb: float = option(
        0.25, "GiB of encoded media to keep for later requests.", minimum=0, maximum=2**40
    )
    session_memory_bytes: int | None = option(
        None, "For the encoded media of all open sessions. Default: up to 1 GiB of what the plan leaves.", minimum=0
    )
    media_memory_bytes: int | None = option(
        None, "For all the media that are being decoded. Default: from 640 MiB to 4 GiB, as memory allows.", minimum=1
    )
    request_memory_bytes: int | None = option(
        None, "For the bodies and downloads of all requests. Default: from 296 MiB to 4 GiB, likewise.", minimum=1
    )
    lora_memory_bytes: int | None = option(
        None, "For loaded adapters. Default: an eighth of the weights or of what the plan leaves.", minimum=1
    )
    stall_seconds: float = option(1800.0, "A step that takes longer than this fails the engine.", above=0)
    session_idle_seconds: float = option(600.0, "A session that is not used for this long expires.", above=0)
    mm_processor_kwargs: dict[str, Any] | None = option(None, "Processor options for every request.")
    limit_mm_per_prompt: dict[str, Any] | None = option(None, "Most items of each kind in a request, and their size.")
    language_model_only: bool = option(False, "Take text only, and load no encoder.")
    media_io_kwargs: dict[str, Any] | None = option(None, "How each kind of file is decoded, such as a video's fps.")
    media_limits: dict[str, Any] | None = option(None, "Bounds on files' bytes, pixels, duration and decoding time.")
    chat_template: str | None = option(None, "A Jinja template, or its file, instead of the checkpoint's.")
    default_chat_template_kwargs: dict[str, Any] | None = option(None, "Template variables under those of each chat.")
    reasoning_parser: str | None = option(None, "Tell thoughts from answers in this format, by vLLM's name for it.")
    generation_config: Literal["auto", "vllm"] = option("auto", "vllm ignores the checkpoint's sampling defaults.")
    max_logprobs: int = option(20, "Most logprobs that a request may ask for; -1 is no limit.", minimum=-1)
    enable_lora: bool = option(False, "Allow requests to name a LoRA adapter.")
    allowed_local_media_path: str | None = option(None, "The folder whose files the server's clients may name.")
    enable_mm_embeds: bool = option(False, "Let the server read embeddings that `torch.save` wrote.")

    pipeline_parallel_size: Any = _only(1)
    cpu_offload_gb: Any = _only(0)
    kv_cache_dtype: Any = _only("auto")
    runner: Any = _only("auto", "generate")
    task: Any = _only("auto", "generate")
    tokenizer_mode: Any = _only("auto", "hf", "slow")

    trust_remote_code: bool = _without_effect(False)
    disable_log_stats: bool = _without_effect(False)
    disable_custom_all_reduce: bool = _without_effect(False)
    disable_async_output_proc: bool = _without_effect(False)
    disable_chunked_mm_input: bool = _without_effect(False)
    disable_mm_preprocessor_cache: bool = _without_effect(False)
    enable_chunked_prefill: bool | None = _without_effect()
    enable_tower_connector_lora: bool = _without_effect(False)
    interleave_mm_strings: bool = _without_effect(False)
    skip_mm_profiling: bool = _without_effect(False)
    compilation_config: Any = _without_effect()
    distributed_executor_backend: Any = _without_effect()
    max_cpu_loras: int | None = _without_effect()
    max_lora_rank: int | None = _without_effect()
    max_loras: int | None = _without_effect()
    max_seq_len_to_capture: int | None = _without_effect()
    mm_encoder_tp_mode: str | None = _without_effect()
    swap_space: float | None = _without_effect()

    def __post_init__(self) -> None:
        for name in ("model", "tokenizer", "hf_config_path", "mmproj", "download_dir", "chat_template"):
            if isinstance(path := getattr(self, name), os.PathLike):
                setattr(self, name, os.fspath(path))
        for name in ("max_num_seqs", "max_num_batched_tokens", "enable_prefix_caching"):
            if getattr(self, name) is None:  # how vLLM's scripts ask for the default
                setattr(self, name, fields_of(EngineArgs)[name].default)
        dtype = str(self.dtype).removeprefix("torch.")
        self.dtype = _DTYPE_SPELLINGS.get(dtype, dtype)  # type: ignore[assignment]  # checked next
        self.device = str(self.device)
        super().__post_init__()
        if self.memory is not None:
            self.memory = _read_bytes(self.memory)
        _read_speculation(self.speculative_config)
        if not self.model:
            raise InputError("Name a model: a folder, or a name on the Hugging Face hub.")
        for name, field in fields_of(type(self)).items():
            value, only = getattr(self, name), field.metadata.get("only")
            if only and not (isinstance(value, str | numbers.Real) and value in only):
                raise InputError(f"{name}={shown(value)} is not supported. Leave it out, or pass {field.default!r}.")

    @property
    def speculation(self) -> Speculation | None:
        return _read_speculation(self.speculative_config)

    def given_without_effect(self) -> list[str]:
        fields = fields_of(type(self)).values()
        return [f.name for f in fields if "without_effect" in f.metadata and getattr(self, f.name) != f.default]


def _read_speculation(given: Any) -> Speculation | None:
    if given is None or isinstance(given, bool):
        return None if given is False else Speculation(is_default=given is None)
    given = {key: value for key, value in require_mapping("speculative_config", given).items() if value is not None}
    refuse_unknown("key of speculative_config", given, ("method", "model", "num_speculative_tokens", *_ADAPTIVE))
    names = {checked(key, given[key], str).strip("[]") for key in ("method", "model") if key in given}
    methods: Any = {"mtp" if name.endswith("_mtp") else name.removesuffix("_gpu") for name in names} or {"auto"}
    if methods not in ({"auto"}, {"ngram"}, {"mtp"}):
        raise InputError(f'speculative_config takes the method "ngram" or "mtp" and no model, not {shown(given)}.')
    count = checked("num_speculative_tokens", given.get("num_speculative_tokens", Speculation.num_tokens), int)
    if count < 1:
        raise InputError(f"num_speculative_tokens must be at least 1, not {count}. Or pass speculative_config=False.")
    return Speculation(methods.pop(), count)


def _read_bytes(size: float | str) -> int:
    """GB counts in thousands; GiB and a bare G count in 1024s."""
    match = _SIZE.fullmatch(size if isinstance(size, str) else f"{size:f}")
    if match is None or not 1 <= (count := float(match[1]) * _unit(match[2], match[3])) < 2**63:
        raise InputError(f'memory must be a positive number of bytes, or a size such as "12GiB", not {size!r}.')
    return int(count)


def _unit(prefix: str | None, ending: str | None) -> int:
    return int((1000 if ending in ("B", "b") else 1024) ** (" KMGT".index((prefix or " ").upper())))


AsyncEngineArgs = EngineArgs
