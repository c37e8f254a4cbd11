"""Which models the disk cache serves, and under which key."""

import math
import os
import re
import time
from importlib.metadata import version
from pathlib import Path

import torch

from omnizoo.checkpoint.gguf.checkpoint import GgufCheckpoint
from omnizoo.kernels import Kernels, Quantization
from omnizoo.kernels.cpu import CpuKernels
from omnizoo.model.loading.blueprint import Blueprint
from omnizoo.model.loading.disk_cache import DiskCache, allowed_bytes, digest
from omnizoo.plugin.discovery import FoundPlugin

_LEAST_VALUES = 400_000_000  # a smaller model is rounded in a second or so
_SAMPLES, _SAMPLE_BYTES = 16, 4096
_CORE = Path(__file__).parents[1]
_CORE_CODE = ("checkpoint/**/*.py", "model/loading/*.py", "kernels/*.py", "kernels/cpu/*.py")
_IMPORTED_NS = time.time_ns()


def disk_cache(
    blueprint: Blueprint,
    plugin: FoundPlugin,
    kernels: Kernels,
    dtype: torch.dtype | None,
    quantization: Quantization | None,
    opened_ns: int,
) -> DiskCache | None:
    """For a large quantised model on the cpu kernels, whose files were not opened before `opened_ns`."""
    family, checkpoint = blueprint.family, blueprint.checkpoint
    if type(kernels) is not CpuKernels or blueprint.is_dummy or not (quantization or checkpoint.tensors.schemes):
        return None
    if sum(map(math.prod, blueprint.shapes.values())) < _LEAST_VALUES or not allowed_bytes():
        return None
    weights = checkpoint.tensors.paths
    code = [
        path for pattern in (*_CORE_CODE, f"kernels/cpu/{kernels.instruction_set}.*") for path in _CORE.glob(pattern)
    ]
    code = sorted(code) + _modules_of(plugin)
    # Had a file changed since it was first read, the key would tell of its new content, and the matrices of its old.
    if not (_are_older(weights, opened_ns) and _are_older(code, _IMPORTED_NS)):
        return None
    identities = list(map(_identity, weights))
    settings = (
        *(identities, checkpoint.config, dtype, quantization, torch.__version__),
        *(kernels.instruction_set, kernels.is_approximate, kernels.rounds_inputs),
        *(plugin.name, plugin.origin, family.aliases, family.decoder.names, blueprint.ties),
        re.sub(r" at 0x\w+", "", repr(family.gguf)),
        (version("gguf"), _places(checkpoint)) if isinstance(checkpoint, GgufCheckpoint) else None,
    )
    key = digest([repr(settings).encode(), *map(Path.read_bytes, code)])
    return DiskCache(key, lambda: list(map(_identity, weights)) == identities)


def _places(checkpoint: GgufCheckpoint) -> list[object]:
    """A GGUF is read by its header as it was. A link may since lead to another file, and change no time in doing so."""
    entries = checkpoint.gguf.entries | checkpoint.gguf.mmproj_entries
    return [(name, entry.offset, int(entry.type), entry.shape) for name, entry in entries.items()]


def _modules_of(plugin: FoundPlugin) -> list[Path]:
    """One that is being edited keeps its version."""
    if plugin.path is None or not plugin.path.is_file():
        return []
    return sorted(plugin.path.parent.rglob("*.py")) if plugin.path.stem == "__init__" else [plugin.path]


def _are_older(paths: list[Path], time_ns: int) -> bool:
    return all(path.exists() and path.stat().st_ctime_ns < time_ns for path in paths)


def _identity(path: Path) -> tuple[object, ...]:
    """No program can set back `ctime`. The samples are for file systems whose times are coarse or made up."""
    stat = path.stat()
    with path.open("rb") as file:
        samples = digest(os.pread(file.fileno(), _SAMPLE_BYTES, stat.st_size * i // _SAMPLES) for i in range(_SAMPLES))
    return path.resolve(), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, samples
