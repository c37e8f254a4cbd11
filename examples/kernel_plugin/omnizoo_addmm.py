"""A kernel back end as a plugin: `LLM(model, kernels="addmm")`. It replaces two operations and inherits the rest."""

import torch
from torch import Tensor

from omnizoo.plugin import Activation, KernelRequest, Kernels, Matrix, PluginInfo, ReferenceKernels, hookimpl

_SLAB_VALUES = 1 << 20


class AddmmKernels(ReferenceKernels):
    name = "addmm"

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        bias: Tensor | None = None,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """Accumulate straight into the result, with no partial products to join."""
        if matrix.quantization is not None:
            return super().linear(x, matrix, bias, activation, residual)
        y = x.new_zeros(len(x), matrix.num_outputs) if bias is None else bias.repeat(len(x), 1)
        # Weights stay in their stored type, as the memory plan assumes, so they are widened a slab at a time.
        rows = max(1, _SLAB_VALUES // matrix.num_inputs)
        for columns, slab in zip(y.split(rows, dim=1), matrix.data.split(rows), strict=True):
            columns.addmm_(x, slab.to(x.dtype).T)
        if activation is not None:
            y = self.activation(y, activation)
        return y if residual is None else y.add_(residual)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return torch.nn.functional.rms_norm(x, weight.shape, weight, eps)


@hookimpl
def omnizoo_plugin() -> PluginInfo:
    return PluginInfo(contract=(1, 0))


@hookimpl
def omnizoo_kernels(request: KernelRequest) -> Kernels | None:
    return AddmmKernels(request.device, request.dtype) if request.name == AddmmKernels.name else None
