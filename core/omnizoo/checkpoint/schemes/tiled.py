"""Weights of one byte, FP8 or int8, with a scale for each tile: the whole tensor, a row, a group or a block."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from omnizoo.checkpoint.schemes.layer import FLOATS, Layer, integer_weight
from omnizoo.checkpoint.tensors import Index, TensorFiles
from omnizoo.kernels import QuantizedWeight, WeightScheme
from omnizoo.kernels.prequantized import MIN_GROUP

Tile = tuple[int, int | None]
"""Its rows and columns."""
_SCALES = ("_scale_inv", "_scale")  # both multiply


def tiled_layers(files: TensorFiles, tiles: Collection[Tile], int_bits: int = 8) -> Iterator[Layer]:
    """`int_bits` holds every level that the settings allow an int8 tensor."""
    for name, dtype in files.dtypes.items():
        scales = next((name + suffix for suffix in _SCALES if name + suffix in files.shapes), None)
        if dtype is None and scales:
            yield TiledLayer(files, name, scales, tiles, int_bits)


class TiledLayer(Layer):
    """One matrix, or fused experts with an axis in front."""

    def __init__(self, files: TensorFiles, name: str, scales: str, tiles: Collection[Tile], int_bits: int) -> None:
        super().__init__(files, name)
        self.shape = self._take(name, ["F8_E4M3", "I8"], ndim=3 if len(files.shapes[name]) == 3 else 2)
        *experts, rows, columns = self.shape
        stored = self._take(scales, FLOATS)
        sides = stored[len(experts) :]
        if list(stored[: len(experts)]) != experts or len(sides) > 2:
            raise self._fault(f"is {list(self.shape)}, but its scales are {list(stored)}")
        self._scales, self._grid = scales, (*sides, 1, 1)[:2]
        heights, widths = ({1, *(tile[axis] for tile in tiles)} for axis in (0, 1))
        if not experts or self._grid[0] > 1:  # only transposed experts have a scale for each column
            widths.discard(1)
        self._tile = self._span(rows, self._grid[0], heights), self._span(columns, self._grid[1], widths)
        is_float = files.type_names[name] == "F8_E4M3"
        # Fused experts may be stored transposed, so either side of a tile may become their groups.
        sizes = [size for size in self._tile[0 if experts else 1 :] if size and size % MIN_GROUP == 0]
        self.scheme = WeightScheme(
            bits=8 if is_float else int_bits,
            is_float=is_float,
            group_size=min(sizes, default=None),
            scale_dtype=self._scale_dtype(scales),
            zero=0 if is_float else 1 << int_bits - 1,
        )
        if (zeros := f"{name}_zero_point") in files.shapes:
            self._take(zeros, [files.type_names[name]], stored)
            self.scheme = self.scheme if is_float else replace(self.scheme, zero=None)
        if (groups := f"{name}_g_idx") in files.shapes:
            self._take(groups, ["I32", "I64"], (columns,))
            self.scheme = replace(self.scheme, has_order=self._tile[1] is not None)

    def read(self) -> QuantizedWeight:
        if len(self.shape) == 3:
            raise self._fault("holds fused experts, but the model reads it whole")
        return self._matrix((), transposed=False)

    def read_part(self, index: Index, *, transposed: bool) -> QuantizedWeight:
        rows = index[-1]
        assert isinstance(rows, slice)
        return self._matrix(index[:1], transposed=transposed).take_rows(rows)

    def _matrix(self, expert: Index, *, transposed: bool) -> QuantizedWeight:
        levels = self._tensor(self.name, expert)
        levels, (height, width) = (levels.T, self._tile[::-1]) if transposed else (levels, self._tile)
        if width and width % MIN_GROUP:
            raise self._fault(f"has a scale for every {width} inputs, and only multiples of {MIN_GROUP} can be read")

        def for_each_row(grid: Tensor) -> Tensor:
            grid = grid.reshape(self._grid).T if transposed else grid.reshape(self._grid)
            return grid.repeat_interleave(height or len(levels), dim=0)[: len(levels)]

        scheme = replace(self.scheme, group_size=width, has_order=False)
        scales = for_each_row(self._tensor(self._scales, expert).to(scheme.scale_dtype))
        zeros = self._tensor(name, expert) if (name := f"{self.name}_zero_point") in self.sources else None
        if not scheme.is_float:
            zeros = None if zeros is None else for_each_row(self._unsigned(zeros))
            weight = integer_weight(scheme, self._unsigned(levels), scales, zeros)
        elif zeros is None or not zeros.float().any():
            weight = QuantizedWeight(scheme=scheme, levels=levels, scales=scales)
        else:
            raise self._fault("is FP8 with a zero point")
        if self.scheme.has_order and (groups := self._tensor(f"{self.name}_g_idx")).max() >= 0:
            return self._in_group_order(weight, groups)
        return weight

    def _unsigned(self, values: Tensor) -> Tensor:
        levels = values.view(torch.uint8) + (1 << self.scheme.bits - 1)
        if int(levels.max()) >> self.scheme.bits:
            raise self._fault(f"has values beyond {self.scheme.bits} bits")
        return levels
