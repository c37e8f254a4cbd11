"""Working with a device: making it current, moving a step's arrays without waiting, and running out of memory."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from omnizoo.types import EngineError

Arrays: TypeAlias = dict[str, NDArray[Any]]
_ALIGNMENT = 16  # Triton compiles a kernel again for a pointer that is aligned differently


def made_current(device: torch.device) -> AbstractContextManager[Any]:
    """Kernels launch on the calling thread's current GPU, wherever their tensors lie."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def upload(arrays: Mapping[str, NDArray[Any]], device: torch.device) -> dict[str, Tensor]:
    """In one copy, which the host does not wait for."""
    if device.type == "cpu":
        return {name: torch.from_numpy(array) for name, array in arrays.items()}
    starts = list(accumulate((-(-array.nbytes // _ALIGNMENT) * _ALIGNMENT for array in arrays.values()), initial=0))
    # PyTorch reuses pinned memory only once the copy from it is done.
    staging = torch.empty(starts[-1], dtype=torch.uint8, pin_memory=True)
    staged = staging.numpy()
    for array, start in zip(arrays.values(), starts, strict=False):
        staged[start : start + array.nbytes] = array.ravel().view(np.uint8)
    placed = staging.to(device, non_blocking=True)
    return {
        name: placed[start : start + array.nbytes].view(getattr(torch, array.dtype.name)).view(array.shape)
        for (name, array), start in zip(arrays.items(), starts, strict=False)
    }


def download(tensors: Mapping[str, Tensor]) -> Callable[[], Arrays]:
    """Starts the copies. What it returns waits for them, and not for work that is queued later."""
    first = next(iter(tensors.values()))
    if first.is_cpu:
        return lambda: {name: tensor.numpy() for name, tensor in tensors.items()}
    copies = {name: tensor.to("cpu", non_blocking=True) for name, tensor in tensors.items()}  # into pinned memory
    done = torch.cuda.current_stream(first.device).record_event()

    def arrays() -> Arrays:
        done.synchronize()
        return {name: copy.numpy() for name, copy in copies.items()}

    return arrays


def out_of_memory(where: str) -> EngineError:
    """Give it no cause: the frames of PyTorch's error would keep their tensors on the GPU."""
    return EngineError(
        f"The GPU ran out of memory in the {where}. Try again, make the request smaller, or start the engine with "
        "a lower gpu_memory_utilization, which leaves more outside the KV cache."
    )
