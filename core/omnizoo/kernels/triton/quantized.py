# mypy: disable-error-code="import-untyped, no-untyped-def"
"""Weight-only products. The weights are those of `quantization.py`; tokens are rotated to match, but not rounded.

Weights are widened in registers. They are whole numbers below 128, which every activation type holds exactly.
"""

from dataclasses import dataclass

import torch
import triton.language as tl
from torch import Tensor

from omnizoo.kernels.interface import Activation, Matrix, Quantization
from omnizoo.kernels.quantization import INT4_GROUP, ROTATION_BLOCK, check_quantization, quantize
from omnizoo.kernels.triton.launching import jit, launch, take_turn
from omnizoo.kernels.triton.rows import activated, check_activation
from omnizoo.kernels.triton.tiling import Tiling, count_tiles, dot_side

_BLOCK = tl.constexpr(ROTATION_BLOCK)
_GROUP = tl.constexpr(INT4_GROUP)
_SLAB_VALUES = 1 << 22  # rounding takes several float32 copies of what it rounds


@dataclass(frozen=True, kw_only=True, eq=False)
class QuantizedMatrix(Matrix):
    scales: Tensor
    steps: Tensor | None
    """Of int4's groups. They lie apart from the levels, whose rows are thus aligned."""


def pack(weight: Tensor, quantization: Quantization, device: torch.device) -> QuantizedMatrix:
    check_quantization(quantization)
    outputs, inputs = weight.shape
    padded = _padded(inputs)
    is_int4 = quantization == "int4"
    data = torch.empty(outputs, padded // 2 if is_int4 else padded, dtype=torch.int8, device=device)
    steps = data.new_empty(outputs, padded // INT4_GROUP) if is_int4 else None
    scales = data.new_empty(outputs, dtype=torch.float32)
    slab = max(1, _SLAB_VALUES // inputs)
    for start in range(0, outputs, slab):
        rows = slice(start, start + slab)
        packed, scales[rows] = quantize(weight[rows].to(device), quantization)
        data[rows] = packed[:, : data.shape[1]]
        if steps is not None:
            steps[rows] = packed[:, data.shape[1] :]
    return QuantizedMatrix(
        data=data, scales=scales, steps=steps, num_outputs=outputs, num_inputs=inputs, quantization=quantization
    )


def gather(tiling: Tiling, matrix: QuantizedMatrix, rows: Tensor, dtype: torch.dtype) -> Tensor:
    count, padded = len(rows), _padded(matrix.num_inputs)
    result = matrix.data.new_empty(count, matrix.num_inputs, dtype=dtype)
    tile = dot_side(tiling.rows(count, ROTATION_BLOCK))
    launch(
        _gather, (count_tiles(count, tile), padded // ROTATION_BLOCK),
        matrix.data, matrix.steps, matrix.scales, rows.contiguous(), result, count,
        WIDTH=matrix.num_inputs, PADDED=padded, ROWS=tile,
    )  # fmt: skip
    return result


def multiply(
    tiling: Tiling,
    x: Tensor,
    matrix: QuantizedMatrix,
    bias: Tensor | None,
    activation: Activation | None,
    residual: Tensor | None,
) -> Tensor:
    check_product(x, matrix, activation)
    count, outputs, padded = len(x), matrix.num_outputs, _padded(matrix.num_inputs)
    x, result = spread(tiling, x), x.new_empty(count, outputs)
    tile = tiling.product(count, outputs, padded, x.dtype)
    launch(
        _multiply, (count_tiles(count, tile.rows), count_tiles(outputs, tile.columns)),
        x, matrix.data, matrix.steps, matrix.scales, bias, None if residual is None else residual.contiguous(),
        result, count, OUTPUTS=outputs, PADDED=padded, ACTIVATION=activation,
        ROWS=tile.rows, COLUMNS=tile.columns, DEPTH=tile.depth, num_warps=tile.warps, num_stages=tile.stages,
        CHAINED=tiling.chains,
    )  # fmt: skip
    return result


def check_product(x: Tensor, matrix: Matrix, activation: Activation | None) -> None:
    if activation is not None:
        check_activation(activation)
    if x.shape[1] != matrix.num_inputs:
        raise ValueError(f"the matrix takes {matrix.num_inputs} inputs, not {x.shape[1]}")


def spread(tiling: Tiling, x: Tensor) -> Tensor:
    """Rows padded and rotated, as the weights' are."""
    (count, width), padded = x.shape, _padded(x.shape[1])
    result = x.new_empty(count, padded)
    rows = dot_side(tiling.rows(count, ROTATION_BLOCK))
    launch(
        _spread, (count_tiles(count, rows), padded // ROTATION_BLOCK),
        x, result, count, x.stride(0), WIDTH=width, PADDED=padded, ROWS=rows, CHAINED=tiling.chains,
    )  # fmt: skip
    return result


def _padded(inputs: int) -> int:
    return inputs + -inputs % ROTATION_BLOCK


@jit()
def _rotated(x):
    """One block of each row times the Hadamard matrix, whose sign at (i, j) is the parity of the bits of i & j."""
    tl.static_assert(_BLOCK <= 256)
    bits = tl.arange(0, _BLOCK)[:, None] & tl.arange(0, _BLOCK)[None, :]
    bits ^= bits >> 4
    bits ^= bits >> 2
    bits ^= bits >> 1
    signs = tl.where((bits & 1) == 0, 1.0, -1.0).to(x.dtype)
    return tl.dot(x, signs, input_precision="ieee") * _BLOCK**-0.5


@jit()
def load_weights(data, steps, row, is_row, start, PADDED: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr):
    """The given rows from input `start` on, as they are stored. With `steps` they are int4, and become int8."""
    if steps is None:
        column = start + tl.arange(0, DEPTH)[None, :]
        weights = tl.load(data + row[:, None] * PADDED + column, is_row[:, None] & (column < PADDED), 0)
    else:
        byte = tl.multiple_of(start // 2, DEPTH // 2) + tl.arange(0, DEPTH // 2)[None, :]
        pairs = tl.load(data + row[:, None] * (PADDED // 2) + byte, is_row[:, None] & (byte < PADDED // 2), 0)
        group = tl.multiple_of(start // _GROUP, DEPTH // _GROUP) + tl.arange(0, DEPTH // _GROUP)[None, :]
        is_group = is_row[:, None] & (group < PADDED // _GROUP)
        step = tl.load(steps + row[:, None] * (PADDED // _GROUP) + group, is_group, 0)
        levels = tl.reshape(tl.join(pairs << 4 >> 4, pairs >> 4), (ROWS, DEPTH // _GROUP, _GROUP))
        weights = tl.reshape(levels * step[:, :, None], (ROWS, DEPTH))
    return weights


@jit("count")
def _spread(
    inputs, result, count, stride, WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    take_turn(CHAINED)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    x = tl.load(inputs + row * stride + column, (row < count) & (column < WIDTH), 0.0)
    tl.store(result + row * PADDED + column, _rotated(x), row < count)


@jit("rows", "count")
def _gather(data, steps, scales, rows, result, count, WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    exists = index < count
    row = tl.load(rows + index, exists, 0).to(tl.int64)
    start = tl.program_id(1) * _BLOCK
    weights = load_weights(data, steps, row, exists, start, PADDED, ROWS, _BLOCK).to(result.dtype.element_ty)
    y = _rotated(weights) * tl.load(scales + row)[:, None]
    column = start + tl.arange(0, _BLOCK)[None, :]
    tl.store(result + index[:, None] * WIDTH + column, y, exists[:, None] & (column < WIDTH))


@jit("count")
def _multiply(
    inputs, data, steps, scales, bias, residual, result, count,
    OUTPUTS: tl.constexpr, PADDED: tl.constexpr, ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    take_turn(CHAINED)
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    output = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    is_output = output < OUTPUTS
    y = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for start in range(0, PADDED, DEPTH):
        column = start + tl.arange(0, DEPTH)[None, :]
        x = tl.load(inputs + token * PADDED + column, (token < count) & (column < PADDED), 0.0)
        weights = load_weights(data, steps, output, is_output, start, PADDED, COLUMNS, DEPTH)
        y = tl.dot(x, tl.trans(weights.to(x.dtype)), y, input_precision="ieee")
    y *= tl.load(scales + output, is_output, 0.0)[None, :]
    store_product(y, bias, residual, result, token, count, output, is_output, OUTPUTS, ACTIVATION)


@jit()
def store_product(
    y, bias, residual, result, token, count, output, is_output, WIDTH: tl.constexpr, ACTIVATION: tl.constexpr
):
    if bias is not None:
        y += tl.load(bias + output, is_output, 0.0).to(tl.float32)[None, :]
    if ACTIVATION is not None:
        y = activated(y, ACTIVATION)
    place = token * WIDTH + output[None, :]
    exists = (token < count) & is_output[None, :]
    if residual is not None:
        y += tl.load(residual + place, exists, 0.0).to(tl.float32)
    tl.store(result + place, y, exists)
