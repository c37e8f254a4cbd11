"""What vLLM's scripts ask about the machine."""

import torch

__all__ = ["current_platform"]


class _Platform:
    def is_cpu(self) -> bool:
        return not torch.cuda.is_available()

    def is_rocm(self) -> bool:
        return not self.is_cpu() and torch.version.hip is not None

    def is_cuda(self) -> bool:
        return not self.is_cpu() and not self.is_rocm()


current_platform = _Platform()
