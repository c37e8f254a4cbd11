# mypy: disable-error-code="import-untyped, no-untyped-def"
"""Products with plain weights. They go to cuBLAS, except a single token's, where reading the weights is all.

A kernel of ours takes that, which starts reading before its inputs are ready and also applies the activation.
"""

import torch
import torch.nn.functional as F
import triton.language as tl
from torch import Tensor

from omnizoo.kernels.interface import Activation, Matrix
from omnizoo.kernels.reference import ReferenceKernels
from omnizoo.kernels.triton.launching import jit, launch, take_turn
from omnizoo.kernels.triton.quantized import check_product, store_product
from omnizoo.kernels.triton.rows import activate, activated, pad_rows
from omnizoo.kernels.triton.tiling import Tiling, count_tiles, padded_side

_FIRST_OUTPUTS = tl.constexpr(4096)  # of the programs that a GPU has room for at once, roughly
_MOST_THREADS = tl.constexpr(256)


def pack(weight: Tensor, device: torch.device) -> Matrix:
    outputs, inputs = weight.shape
    data = torch.zeros(padded_side(outputs), padded_side(inputs), dtype=weight.dtype, device=device)
    data[:outputs, :inputs] = weight
    return Matrix(data=data, num_outputs=outputs, num_inputs=inputs)


def multiply(
    tiling: Tiling,
    x: Tensor,
    matrix: Matrix,
    bias: Tensor | None,
    activation: Activation | None,
    residual: Tensor | None = None,
    is_gated: bool = False,
) -> Tensor:
    check_product(x, matrix, activation)
    data, outputs, inputs = matrix.data, matrix.num_outputs, matrix.data.shape[1]
    x = pad_rows(tiling, x, inputs)
    if len(x) == 1 and data.dtype == x.dtype and (tile := tiling.dense(outputs, inputs, x.dtype)):
        result = x.new_empty(1, outputs // (1 + is_gated))
        ahead = tiling.prefetched_bytes // (min(outputs, _FIRST_OUTPUTS.value) * data.itemsize)
        launch(
            _multiply_one, (count_tiles(outputs, tile.columns),),
            x, data, bias, None if residual is None else residual.contiguous(), result,
            OUTPUTS=result.shape[1], INPUTS=inputs, ACTIVATION=activation, IS_GATED=is_gated,
            COLUMNS=tile.columns, DEPTH=tile.depth, AHEAD=ahead, CHAINED=tiling.chains, num_warps=tile.warps,
        )  # fmt: skip
        return result

    if bias is not None and len(data) > outputs:
        bias = F.pad(bias, (0, len(data) - outputs))
    if data.dtype == x.dtype:
        y = F.linear(x, data, bias)  # cuBLAS adds the bias in the same launch
    else:
        y = ReferenceKernels(x.device, x.dtype).linear(x, matrix, bias)
    y = y[:, :outputs].contiguous() if len(data) > outputs else y
    if activation is not None:
        return activate(tiling, y, activation, is_gated=is_gated, residual=residual)
    return y if residual is None else y.add_(residual)


@jit()
def _prefetch(rows, is_wanted, VALUES: tl.constexpr):
    """Each row's first values, into the L2 cache. Addresses and sizes must be multiples of 16 bytes."""
    if VALUES >= 8:
        # A smaller tile would be repeated across the threads, and so would its requests.
        is_wanted &= tl.arange(0, _MOST_THREADS // rows.shape[0])[None, :] == 0
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.u32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; } // $0", "=r,l,r",
            [rows, tl.where(is_wanted, VALUES // 8 * 8 * rows.dtype.element_ty.itemsize, 0)],
            dtype=tl.int32, is_pure=False, pack=1,
        )  # fmt: skip


@jit()
def _multiply_one(
    inputs, data, bias, residual, result,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, ACTIVATION: tl.constexpr, IS_GATED: tl.constexpr,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr, AHEAD: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """If it is gated, a tile takes each gate's row and then that of its value."""
    HALVES: tl.constexpr = 2 if IS_GATED else 1
    index = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    row = tl.minimum(index // HALVES, OUTPUTS - 1) + index % HALVES * OUTPUTS
    rows = data + row.to(tl.int64)[:, None] * INPUTS
    column = tl.arange(0, DEPTH)[None, :]
    if CHAINED and INPUTS % 8 == 0:  # the first DEPTH of each row wait in registers
        _prefetch(rows + DEPTH, index[:, None] < _FIRST_OUTPUTS, min(AHEAD, INPUTS - DEPTH))
    weights = tl.load(rows + column, column < INPUTS, 0.0, eviction_policy="evict_first")
    take_turn(CHAINED)
    y = 0.0 if bias is None else tl.load(bias + row).to(tl.float32)[None, :]
    sums = tl.full((COLUMNS, DEPTH // 8), 0.0, tl.float32)
    for start in tl.static_range(0, INPUTS, DEPTH):
        x = tl.load(inputs + start + column, column < INPUTS - start, 0.0).to(tl.float32)
        products = weights.to(tl.float32) * x
        if start + DEPTH < INPUTS:
            following = start + DEPTH + column
            weights = tl.load(rows + following, following < INPUTS, 0.0, eviction_policy="evict_first")
        sums += tl.sum(tl.reshape(products, (COLUMNS, DEPTH // 8, 8)), 2)  # a thread's own
    y += tl.sum(sums, 1)[None, :]
    if IS_GATED:
        gates, values = tl.split(tl.reshape(y, (1, COLUMNS // 2, 2)))
        y = activated(gates, ACTIVATION) * values
    output = tl.program_id(0) * (COLUMNS // HALVES) + tl.arange(0, COLUMNS // HALVES)
    store_product(y, None, residual, result, 0, 1, output, output < OUTPUTS, OUTPUTS, None if IS_GATED else ACTIVATION)
