# mypy: disable-error-code="import-untyped, no-untyped-def"
"""Products with a checkpoint's quantised weights: a launch for each part, which writes its share of the result."""

import torch
import triton.language as tl
from torch import Tensor

from omnizoo.kernels.interface import Activation
from omnizoo.kernels.triton.launching import jit, launch, take_turn
from omnizoo.kernels.triton.parts import Part, PrequantizedMatrix, load_order, load_part
from omnizoo.kernels.triton.quantized import check_product, store_product
from omnizoo.kernels.triton.tiling import Tiling, count_tiles, dot_side

_STREAMED_COLUMNS = 256


def gather(tiling: Tiling, matrix: PrequantizedMatrix, rows: Tensor, dtype: torch.dtype) -> Tensor:
    result = matrix.data.new_empty(len(rows), matrix.num_inputs, dtype=dtype)
    for part in matrix.parts:
        grid, tile = _streaming(tiling, len(rows), part)
        launch(_gather_part, grid, matrix.data, rows.contiguous(), result, len(rows), WIDTH=matrix.num_inputs, **tile)
    return result


def multiply(
    tiling: Tiling,
    x: Tensor,
    matrix: PrequantizedMatrix,
    bias: Tensor | None,
    activation: Activation | None,
    residual: Tensor | None,
) -> Tensor:
    check_product(x, matrix, activation)
    count, result = len(x), x.new_empty(len(x), matrix.num_outputs)
    residual = None if residual is None else residual.contiguous()
    for part in matrix.parts:
        inputs = x if part.order is None else _reordered(tiling, x, matrix.data, part)
        widest = torch.float32 if part.itemsize > x.itemsize else x.dtype
        tile = tiling.product(count, part.outputs, part.columns, widest)
        launch(
            _multiply_part, (count_tiles(count, tile.rows), count_tiles(part.outputs, tile.columns)),
            inputs, matrix.data, bias, residual, result, count, inputs.stride(0),
            PART=part, WIDTH=matrix.num_outputs, ACTIVATION=activation,
            ROWS=tile.rows, COLUMNS=tile.columns, DEPTH=tile.depth, num_warps=tile.warps, num_stages=tile.stages,
            CHAINED=tiling.chains,
        )  # fmt: skip
    return result


def _reordered(tiling: Tiling, x: Tensor, data: Tensor, part: Part) -> Tensor:
    """Once, so that the product's many programs read consecutive values."""
    result = x.new_empty(len(x), part.columns)
    grid, tile = _streaming(tiling, len(x), part)
    launch(_reorder, grid, x, data, result, len(x), x.stride(0), **tile)
    return result


def _streaming(tiling: Tiling, count: int, part: Part) -> tuple[tuple[int, int], dict[str, object]]:
    depth = dot_side(part.columns, _STREAMED_COLUMNS)
    rows = tiling.rows(count, depth)
    return (count_tiles(count, rows), count_tiles(part.columns, depth)), {"PART": part, "ROWS": rows, "DEPTH": depth}


@jit("count")
def _reorder(inputs, data, result, count, stride, PART: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr):
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * DEPTH + tl.arange(0, DEPTH)[None, :]
    source, is_input = load_order(data, column, PART)
    x = tl.load(inputs + token * stride + source, (token < count) & is_input, 0.0)
    tl.store(result + token * PART.columns + column, x, (token < count) & (column < PART.columns))


@jit("rows", "count")
def _gather_part(
    data, rows, result, count, WIDTH: tl.constexpr, PART: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr
):
    index = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    row = tl.load(rows + index, index < count, -1).to(tl.int64) - PART.first_output
    is_row = (row >= 0) & (row < PART.outputs)
    start = tl.program_id(1) * DEPTH
    weights = load_part(data, row, is_row, start, PART, DEPTH).to(tl.float32)
    target, is_input = load_order(data, start + tl.arange(0, DEPTH)[None, :], PART)
    tl.store(result + index[:, None] * WIDTH + target, weights, is_row[:, None] & is_input)


@jit("count")
def _multiply_part(
    inputs, data, bias, residual, result, count, stride,
    PART: tl.constexpr, WIDTH: tl.constexpr, ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    take_turn(CHAINED)
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    output = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    is_output = output < PART.outputs
    y = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for start in range(0, PART.columns, DEPTH):
        column = start + tl.arange(0, DEPTH)[None, :]
        x = tl.load(inputs + token * stride + column, (token < count) & (column < PART.columns), 0.0)
        weights = load_part(data, output, is_output, start, PART, DEPTH)
        y = tl.dot(x, tl.trans(weights.to(x.dtype)), y, input_precision="ieee")
    store_product(y, bias, residual, result, token, count, PART.first_output + output, is_output, WIDTH, ACTIVATION)
