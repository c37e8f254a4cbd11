"""Several adapters in one step, behind modules that look like one adapter's."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias, cast

import torch
from torch import Tensor

from omnizoo.layers import RMSNorm, StackedLinear

Modules: TypeAlias = Mapping[str, Any]
"""By name: layers that treat each row by itself, and bare tensors."""


def can_mix(modules: Sequence[Modules]) -> bool:
    """A bare tensor cannot be told which rows are whose, so all adapters must share it."""
    return all(callable(value) or value is modules[0][name] for own in modules[1:] for name, value in own.items())


def mixed(modules: Sequence[Modules], rows: Sequence[slice]) -> Modules:
    """Each gives every range of `rows` to that adapter's own module."""
    if len(modules) == 1:
        return modules[0]
    return {
        name: partial(_apply, [own[name] for own in modules], rows) if callable(first) else first
        for name, first in modules[0].items()
    }


def _apply(modules: Sequence[Any], rows: Sequence[slice], x: Tensor, *others: Tensor) -> Tensor:
    first = modules[0]
    if all(module == first for module in modules):  # so that an expert is read once for all adapters
        return cast(Tensor, first(x, *others))
    if isinstance(first, RMSNorm) and all(norm.weight is first.weight for norm in modules):
        return first(x)
    if isinstance(first, StackedLinear) and all(_has_same_base(linear, first) for linear in modules):
        y = first.kernels.linear(x, first.matrix, first.bias)  # the weights are read once for all
        for linear, own in zip(modules, rows, strict=True):
            linear.add_updates_(y[own], x[own])
        return y
    each = len(x) // max(rows[-1].stop, 1)  # a norm of heads gets several rows for a token
    parts = ([values[own.start * each : own.stop * each] for values in (x, *others)] for own in rows)
    return torch.cat([module(*part) for module, part in zip(modules, parts, strict=True)])


def _has_same_base(a: StackedLinear, b: StackedLinear) -> bool:
    return a.matrix is b.matrix and all(x is y for x, y in zip(a.biases, b.biases, strict=True))
