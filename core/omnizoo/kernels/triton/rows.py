# mypy: disable-error-code="import-untyped, no-untyped-def"
"""Norms and activations. They compute in float32, whatever they read and write."""

from typing import get_args

import triton.language as tl
from torch import Tensor

from omnizoo.kernels.fusing import FusedBlock, FusedHead
from omnizoo.kernels.interface import Activation
from omnizoo.kernels.triton.launching import jit, launch, take_turn
from omnizoo.kernels.triton.tiling import Tiling, count_tiles, power_of_two


def normalize(tiling: Tiling, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    """LayerNorm with a bias, RMSNorm without."""
    return _launch_norm(tiling, x, None, None, None, weight, bias, eps)


def add_and_normalize(
    tiling: Tiling, x: Tensor, branch: Tensor, block: FusedBlock, reader: FusedBlock | FusedHead
) -> tuple[Tensor, Tensor]:
    """`x + scale * post_norm(branch)` as the block has it, and that through the next reader's norm."""
    total = x.new_empty(x.shape)
    return total, _launch_norm(
        tiling, x, branch.contiguous(), total, block, reader.norm, reader.norm_bias, reader.norm_eps
    )


def activate(
    tiling: Tiling, x: Tensor, activation: Activation, *, is_gated: bool = False, residual: Tensor | None = None
) -> Tensor:
    check_activation(activation)
    return _launch_activation(tiling, x, x.shape[1] // (1 + is_gated), activation, is_gated, residual)


def pad_rows(tiling: Tiling, x: Tensor, width: int) -> Tensor:
    """With zeros."""
    return x if x.shape[1] == width else _launch_activation(tiling, x, width, None, False, None)


def sigmoid_gate(tiling: Tiling, x: Tensor, gate: Tensor) -> Tensor:
    """The gate is `[tokens, heads, head_size]`, so that its heads may lie apart, or all in one place."""
    count, width = x.shape
    result = x.new_empty(count, width)
    columns = min(power_of_two(width), 1024)
    rows = tiling.rows(count, columns)
    launch(
        _sigmoid_gate, (count_tiles(count, rows), count_tiles(width, columns)),
        x, gate, result, count, x.stride(0), gate.stride(0),
        HEAD_STRIDE=gate.stride(1), SIZE=gate.shape[2], WIDTH=width, ROWS=rows, COLUMNS=columns,
        CHAINED=tiling.chains,
    )  # fmt: skip
    return result


def check_activation(activation: Activation) -> None:
    if activation not in get_args(Activation):
        raise ValueError(f"unknown activation {activation!r}; choose from {', '.join(get_args(Activation))}")


def _launch_activation(
    tiling: Tiling, x: Tensor, width: int, activation: Activation | None, is_gated: bool, residual: Tensor | None
) -> Tensor:
    count, columns = len(x), min(power_of_two(width), 1024)
    result, rows = x.new_empty(count, width), tiling.rows(count, columns)
    launch(
        _activate, (count_tiles(count, rows) * count_tiles(width, columns),),
        x, None if residual is None else residual.contiguous(), result, count,
        STRIDE=x.stride(0), INPUTS=min(width, x.shape[1]), WIDTH=width, ACTIVATION=activation, IS_GATED=is_gated,
        ROWS=rows, COLUMNS=columns, CHAINED=tiling.chains,
    )  # fmt: skip
    return result


def _launch_norm(
    tiling: Tiling,
    x: Tensor,
    branch: Tensor | None,
    total: Tensor | None,
    block: FusedBlock | None,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
) -> Tensor:
    count, width = x.shape
    result = x.new_empty(x.shape)
    columns = power_of_two(width)
    rows = tiling.rows(count, columns)
    post_norm, post_eps, scale = (block.post_norm, block.norm_eps, block.scale) if block else (None, 0, 1)
    launch(
        _normalize, (count_tiles(count, rows),),
        x, branch, post_norm, total, weight, bias, result, count, x.stride(0),
        float(post_eps), float(scale), float(eps),
        WIDTH=width, ROWS=rows, COLUMNS=columns, num_warps=4 if columns <= 2048 else 8, CHAINED=tiling.chains,
    )  # fmt: skip
    return result


@jit("count")
def _normalize(
    inputs, branch, post_norm, total, weight, bias, result, count, stride, post_eps, scale, eps,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    take_turn(CHAINED)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    in_row = column < WIDTH
    exists = (row < count) & in_row
    dense = row * WIDTH + column
    x = tl.load(inputs + row * stride + column, exists, 0.0).to(tl.float32)
    factors = tl.load(weight + column, in_row, 0.0)  # no load can be moved past the barriers of a sum
    if branch is not None:
        y = tl.load(branch + dense, exists, 0.0).to(tl.float32)
        if post_norm is not None:
            y *= tl.rsqrt(tl.sum(y * y, 1) / WIDTH + post_eps)[:, None]
            y *= tl.load(post_norm + column, in_row, 0.0).to(tl.float32)
        rounded = (x + scale * y).to(total.dtype.element_ty)
        tl.store(total + dense, rounded, exists)
        x = rounded.to(tl.float32)
    if bias is not None:
        x = tl.where(exists, x - tl.sum(x, 1)[:, None] / WIDTH, 0.0)
    x *= tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)[:, None]
    x *= factors.to(tl.float32)
    if bias is not None:
        x += tl.load(bias + column, in_row, 0.0).to(tl.float32)
    tl.store(result + dense, x, exists)


@jit()
def activated(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "relu":
        y = tl.maximum(x, 0.0)
    elif ACTIVATION == "gelu":
        y = 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(z)) / 2 is the sigmoid of 2z
        y = x / (1.0 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)))
    elif ACTIVATION == "quick_gelu":
        y = x / (1.0 + tl.exp(-1.702 * x))
    else:
        y = x / (1.0 + tl.exp(-x))
    return y


@jit("count")
def _activate(
    inputs, residual, result, count,
    STRIDE: tl.constexpr, INPUTS: tl.constexpr, WIDTH: tl.constexpr, ACTIVATION: tl.constexpr, IS_GATED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """The stride is a constant, since of an argument Triton would know only whether 16 divides it."""
    take_turn(CHAINED)
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    row = (tl.program_id(0) // ACROSS).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    exists = (row < count) & (column < WIDTH)
    source = inputs + row * STRIDE + column
    y = tl.load(source, exists & (column < INPUTS), 0.0).to(tl.float32)
    if ACTIVATION is not None:
        y = activated(y, ACTIVATION)
    if IS_GATED:
        y *= tl.load(source + WIDTH, exists, 0.0).to(tl.float32)
    if residual is not None:
        y += tl.load(residual + row * WIDTH + column, exists, 0.0).to(tl.float32)
    tl.store(result + row * WIDTH + column, y, exists)


@jit("count")
def _sigmoid_gate(
    inputs, gates, result, count, stride, gate_stride,
    HEAD_STRIDE: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    take_turn(CHAINED)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    exists = (row < count) & (column < WIDTH)
    x = tl.load(inputs + row * stride + column, exists, 0.0).to(tl.float32)
    gate = tl.load(gates + row * gate_stride + column // SIZE * HEAD_STRIDE + column % SIZE, exists, 0.0)
    tl.store(result + row * WIDTH + column, x / (1.0 + tl.exp(-gate.to(tl.float32))), exists)
