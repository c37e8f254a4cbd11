"""Small layers that the towers and the decoder share."""

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from omnizoo.layers import Linear, Weights


class UnitNorm:
    """An RMSNorm without a weight."""

    def __init__(self, weights: Weights, width: int, eps: float) -> None:
        self.kernels, self.eps = weights.kernels, eps
        self.ones = torch.ones(width, dtype=self.kernels.dtype, device=self.kernels.device)

    def __call__(self, x: Tensor) -> Tensor:
        return self.kernels.rms_norm(x, self.ones, self.eps)


class ClippedLinear:
    """A tower's linear layer. In the small models it clamps its input and its output to the ranges of training."""

    def __init__(self, weights: Weights, inputs: int, outputs: int, *, clips: bool) -> None:
        self.linear = Linear(weights / "linear", inputs, outputs, bias=False)
        sides = ("input", "output") if clips else ()
        self.ranges = [(weights.tensor(f"{side}_min"), weights.tensor(f"{side}_max")) for side in sides]

    def __call__(self, x: Tensor) -> Tensor:
        if not self.ranges:
            return self.linear(x)
        return self.linear(x.clamp(*self.ranges[0])).clamp_(*self.ranges[1])


class Embedder:
    """From a tower's output to the decoder's width. The norm is in float32, whose range its input may need."""

    def __init__(self, weights: Weights, width: int, hidden_size: int, eps: float) -> None:
        self.dtype, self.eps = weights.kernels.dtype, eps
        self.projection = Linear(weights / "embedding_projection", width, hidden_size, bias=False)

    def __call__(self, x: Tensor) -> Tensor:
        return self.projection(rms_norm(x.float(), x.shape[1:], eps=self.eps).to(self.dtype))
