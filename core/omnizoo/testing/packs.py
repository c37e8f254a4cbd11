"""Packs: a checkpoint, requests, and what a reference made of them. Every later release must open format 1."""

import json
import os
import shutil
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save

from omnizoo.checkpoint import Files
from omnizoo.prompt.messages import is_conversation
from omnizoo.testing.folders import SETTINGS_FILES, require_empty
from omnizoo.testing.traces import Case, Trace
from omnizoo.types import CheckpointError, InputError

_FORMAT = 1
_MODEL_FILES = ("config.json", *SETTINGS_FILES, "model*.safetensors*", "pytorch_model*.bin*")
_REQUIRED = ("token_ids", "embeddings", "top_ids", "top_logprobs")
_OPTIONAL = ("positions", "image_values", "audio_values")


def record_pack(
    model_folder: str | os.PathLike[str],
    pack_folder: str | os.PathLike[str],
    requests: Sequence[Any],
    *,
    mm_processor_kwargs: Mapping[str, Any] | None = None,
    processor: Any = None,
) -> Path:
    """Run each conversation or prompt through transformers, and keep all that `compare_with_pack` needs.

    The checkpoint is copied into the new folder, so use a tiny one. No plugin is involved.
    """
    from omnizoo.testing.transformers_trace import Reference

    target = require_empty(pack_folder)
    if not isinstance(requests, list | tuple) or not requests or (is_conversation(requests) and "role" in requests[0]):
        raise InputError("requests must be a list of one or more conversations or prompts.")
    reference = Reference(model_folder, processor)
    cases = [reference.case(request, mm_processor_kwargs) for request in requests]
    index = {
        "format": _FORMAT,
        "reference": f"transformers {metadata.version('transformers')}",
        "cases": [
            {"request": case.request, "sample_rate": case.sample_rate, "mm_processor_kwargs": case.options}
            for case in cases
        ],
    }
    files = {f"case-{number}.safetensors": _packed(case, reference.trace(case)) for number, case in enumerate(cases)}
    files["pack.json"] = json.dumps(index, indent=2).encode()
    (target / "model").mkdir(parents=True)
    for path in (path for pattern in _MODEL_FILES for path in reference.folder.glob(pattern)):
        shutil.copyfile(path, target / "model" / path.name)
    for name, content in files.items():
        (target / name).write_bytes(content)
    return target


def read_pack(folder: Path) -> list[tuple[Case, Trace]]:
    if not (folder / "pack.json").is_file():
        raise CheckpointError(f"{folder} has no pack.json. Name a folder that record_pack wrote.")
    index = Files(str(folder), folder).json("pack.json")
    if (version := index.get("format")) != _FORMAT:
        raise CheckpointError(f"{folder} has format {version!r}, and this omnizoo reads {_FORMAT}. Upgrade omnizoo.")
    if not index.get("cases"):
        raise CheckpointError(f"{folder} has no cases. Record it again.")
    try:
        return [_unpacked(entry, folder / f"case-{number}.safetensors") for number, entry in enumerate(index["cases"])]
    except (KeyError, OSError, SafetensorError, TypeError) as error:
        raise CheckpointError(f"The pack {folder} is damaged ({error!r}). Record it again.") from None


def _packed(case: Case, trace: Trace) -> bytes:
    tensors = {name: tensor.contiguous() for name, tensor in vars(trace).items() if tensor is not None}
    for kind, arrays in case.media.items():
        tensors |= {f"{kind}.{number}": torch.tensor(array) for number, array in enumerate(arrays)}
    return save(tensors)


def _unpacked(entry: Mapping[str, Any], path: Path) -> tuple[Case, Trace]:
    tensors = load_file(path)
    counts = {kind: sum(name.startswith(f"{kind}.") for name in tensors) for kind in ("image", "audio")}
    case = Case(
        request=entry["request"],
        media={kind: [tensors[f"{kind}.{n}"].numpy() for n in range(count)] for kind, count in counts.items() if count},
        sample_rate=entry.get("sample_rate"),
        options=entry.get("mm_processor_kwargs") or {},
    )
    stages = {name: tensors[name] for name in (*_REQUIRED, *(name for name in _OPTIONAL if name in tensors))}
    return case, Trace(**stages)
