# mypy: disable-error-code="import-untyped"
"""Starting a kernel, on a GPU or in Triton's interpreter.

Triton ships no types, and reads a kernel's annotations as its own, so files with kernels relax those checks of mypy.
"""

import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch import Tensor
from triton.knobs import runtime
from triton.runtime.jit import jit as triton_jit

IS_INTERPRETED: bool = runtime.interpret

_interpreter_lock = threading.Lock()  # it keeps the running program's state in globals

if IS_INTERPRETED:
    from triton.runtime.interpreter import interpreter_builder

    # It would test each integer operation for overflow, at several times the cost, and then discard the answer.
    interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)


def jit(*varying: str) -> Callable[[Callable[..., Any]], Any]:
    """Define a kernel. Triton compiles anew for arguments that are 1 or multiples of 16, except the `varying` ones."""
    return lambda function: triton_jit(function, do_not_specialize=varying)


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, /, *arguments: object, **constants: object) -> None:
    if 0 in grid:
        return
    if IS_INTERPRETED:
        with _interpreter_lock, np.errstate(over="ignore"):
            kernel[grid](first, *arguments, **constants)
    else:
        with torch.cuda.device_of(first):  # Triton uses the thread's current device, wherever the tensors lie
            kernel[grid](first, *arguments, **constants)


def _interpreted_range(*bounds: Any) -> range:
    # The interpreter's scalars are arrays of one value, which NumPy 2.4 no longer takes for integers.
    return range(*(bound.handle.data.item() if isinstance(bound, tl.tensor) else bound for bound in bounds))


loop = _interpreted_range if IS_INTERPRETED else tl.range
"""`range`, inside a kernel, for bounds that are known only when it runs."""
