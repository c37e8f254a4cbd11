"""Readers for the parts that precomputed embeddings are made of."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from omnizoo.fields import refuse_unknown
from omnizoo.types import InputError


def embedding_rows(data: Any, key: str, *, beside: tuple[str, ...] = ()) -> list[Tensor]:
    """One `[rows, hidden]` tensor for each item, from `data[key]` or from bare `data`.

    That is one 2-D tensor, or a list or stack with an entry for each item, whose leading axes are flattened.
    `beside` names the other keys that a dict may have.
    """
    if isinstance(data, Mapping):
        refuse_unknown("key of precomputed embeddings", data, (key, *beside))
        data = _required(data, key)
    single = isinstance(data, Tensor | np.ndarray) and data.ndim <= 2
    if not single and not isinstance(data, Tensor | np.ndarray | list | tuple):
        raise InputError(f"{key} must be a tensor or a list of tensors, not {type(data).__name__}.")
    return [_rows(entry, key) for entry in ([data] if single else data)]


def embedding_sizes(data: Any, key: str, width: int) -> list[tuple[int, ...]]:
    """The rows of `data[key]`, a table of positive integers with `width` columns, such as grids or image sizes."""
    table = _required(data, key)
    try:
        entries = table.tolist() if hasattr(table, "tolist") else table
        array = np.array([entry.tolist() if hasattr(entry, "tolist") else entry for entry in entries], dtype=np.float64)
    except (TypeError, ValueError, OverflowError):
        array = np.empty(0)
    if array.shape[-1] != width or not (np.isfinite(array) & (array >= 1) & (array == array.round())).all():
        raise InputError(f"{key} must hold {width} positive integers for each item.")
    return [tuple(int(value) for value in row) for row in array.reshape(-1, width)]


def _required(data: Any, key: str) -> Any:
    if not isinstance(data, Mapping) or data.get(key) is None:
        raise InputError(f"Precomputed embeddings for this model must be a dict that has the key {key!r}.")
    return data[key]


def _rows(entry: Any, key: str) -> Tensor:
    if isinstance(entry, np.ndarray) and entry.dtype.kind == "f":
        entry = torch.tensor(entry)
    if not isinstance(entry, Tensor) or entry.layout != torch.strided or not entry.is_floating_point():
        raise InputError(f"Each item of {key} must be a dense tensor of floats.")
    if entry.ndim < 2 or entry.numel() == 0:
        raise InputError(f"Each item of {key} must have the shape [rows, hidden], not {list(entry.shape)}.")
    return entry.detach().flatten(0, -2)
