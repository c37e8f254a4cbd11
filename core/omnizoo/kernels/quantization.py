"""The arithmetic of quantised products, in plain PyTorch. Native code rounds to the very same integers.

Weights and activations are both multiplied by a block-diagonal Hadamard matrix. That leaves their product unchanged
and spreads outliers, so that one scale serves a whole row. An int4 weight is a level from -8 to 7 times its group's
whole-numbered step, which makes it an int8 weight that is stored in fewer bits.
"""

import math
from typing import get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from omnizoo.kernels.interface import Quantization

ROTATION_BLOCK = 64
INT4_GROUP = 16
_MAX_STEP = 15


def packed_bytes(outputs: int, inputs: int, dtype: torch.dtype, quantization: Quantization | None = None) -> int:
    """The memory that `Kernels.pack` keeps for a matrix, apart from a back end's padding."""
    if quantization is None:
        return outputs * inputs * dtype.itemsize
    check_quantization(quantization)
    padded = inputs + -inputs % ROTATION_BLOCK
    values = padded if quantization == "int8" else padded // 2 + padded // INT4_GROUP
    return outputs * (values + torch.float32.itemsize)


def check_quantization(quantization: Quantization) -> None:
    if quantization not in get_args(Quantization):
        raise ValueError(f"unknown quantization {quantization!r}; choose from {', '.join(get_args(Quantization))}")


def rotated(x: Tensor) -> Tensor:
    """Float32 rows, padded to whole blocks, times the orthonormal Hadamard matrix, which is its own inverse."""
    x = F.pad(x.float(), (0, -x.shape[1] % ROTATION_BLOCK))
    distance = 1
    while distance < ROTATION_BLOCK:
        first, second = x.unflatten(1, (-1, 2, distance)).unbind(2)
        x = torch.stack([first + second, first - second], dim=2).flatten(1)
        distance *= 2
    return x / math.sqrt(ROTATION_BLOCK)


def round_rows(x: Tensor, limit: int = 127) -> tuple[Tensor, Tensor]:
    """The rotated rows as whole numbers within `limit` of zero, and the scale of each row."""
    x = rotated(x)
    largest = x.abs().amax(dim=1, keepdim=True).clamp(min=1e-30)
    limits = torch.full_like(largest, limit)
    return (x * (limits / largest)).round(), (largest / limits)[:, 0]


def quantize(weight: Tensor, quantization: Quantization) -> tuple[Tensor, Tensor]:
    """The bytes of each row, and its scale. An int4 row holds two levels in a byte, and ends with its steps."""
    if quantization == "int8":
        values, scales = round_rows(weight)
        return values.to(torch.int8), scales
    # On a grid of quarters the errors below are exact, so the search does not depend on the order of its sums.
    quarters, scales = round_rows(weight, 4 * 8 * _MAX_STEP)
    groups = (quarters / 4).unflatten(1, (-1, INT4_GROUP))
    steps = _best_steps(groups)
    levels = _levels(groups, steps).flatten(1).to(torch.int8)
    return torch.cat([levels[:, 0::2] & 15 | levels[:, 1::2] << 4, steps[..., 0].to(torch.int8)], dim=1), scales * 4


def whole_numbers(data: Tensor, quantization: Quantization) -> Tensor:
    """The weights that rows of `quantize` stand for, before their scales, in float32."""
    if quantization == "int8":
        return data.float()
    num_groups = data.shape[1] // (INT4_GROUP // 2 + 1)
    pairs, steps = data[:, :-num_groups], data[:, -num_groups:]
    levels = torch.stack([pairs << 4 >> 4, pairs >> 4], dim=2).view(len(data), num_groups, INT4_GROUP)
    return (levels * steps[..., None]).flatten(1).float()


def _levels(groups: Tensor, steps: Tensor) -> Tensor:
    return (groups * (1 / steps)).round().clamp(-8, 7)


def _best_steps(groups: Tensor) -> Tensor:
    """Of four steps near the one that puts a group's extreme at level -8, the first with the least squared error."""
    lowest, highest = groups.aminmax(dim=2, keepdim=True)
    sign = torch.where(highest > -lowest, -1.0, 1.0)
    nearest = (torch.maximum(highest, -lowest) / 8).round()
    candidates = torch.stack([sign * (nearest + change).clamp(1, _MAX_STEP) for change in (-1, 0, 1, 2)])
    errors = [(groups - steps * _levels(groups, steps)).square().sum(dim=2, keepdim=True) for steps in candidates]
    return candidates.gather(0, torch.stack(errors).argmin(dim=0, keepdim=True))[0]
