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
    def __init__(self, weights: Weights, width: int, eps: float) -> None:
        self.kernels = weights.kernels
        self.weight = weights.tensor("weight", width)
        self.eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return self.kernels.rms_norm(x, self.weight, self.eps)
