"""Triton kernels, for NVIDIA GPUs. Under TRITON_INTERPRET=1 they run on the CPU, slowly, to be checked."""

from omnizoo.kernels.triton.kernels import TritonKernels

__all__ = ["TritonKernels"]
