"""Linear layers. Convolutions are linear layers over cut-out patches, so they share kernels and adapters."""

import math
from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from omnizoo.kernels import Activation
from omnizoo.layers.weights import LowRankUpdate, MatrixSpec, Weights

_COLOURS = 3


class StackedLinear:
    """Modules that read the same input, run as one product. `outputs` maps each module's name to its width."""

    def __init__(
        self,
        weights: Weights,
        inputs: int | tuple[int, ...],
        outputs: Mapping[str, int],
        *,
        biased: Collection[str] = (),
        quantizable: bool = True,
        sensitive_rows: int = 0,
        has_spikes: bool = False,
    ) -> None:
        """A small matrix whose errors would be magnified, such as a router, should not be `quantizable`.

        When it is rounded, its last `sensitive_rows` get more bits, and with `has_spikes` its inputs are smoothed.
        """
        self.kernels = weights.kernels
        kernel_shape = (inputs,) if isinstance(inputs, int) else inputs
        modules = [(weights / name if name else weights, width, name in biased) for name, width in outputs.items()]
        shapes = tuple((module.name("weight"), (width, *kernel_shape)) for module, width, _ in modules)
        # Pixels are mostly a patch's brightness, beside which its detail would be rounded away.
        quantizable &= len(kernel_shape) < 3 or kernel_shape[0] != _COLOURS
        self.matrix = weights.source.matrix(
            MatrixSpec(shapes=shapes, quantizable=quantizable, sensitive_rows=sensitive_rows, has_spikes=has_spikes)
        )
        self.bias: Tensor | None = None
        self.biases = [module.tensor("bias", width) for module, width, has in modules if has]
        """As they are stored, and so shared with each adapter that does not replace them."""
        if biased:
            zeros = torch.zeros(max(outputs.values()), dtype=self.kernels.dtype, device=self.kernels.device)
            self.bias = torch.cat([m.tensor("bias", width) if has else zeros[:width] for m, width, has in modules])
        self.updates: list[tuple[slice, LowRankUpdate]] = []
        start = 0
        for module, width, _ in modules:
            if update := weights.source.update(module.prefix, width, math.prod(kernel_shape)):
                self.updates.append((slice(start, start + width), update))
            start += width

    def __call__(self, x: Tensor, activation: Activation | None = None, *, residual: Tensor | None = None) -> Tensor:
        """`activation(x @ weight.T + bias) + residual`, for x of `[tokens, inputs]`."""
        if not self.updates:
            return self.kernels.linear(x, self.matrix, self.bias, activation, residual)
        y = self.kernels.linear(x, self.matrix, self.bias)
        self.add_updates_(y, x)
        if activation is not None:
            y = self.kernels.activation(y, activation)
        return y if residual is None else y.add_(residual)

    def add_updates_(self, y: Tensor, x: Tensor) -> None:
        for columns, update in self.updates:
            y[:, columns] += self.kernels.linear(self.kernels.linear(x, update.down), update.up)


class Linear(StackedLinear):
    """One module's `weight` and `bias`. For a convolution, `inputs` is its kernel's shape, channels first."""

    def __init__(self, weights: Weights, inputs: int | tuple[int, ...], outputs: int, *, bias: bool = True) -> None:
        super().__init__(weights, inputs, {"": outputs}, biased=[""] if bias else [])
