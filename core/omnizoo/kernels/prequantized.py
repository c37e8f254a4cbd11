"""A weight as a quantised checkpoint keeps it. Nothing here rounds: every operation keeps each weight's value.

Each row is cut into groups of consecutive columns, the last perhaps partial. In float32, a weight is

    scale * group_scale * (level - zero) - minimum * group_minimum

where a scheme may leave out everything but the scale and the level.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor

MIN_GROUP = 16
_SLAB_VALUES = 1 << 20
_PER_ROW = ("levels", "scales", "zeros", "minimums", "group_scales", "group_minimums")


@dataclass(frozen=True, kw_only=True)
class WeightScheme:
    """What, with its shape, gives a quantised weight's size."""

    bits: int
    """4, 5, 6 or 8."""
    is_float: bool = False
    """Levels are FP8 (e4m3fn), and have only scales."""
    group_size: int | None = None
    """A multiple of 16, or None for a whole row."""
    block_size: int | None = None
    """With two levels of scales, the columns that share a float scale and minimum. Each group has integer factors."""
    scale_dtype: torch.dtype = torch.float16
    """Of the minimums too."""
    zero: int | None = 0
    """The level that stands for 0, or None if each group has its own."""
    has_minimums: bool = False
    has_order: bool = False

    def __post_init__(self) -> None:
        if self.bits not in (4, 5, 6, 8):
            raise ValueError(f"weights of {self.bits} bits are not supported; 4, 5, 6 and 8 are")
        if self.group_size is not None and (self.group_size < 1 or self.group_size % MIN_GROUP):
            raise ValueError(f"groups of {self.group_size} weights are not supported; multiples of {MIN_GROUP} are")
        if self.block_size is not None and (not self.group_size or self.block_size % self.group_size):
            raise ValueError(f"a block of {self.block_size} weights must be whole groups of {self.group_size}")
        if self.is_float and (self.bits, self.block_size, self.zero, self.has_minimums) != (8, None, 0, False):
            raise ValueError("float levels have 8 bits and one level of scales, without zeros or minimums")
        if self.zero is not None and not 0 <= self.zero < 1 << self.bits:
            raise ValueError(f"{self.zero} is not a level of {self.bits} bits")
        if self.scale_dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise ValueError(f"scales must be float32, float16 or bfloat16, not {self.scale_dtype}")

    def tensors(self, columns: int) -> dict[str, tuple[int, torch.dtype]]:
        """The width and type of each tensor that a `QuantizedWeight` of this scheme has a row of for each output."""
        groups = -(-columns // (self.group_size or columns))
        blocks = groups if self.block_size is None else -(-columns // self.block_size)
        tensors = {"levels": (columns, torch.float8_e4m3fn if self.is_float else torch.uint8)}
        for name in ("scales", "minimums") if self.has_minimums else ("scales",):
            tensors[name] = blocks, self.scale_dtype
            if self.block_size is not None:
                tensors[f"group_{name}"] = groups, torch.int8
        if self.zero is None:
            tensors["zeros"] = groups, torch.uint8
        return tensors

    def packed_bytes(self, outputs: int, inputs: int) -> int:
        """The memory that `Kernels.pack_quantized` keeps, apart from a back end's padding."""
        beside = [width * dtype.itemsize for name, (width, dtype) in self.tensors(inputs).items() if name != "levels"]
        return outputs * (-(-inputs * self.bits // 8) + sum(beside)) + self.has_order * inputs * torch.int32.itemsize

    def cut(self, alignment: int) -> "WeightScheme":
        """The finest that `take_columns` makes of this, for runs of columns that start at multiples of `alignment`."""
        if self.group_size is None:
            return self
        is_ordered = self.has_order or alignment % MIN_GROUP != 0
        group_size = MIN_GROUP if is_ordered else math.gcd(self.group_size, alignment)
        if self.block_size is None:
            return replace(self, group_size=group_size, has_order=is_ordered)
        block_size = MIN_GROUP if is_ordered else math.gcd(self.block_size, alignment)
        return replace(self, group_size=group_size, block_size=block_size, has_order=is_ordered)


@dataclass(frozen=True, kw_only=True, eq=False)
class QuantizedWeight:
    """`[outputs, inputs]` weights on their way to `Kernels.pack_quantized`. Tensors may be views, even expanded."""

    scheme: WeightScheme
    levels: Tensor
    """`[outputs, columns]`: uint8 below `2 ** bits`, or float8_e4m3fn."""
    scales: Tensor
    minimums: Tensor | None = None
    """`[outputs, blocks]`, or `[outputs, groups]` with one level of scales."""
    zeros: Tensor | None = None
    """Uint8 `[outputs, groups]`."""
    group_scales: Tensor | None = None
    group_minimums: Tensor | None = None
    """Int8 `[outputs, groups]`."""
    order: Tensor | None = None
    """Int64 `[columns]`: the input that each column multiplies, each once. Columns that fill up a group have -1."""

    def __post_init__(self) -> None:
        if self.levels.ndim != 2:
            raise ValueError(f"levels must have shape [outputs, columns], but has {list(self.levels.shape)}")
        outputs, columns = self.levels.shape
        if not columns:
            raise ValueError("a quantised weight must have at least one column")
        wanted = {name: ([outputs, width], dtype) for name, (width, dtype) in self.scheme.tensors(columns).items()}
        if self.scheme.has_order:
            wanted["order"] = [columns], torch.int64
        for name in (*_PER_ROW, "order"):
            tensor = getattr(self, name)
            if (given := None if tensor is None else (list(tensor.shape), tensor.dtype)) != wanted.get(name):
                raise ValueError(f"{name} must be {wanted.get(name)} for {self.scheme}, but is {given}")

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.levels), self.levels.shape[1] if self.order is None else int((self.order >= 0).sum())

    def dequantize(self) -> Tensor:
        """The exact float32 `[outputs, inputs]`."""
        scheme, columns = self.scheme, self.levels.shape[1]
        group_size = scheme.group_size or columns
        values = torch.unflatten(F.pad(self.levels.float(), (0, -columns % group_size)), 1, (-1, group_size))
        if self.zeros is not None:
            values -= self.zeros[..., None]
        elif scheme.zero:
            values -= scheme.zero
        values *= self._by_group(self.scales, self.group_scales)
        if self.minimums is not None:
            values -= self._by_group(self.minimums, self.group_minimums)
        values = values.flatten(1)[:, :columns]
        return values if self.order is None else values[:, self._columns()]

    def take_rows(self, rows: Tensor | slice) -> "QuantizedWeight":
        """The given rows (int64), in the given order."""
        return self._map(lambda _, tensor: tensor[rows])

    def take_columns(self, inputs: Tensor | slice) -> "QuantizedWeight":
        """The given inputs (int64), in the given order. Groups and blocks that are cut become smaller ones."""
        columns = self._columns()[inputs]
        if self.scheme.group_size is None:
            levels = self.levels[:, columns]
            return replace(self, scheme=replace(self.scheme, has_order=False), levels=levels, order=None)
        largest = self.scheme.block_size or self.scheme.group_size
        for size in range(largest, 0, -MIN_GROUP):
            scheme = replace(self.scheme, has_order=False).cut(size)
            spans = {self.scheme.group_size: scheme.group_size, largest: scheme.block_size or scheme.group_size}
            if largest % size == 0 and all(_has_runs(columns // old, new or 0) for old, new in spans.items()):
                return self._regrouped(scheme, columns, None)
        # Columns are sorted by group, and each group is filled up to a size that all can be cut into.
        groups = columns // self.scheme.group_size
        counts = groups.unique(return_counts=True)[1].tolist()
        size = self.scheme.group_size if set(counts[:-1]) <= {self.scheme.group_size} else MIN_GROUP
        runs = groups.argsort(stable=True).split(counts)
        order = torch.cat([*(F.pad(run, (0, -len(run) % size), value=-1) for run in runs[:-1]), runs[-1]])
        scheme = replace(replace(self.scheme, has_order=False).cut(size), has_order=True)
        return self._regrouped(scheme, columns[order], order)

    def slabs(self) -> Iterator["QuantizedWeight"]:
        """Consecutive rows, few enough to be widened at once."""
        size = max(1, _SLAB_VALUES // self.levels.shape[1])
        return (self.take_rows(slice(start, start + size)) for start in range(0, len(self.levels), size))

    def tensors(self) -> dict[str, Tensor]:
        """Those with a row for each output, by name."""
        return {name: getattr(self, name) for name in self.scheme.tensors(self.levels.shape[1])}

    def _map(self, change: Callable[[str, Tensor], Tensor]) -> "QuantizedWeight":
        changed = {name: change(name, tensor) for name, tensor in self.tensors().items()}
        return QuantizedWeight(scheme=self.scheme, order=self.order, **changed)

    def _columns(self) -> Tensor:
        """The column of each input."""
        if self.order is None:
            return torch.arange(self.levels.shape[1], device=self.levels.device)
        return self.order.argsort()[len(self.order) - self.shape[1] :]

    def _by_group(self, floats: Tensor, factors: Tensor | None) -> Tensor:
        if factors is None:
            return floats.float()[..., None]
        repeats = (self.scheme.block_size or 1) // (self.scheme.group_size or 1)
        return (floats.float().repeat_interleave(repeats, dim=1)[:, : factors.shape[1]] * factors)[..., None]

    def _regrouped(self, scheme: WeightScheme, columns: Tensor, order: Tensor | None) -> "QuantizedWeight":
        assert self.scheme.group_size is not None
        groups = columns[:: scheme.group_size] // self.scheme.group_size
        blocks = columns[:: scheme.block_size or scheme.group_size] // (
            self.scheme.block_size or self.scheme.group_size
        )
        taken = {"levels": columns, "scales": blocks, "minimums": blocks}
        tensors = {name: tensor[:, taken.get(name, groups)] for name, tensor in self.tensors().items()}
        return QuantizedWeight(scheme=scheme, order=order, **tensors)


def joined(parts: Sequence[QuantizedWeight | Tensor]) -> list[QuantizedWeight | Tensor]:
    """The same rows, with neighbours of one format made one part. Raises unless all have the same inputs."""
    if len({part.shape[1] for part in parts}) != 1:
        raise ValueError(f"parts must have one number of inputs, but have shapes {[list(p.shape) for p in parts]}")

    def format_of(part: QuantizedWeight | Tensor) -> object:
        if isinstance(part, Tensor):
            return part.dtype
        return part.scheme, None if part.order is None else part.order.tolist()

    return [_concatenated(list(alike)) for _, alike in groupby(parts, format_of)]


def _concatenated(parts: Sequence[QuantizedWeight | Tensor]) -> QuantizedWeight | Tensor:
    if len(parts) == 1:
        return parts[0]
    if isinstance(parts[0], Tensor):
        return torch.cat([part for part in parts if isinstance(part, Tensor)])
    return parts[0]._map(lambda name, _: torch.cat([getattr(part, name) for part in parts]))


def _has_runs(values: Tensor, size: int) -> bool:
    """Whether each `size` consecutive values are equal."""
    return torch.equal(values, values[::size].repeat_interleave(size)[: len(values)])
