"""The settings that results depend on, kept beside the output so that a resumed job cannot mix two kinds."""

import hashlib
import json
import os
import reprlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

from omnizoo.batch.records import Assignment, Question, hash_file
from omnizoo.engine_args import EngineArgs
from omnizoo.fields import fields_of
from omnizoo.types import InputError

VERSION = 1
# These decide how fast an answer comes, or whether it is refused, and not what it says.
_FREE_TO_CHANGE = {
    "device",
    "download_dir",
    "enable_lora",
    "enable_prefix_caching",
    "enforce_eager",
    "gpu_memory_utilization",
    "hf_token",
    "kernels",
    "kv_cache_memory_bytes",
    "lora_memory_bytes",
    "max_logprobs",
    "max_num_batched_tokens",
    "max_num_seqs",
    "media_limits",
    "media_memory_bytes",
    "memory",
    "mm_processor_cache_gb",
    "prediction",
    "request_memory_bytes",
    "session_idle_seconds",
    "session_memory_bytes",
    "speculative_config",
    "stall_seconds",
    "state_memory_bytes",
    "tensor_parallel_size",
}


def describe_settings(engine: EngineArgs, sampling: dict[str, Any], assignment: Assignment) -> dict[str, Any]:
    """Defaults are left out, so that a release that adds an option still resumes older jobs."""
    settings = {
        name: getattr(engine, name)
        for name, field in fields_of(EngineArgs).items()
        if "help" in field.metadata and name not in _FREE_TO_CHANGE and getattr(engine, name) != field.default
    }
    for name in ("model", "tokenizer", "hf_config_path", "mmproj"):
        if os.path.exists(path := os.path.expanduser(settings.get(name, ""))):
            settings[name] = os.path.realpath(path)
        elif name == "model" and os.path.isdir(folder := path.rpartition(":")[0]):  # with a GGUF's type
            settings[name] = os.path.realpath(folder) + path.removeprefix(folder)
    if os.path.isfile(path := os.path.expanduser(settings.get("chat_template", ""))):
        settings["chat_template"] = hashlib.sha256(Path(path).read_bytes()).hexdigest()
    settings |= sampling
    if os.path.isdir(path := settings.get("adapter", "")):  # training writes to the same folder again and again
        settings["adapter"] = "-".join(map(hash_file, sorted(Path(path).glob("adapter_*.*"))))
    if assignment:
        settings |= {name: value for name, value in asdict(assignment).items() if value is not None}
        settings.pop("row_prompts", None)  # each is part of its row's fingerprint
    if isinstance(assignment, Question) and assignment.schema is not None:
        settings.pop("max_tokens", None)  # JSON that the limit cuts is an error, so no answer depends on it
    return dict(json.loads(json.dumps(settings, default=asdict)))


def write_settings(settings: dict[str, Any]) -> str:
    return json.dumps({"version": VERSION, "settings": settings}, indent=2) + "\n"


def read_settings(path: Path) -> dict[str, Any]:
    try:
        stored = json.loads(path.read_bytes())
        if stored["version"] > VERSION:
            raise InputError(f"{path} was written by a later release. Upgrade omnizoo, or name a new output.")
        return dict(stored["settings"])
    except InputError:
        raise
    except (ValueError, LookupError, TypeError):
        raise InputError(
            f"The output already exists, and {path}, which says how it was made, is missing or damaged. "
            "Name a new output, or delete this one."
        ) from None


def require_same(stored: dict[str, Any], settings: dict[str, Any], output: Path) -> None:
    def show(values: dict[str, Any], name: str) -> str:
        return reprlib.repr(values[name]) if name in values else "not given"

    changes = [
        f"{name} was {show(stored, name)} and is now {show(settings, name)}"
        for name in sorted((stored.keys() | settings.keys()) - _FREE_TO_CHANGE)
        if stored.get(name, ...) != settings.get(name, ...)
    ]
    if changes:
        raise InputError(
            f"{output} was made with other settings: {'; '.join(changes)}. Use those, or name a new output."
        )
