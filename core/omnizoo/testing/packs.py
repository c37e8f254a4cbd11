"""Packs: a checkpoint, requests, and what a reference made of them. Every later release must open each format."""

import json
import lzma
import os
from collections.abc import Mapping, Sequence
from dataclasses import fields
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from omnizoo.checkpoint import Files
from omnizoo.prompt.messages import is_conversation
from omnizoo.testing.folders import require_empty
from omnizoo.testing.packed_model import pack_model
from omnizoo.testing.sketches import Values
from omnizoo.testing.traces import Case, Trace
from omnizoo.types import KINDS, CheckpointError, InputError

_FORMAT = 2
_REQUIRED = ("token_ids", "top_ids", "top_logprobs")
_OPTIONAL = ("positions", "embeddings", "embedding_sketch", "stream_sketches")
# Pixels are most of a case, and each is close to the one three bytes back.
_FILTERS = ({"id": lzma.FILTER_DELTA, "dist": 3}, {"id": lzma.FILTER_LZMA2})


def record_pack(
    model_folder: str | os.PathLike[str],
    pack_folder: str | os.PathLike[str],
    requests: Sequence[Any],
    *,
    mm_processor_kwargs: Mapping[str, Any] | None = None,
    processor: Any = None,
) -> Path:
    """Run each conversation or prompt through transformers, and keep all that `compare_with_pack` needs.

    The checkpoint goes into the new folder, so use a tiny one. No plugin is involved.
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
            {
                "request": case.request,
                "sample_rate": case.sample_rate,
                "mm_processor_kwargs": case.options,
                "video_metadata": case.video_metadata,
            }
            for case in cases
        ],
    }
    files = {f"case-{n}.safetensors.xz": _packed(case, reference.trace(case)) for n, case in enumerate(cases)}
    files["pack.json"] = json.dumps(index, indent=2).encode()
    pack_model(reference.folder, target / "model")
    for name, content in files.items():
        (target / name).write_bytes(content)
    return target


def read_pack(folder: Path) -> list[tuple[Case, Trace]]:
    if not (folder / "pack.json").is_file():
        raise CheckpointError(f"{folder} has no pack.json. Name a folder that record_pack wrote.")
    index = Files(str(folder), folder).json("pack.json")
    if (version := index.get("format")) not in range(1, _FORMAT + 1):
        raise CheckpointError(f"{folder} has format {version!r}, and 1 to {_FORMAT} are known. Upgrade omnizoo.")
    if not index.get("cases"):
        raise CheckpointError(f"{folder} has no cases. Record it again.")
    try:
        return [_unpacked(entry, _tensors(folder, n, index["format"])) for n, entry in enumerate(index["cases"])]
    except (KeyError, lzma.LZMAError, OSError, SafetensorError, TypeError) as error:
        raise CheckpointError(f"The pack {folder} is damaged ({error!r}). Record it again.") from None


def _packed(case: Case, trace: Trace) -> bytes:
    tensors = {name: tensor.contiguous() for name, tensor in vars(trace).items() if isinstance(tensor, Tensor)}
    for kind, arrays in case.media.items():
        tensors |= {f"{kind}.{number}": torch.tensor(array) for number, array in enumerate(arrays)}
    for kind, values in trace.values.items():
        tensors |= {f"{kind}_values.{name}": torch.as_tensor(part) for name, part in vars(values.thinned()).items()}
    return lzma.compress(save(tensors), filters=_FILTERS)


def _tensors(folder: Path, number: int, version: int) -> dict[str, Tensor]:
    if version == 1:
        return load((folder / f"case-{number}.safetensors").read_bytes())
    return load(lzma.decompress((folder / f"case-{number}.safetensors.xz").read_bytes()))


def _unpacked(entry: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> tuple[Case, Trace]:
    counts = {kind: sum(name.startswith(f"{kind}.") for name in tensors) for kind in KINDS}
    case = Case(
        request=entry["request"],
        media={kind: [tensors[f"{kind}.{n}"].numpy() for n in range(count)] for kind, count in counts.items() if count},
        sample_rate=entry.get("sample_rate"),
        options=entry.get("mm_processor_kwargs") or {},
        video_metadata=entry.get("video_metadata") or [{}] * counts["video"],
    )
    if "embeddings" not in tensors and "embedding_sketch" not in tensors:
        raise KeyError("embeddings")
    stages = {name: tensors[name] for name in (*_REQUIRED, *(name for name in _OPTIONAL if name in tensors))}
    values: dict[str, Values] = {kind: found for kind in KINDS if (found := _values(tensors, f"{kind}_values"))}
    return case, Trace(values=values, **stages)


def _values(tensors: Mapping[str, Tensor], name: str) -> Values | None:
    if f"{name}.shape" not in tensors:
        return Values.of(tensors[name]) if name in tensors else None
    shape, stride, in_order, ascending = (tensors[f"{name}.{field.name}"] for field in fields(Values))
    return Values(shape=tuple(shape.tolist()), stride=int(stride), in_order=in_order, ascending=ascending)
