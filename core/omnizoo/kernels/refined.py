"""Two cures for the worst errors of rounding a decoder, which need no calibration data.

Attention averages values over many tokens, so their rounding errors, which all tokens share, do not cancel: they get
twice the bits. And a few inputs of a down projection are thousands of times larger than the rest on some tokens. Their
columns hold its largest weights, and are smoothed: the column is scaled up, and the input down.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from omnizoo.kernels.interface import Activation, Kernels, Matrix, Quantization

FINER: dict[Quantization, Quantization | None] = {"int4": "int8", "int8": None}
_MOST_SPIKES, _SPIKE_OVER_MEDIAN, _SMOOTHING = 4, 5, 4


@dataclass(frozen=True, kw_only=True, eq=False)
class RefinedMatrix(Matrix):
    """Matrices from `pack`, stacked by rows. `data` is that of the first."""

    parts: Sequence[Matrix]
    input_scales: Tensor | None
    """In the kernels' type. They multiply the inputs."""

    def multiply(
        self, kernels: Kernels, x: Tensor, bias: Tensor | None, activation: Activation | None, residual: Tensor | None
    ) -> Tensor:
        x = x if self.input_scales is None else x * self.input_scales
        if len(self.parts) == 1:
            return kernels.linear(x, self.parts[0], bias, activation, residual)
        widths = [part.num_outputs for part in self.parts]
        biases = [None] * len(widths) if bias is None else bias.split(widths)
        y = torch.cat([kernels.linear(x, *each, activation) for each in zip(self.parts, biases, strict=True)], dim=1)
        return y if residual is None else y.add_(residual)


def pack_refined(
    kernels: Kernels, weight: Tensor, quantization: Quantization, finer: Tensor | None, smooths: bool
) -> Matrix:
    """The rows of `finer` follow those of `weight`. A matrix with such rows is not smoothed."""
    scales = None
    if smooths and finer is None and len(spikes := _spikes(weight)):
        scales = weight.new_ones(weight.shape[1]).index_fill_(0, spikes, _SMOOTHING)
        weight = weight * scales
    parts = [kernels.pack(weight, quantization)]
    if finer is not None:
        parts.append(kernels.pack(finer, FINER[quantization]))
    elif scales is None:
        return parts[0]
    return RefinedMatrix(
        data=parts[0].data,
        num_outputs=sum(part.num_outputs for part in parts),
        num_inputs=weight.shape[1],
        quantization=quantization,
        parts=parts,
        input_scales=None if scales is None else scales.reciprocal().to(kernels.device, kernels.dtype),
    )


def _spikes(weight: Tensor) -> Tensor:
    peaks = torch.maximum(weight.amax(0), -weight.amin(0)).float()
    highest, columns = peaks.topk(min(_MOST_SPIKES, len(peaks)))
    return columns[highest > _SPIKE_OVER_MEDIAN * peaks.median()]
