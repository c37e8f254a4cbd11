"""Choosing the device, the precision and the kernel back end."""

import os
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec

import torch

from omnizoo.engine_args import EngineArgs
from omnizoo.fields import unknown_name
from omnizoo.kernels import Kernels
from omnizoo.kernels.reference import ReferenceKernels
from omnizoo.log import logger
from omnizoo.model.loading.formats import own_quantization
from omnizoo.plugin import KernelRequest
from omnizoo.plugin.discovery import Plugins
from omnizoo.types import InputError


@dataclass(frozen=True, kw_only=True)
class Precision:
    device: torch.device
    activations: torch.dtype
    kv_cache: torch.dtype
    matrices: torch.dtype | None
    """None keeps them as stored, which is exact."""
    is_approximate: bool = False
    """Whether the native kernels may use the CPU's BF16 dot products."""
    rounds_inputs: bool = False
    """Whether they may multiply a checkpoint's integers by inputs that are rounded to 8 bits."""
    rounds_attention: bool = False
    """Whether an encoder's attention may run in 8 bits."""


def choose_precision(args: EngineArgs, stored: torch.dtype, *, may_round: bool = False) -> Precision:
    """With `may_round`, "auto" is not bound to the stored type."""
    name = args.device if args.device != "auto" else "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = name.partition(":")
    if kind not in ("cpu", "cuda") or (index and not index.isdigit()):
        raise unknown_name("device", name, ["auto", "cpu", "cuda"])
    if name == "cuda" and torch.cuda.is_available():  # each thread has a current GPU of its own
        name = f"cuda:{torch.cuda.current_device()}"
    rounded = _fastest_half(args.kernels, torch.device(name), stored) if may_round and args.dtype == "auto" else None
    stored = rounded or stored
    automatic = torch.float32 if kind == "cpu" else stored
    dtype: torch.dtype = automatic if args.dtype == "auto" else getattr(torch, args.dtype)
    # A checkpoint's 16 bits carry over to the cache. Float16 rounds keys and values eight times finer than bfloat16.
    is_narrow = own_quantization(args) is not None or stored != torch.float32
    halves_cache = args.dtype == "auto" and is_narrow and is_native(args.kernels, torch.device(name))
    arithmetic = stored if args.dtype == "auto" else dtype
    return Precision(
        device=torch.device(name),
        activations=torch.float32 if kind == "cpu" else dtype,
        kv_cache=torch.float16 if halves_cache else dtype,
        matrices=rounded if dtype == torch.float32 else dtype,
        is_approximate=own_quantization(args) is not None or arithmetic == torch.bfloat16,
        rounds_inputs=args.dtype != "float32",
        rounds_attention=own_quantization(args) is not None,
    )


def _fastest_half(kernels: str, device: torch.device, stored: torch.dtype) -> torch.dtype | None:
    """None where 16 bits would be slower."""
    if is_native(kernels, device):
        from omnizoo.kernels.cpu import CpuKernels

        if CpuKernels().instruction_set == "avx512_bf16":
            return torch.bfloat16
    elif device.type == "cpu":
        return None
    return torch.float16 if stored == torch.float32 else stored


def is_native(name: str, device: torch.device) -> bool:
    """Whether this choice of kernels means the native CPU back end."""
    if name not in ("auto", "cpu") or device.type != "cpu":
        return False
    from omnizoo.kernels import cpu

    return bool(cpu.available_instruction_sets())


def choose_kernels(name: str, precision: Precision, plugins: Plugins) -> Kernels:
    device = precision.device
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f'PyTorch finds no device {device} here. Pass device="cpu".')
    if name == "cpu" and device.type != "cpu":
        raise InputError(f'kernels="cpu" cannot run on {device}. Pass device="cpu", or leave kernels out.')
    if name in ("auto", "cpu") and device.type == "cpu":
        from omnizoo.kernels import cpu

        if cpu.available_instruction_sets():
            return cpu.CpuKernels(precision.is_approximate, precision.rounds_inputs, precision.rounds_attention)
        if name == "cpu":
            raise InputError("The native kernels were not built. Install a C++ compiler, then reinstall omnizoo.")
        _report_missing_build()
    if name == "triton" or (name == "auto" and device.type == "cuda"):
        if find_spec("triton"):
            return _triton_kernels(precision)
        remedy = "In a clone of omnizoo: pip install '.[gpu]'"
        if name == "triton":
            raise InputError(f'kernels="triton" needs Triton. {remedy}')
        logger.warning("Triton is missing, so the slower `reference` back end is in use. %s", remedy)
    if name in ("auto", "reference"):
        return ReferenceKernels(device, precision.activations)
    kernels = plugins.kernels(KernelRequest(name=name, device=device, dtype=precision.activations))
    if kernels is None:
        raise unknown_name("kernel back end", name, ["auto", "cpu", "triton", "reference"])
    return kernels


def _triton_kernels(precision: Precision) -> Kernels:
    if precision.device.type == "cpu" and os.environ.get("TRITON_INTERPRET", "").lower() not in ("1", "true", "on"):
        raise InputError(
            'kernels="triton" needs a GPU. Leave kernels out, or set TRITON_INTERPRET=1 to check it slowly on a CPU.'
        )
    from omnizoo.kernels.triton import TritonKernels

    return TritonKernels(precision.device, precision.activations)


@cache
def _report_missing_build() -> None:
    logger.warning(
        "The native kernels were not built, so the slower `reference` back end is in use. "
        "Install a C++ compiler, then reinstall omnizoo."
    )
