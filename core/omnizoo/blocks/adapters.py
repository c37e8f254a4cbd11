"""Several adapters in one step, behind modules that look like one adapter's."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from omnizoo.layers import RMSNorm, StackedLinear

Modules: TypeAlias = Mapping[str, Any]


def mixed(modules: Sequence[Modules], rows: Sequence[slice]) -> Modules:
    """Each gives every range of `rows` to that adapter's own module."""
    if len(modules) == 1:
        return modules[0]
    return {name: partial(_apply, [own[name] for own in modules], rows) for name in modules[0]}


def _apply(modules: Sequence[Any], rows: Sequence[slice], x: Tensor) -> Tensor:
    first = modules[0]
    if isinstance(first, RMSNorm) and all(norm.weight is first.weight for norm in modules):
        return first(x)
    if isinstance(first, StackedLinear) and all(_has_same_base(linear, first) for linear in modules):
        y = first.kernels.linear(x, first.matrix, first.bias)  # the weights are read once for all
        for linear, own in zip(modules, rows, strict=True):
            linear.add_updates_(y[own], x[own])
        return y
    each = len(x) // max(rows[-1].stop, 1)  # a norm of heads gets several rows for a token
    return torch.cat([module(x[own.start * each : own.stop * each]) for module, own in zip(modules, rows, strict=True)])


def _has_same_base(a: StackedLinear, b: StackedLinear) -> bool:
    return a.matrix is b.matrix and all(x is y for x, y in zip(a.biases, b.biases, strict=True))
