"""How much memory this process may still take, and giving it back."""

import ctypes
import gc
import os
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from omnizoo.model.loading.disk_cache import bytes_in_use
from omnizoo.types import InputError

LARGE_BYTES = 32 << 20
"""After freeing this much, `trim_heap` is worth its time."""
# For the kernels' code, which the driver loads as it is needed, and for the holes in PyTorch's allocator.
_HEADROOM_SHARE, _LEAST_HEADROOM = 20, 384 << 20
_IS_GLIBC = platform.libc_ver()[0] == "glibc"
_CGROUP_FILES = (
    ("/sys/fs/cgroup", "memory.max", "anon", "file_mapped"),
    ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss", "total_mapped_file"),
)


def usable_bytes(device: torch.device, share: float) -> int:
    """That share of a GPU, as far as it is free beside headroom, or of what the machine or its container has free."""
    if device.type == "cpu":
        return int(_free_bytes() * share)
    if (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f'PyTorch finds no device {device} here. Pass device="cpu", or to inspect its plan, memory.')
    free, total = torch.cuda.mem_get_info(device)
    return min(max(free - max(free // _HEADROOM_SHARE, _LEAST_HEADROOM), 0), int(total * share))


def _free_bytes() -> int:
    """Weights that other engines have mapped from the disk cache are not free, although the system counts them so."""
    available, held = _figure(Path("/proc/meminfo"), "MemAvailable:"), bytes_in_use()
    if available is None:
        bounds = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    else:
        bounds = [(available << 10) - min(held, (_figure(Path("/proc/meminfo"), "Mapped:") or 0) << 10)]
    for folder, limit_file, *keys in _CGROUP_FILES:
        if (limit := _figure(Path(folder, limit_file), "")) is not None:
            used, mapped = (_figure(Path(folder, "memory.stat"), key) or 0 for key in keys)
            bounds.append(limit - used - min(held, mapped))
    return max(min(bounds), 0)


def _figure(path: Path, key: str) -> int | None:
    try:
        match = re.search(rf"^{key}\s*(\d+)", path.read_text(), re.MULTILINE)
    except OSError:
        return None
    return int(match[1]) if match else None


def give_back_memory(device: torch.device) -> None:
    """Allocators keep what is freed for later use: PyTorch's on a GPU, and glibc's."""
    gc.collect()
    if device.type == "cuda":
        gc.collect()  # an engine that the first has stopped is garbage only now
        torch.cuda.empty_cache()
    trim_heap()


def vacate_gpu(device: torch.device) -> None:
    """Of what earlier engines and models have left there. It costs nothing if they have left nothing."""
    if device.type == "cuda" and (device.index or 0) < torch.cuda.device_count() and torch.cuda.memory_reserved(device):
        give_back_memory(device)


@contextmanager
def gpu_memory_for(purpose: str, remedies: str) -> Iterator[None]:
    """Running out becomes our own error. CUDA, cuBLAS and Triton say so only in their messages."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or re.search("out of memory|_ALLOC_FAILED", str(error)):
            raise InputError(f"The GPU runs out of memory {purpose}. {remedies}") from None
        raise


def trim_heap() -> None:
    """glibc would keep freed blocks resident in each thread's own arena, where no other thread can use them."""
    if _IS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)
