# mypy: disable-error-code="import-untyped, no-untyped-def"
"""Starting a kernel, on a GPU or in Triton's interpreter.

Triton ships no types, and reads a kernel's annotations as its own, so files with kernels relax those checks of mypy.
"""

import threading
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch import Tensor
from triton.knobs import runtime
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.runtime import driver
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
    """A kernel that is CHAINED may start while the one before it runs, where the GPU allows that: see `take_turn`."""
    if 0 in grid:
        return
    device = first.get_device()
    if not IS_INTERPRETED and device >= 0 and device != torch.cuda.current_device():
        with torch.cuda.device(device):  # Triton uses the thread's current device, wherever the tensors lie
            launch(kernel, grid, first, *arguments, **constants)
        return
    if constants.get("CHAINED"):
        constants["CHAINED"] = constants["launch_pdl"] = _can_chain(device)
    if IS_INTERPRETED:
        with _interpreter_lock, np.errstate(over="ignore"):
            kernel[grid](first, *arguments, **constants)
    else:
        kernel.run(first, *arguments, grid=grid, warmup=False, **constants)


@cache
def _can_chain(current_device: int) -> bool:
    """Programmatic dependent launch came with Hopper."""
    return not IS_INTERPRETED and (target := driver.active.get_current_target()).backend == "cuda" and target.arch >= 90


@jit()
def take_turn(CHAINED: tl.constexpr):
    """Let the next kernel start, and wait for those before this one to end. Until then only weights may be read.

    Every program must come here, since the next kernel waits for this one alone.
    """
    if CHAINED:
        gdc_launch_dependents()
        gdc_wait()


def _interpreted_range(*bounds: Any) -> range:
    # The interpreter's scalars are arrays of one value, which NumPy 2.4 no longer takes for integers.
    return range(*(bound.handle.data.item() if isinstance(bound, tl.tensor) else bound for bound in bounds))


loop = _interpreted_range if IS_INTERPRETED else tl.range
"""`range`, inside a kernel, for bounds that are known only when it runs."""
