"""The native CPU back end: C++ compiled once per instruction set. See docs/kernels.md."""

from omnizoo.kernels.cpu.kernels import CpuKernels
from omnizoo.kernels.cpu.native import available_instruction_sets

__all__ = ["CpuKernels", "available_instruction_sets"]
