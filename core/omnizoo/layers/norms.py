"""Norms over the last axis of `[tokens, width]`."""

from torch import Tensor

from omnizoo.layers.weights import Weights


class LayerNorm:
    def __init__(self, weights: Weights, width: int, eps: float) -> None:
        self.kernels = weights.kernels
        self.weight = weights.tensor("weight", width)
        self.bias = weights.tensor("bias", width)
        self.eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return self.kernels.layer_norm(x, self.weight, self.bias, self.eps)


class RMSNorm:
    def __init__(self, weights: Weights, width: int, eps: float, *, offset: float = 0.0) -> None:
        """It multiplies by `offset + weight`."""
        self.kernels = weights.kernels
        self.weight = weights.tensor("weight", width)
        if offset:
            self.weight = self.weight + offset
        self.eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return self.kernels.rms_norm(x, self.weight, self.eps)
