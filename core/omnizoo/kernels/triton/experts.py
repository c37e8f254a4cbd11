# mypy: disable-error-code="import-untyped, no-untyped-def"
"""A mixture of experts, with launches that depend on shapes alone.

A pair is a token and one of the experts that it takes, numbered `token * num_taken + rank`. Pairs are sorted by expert,
so that a tile of them reads its expert once. A few pairs seldom share one, and are each given a tile instead.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

import torch
import triton.language as tl
from torch import Tensor

from omnizoo.kernels.interface import Activation, ExpertWeights, Matrix
from omnizoo.kernels.triton.launching import jit, launch, take_turn
from omnizoo.kernels.triton.parts import Part, PrequantizedMatrix, load_order, load_part, parts_of
from omnizoo.kernels.triton.quantized import QuantizedMatrix, load_weights, spread
from omnizoo.kernels.triton.rows import activate, activated, check_activation, pad_rows
from omnizoo.kernels.triton.segments import count_segment_tiles, find_segment
from omnizoo.kernels.triton.tiling import Tiling, count_tiles, padded_side, power_of_two

_ALIGNMENT = tl.constexpr(16)

_Tables: TypeAlias = dict[Part | None, Tensor]
"""A launch's `[experts, 3]` addresses: of the experts that have its part, and 0 for others. None is a whole matrix."""

_addresses = WeakKeyDictionary[ExpertWeights, tuple[_Tables, _Tables]]()


class _Pairs(NamedTuple):
    chosen: Tensor
    """Each one's expert."""
    order: Tensor | None = None
    starts: Tensor | None = None
    """If they are sorted, expert e has `order[starts[e]:starts[e + 1]]`."""


def addresses(experts: ExpertWeights) -> tuple[_Tables, _Tables]:
    """Where the matrices of `gate_up` and of `down` lie. The first call uploads them, so a graph cannot record it."""
    if experts not in _addresses:
        check_activation(experts.activation)
        if experts.scales is not None and experts.scales.shape != (len(experts.down),):
            raise ValueError(f"scales must have shape [{len(experts.down)}], but has {list(experts.scales.shape)}")
        _addresses[experts] = _tables(experts.gate_up), _tables(experts.down)
    return _addresses[experts]


def mix_experts(
    tiling: Tiling, x: Tensor, scores: Tensor, experts: ExpertWeights, residual: Tensor | None = None
) -> Tensor:
    (tokens, width), count, taken = x.shape, len(experts.down), experts.num_taken
    gate_up, down = addresses(experts)
    chosen, shares = (x.new_empty(tokens * taken, dtype=dtype) for dtype in (torch.int32, torch.float32))
    scales = None if experts.scales is None else experts.scales.contiguous()
    rows = tiling.rows(tokens, power_of_two(count))
    launch(
        _route, (count_tiles(tokens, rows),), scores, scales, chosen, shares, tokens, scores.stride(0),
        EXPERTS=count, TAKEN=taken, RENORMALIZES=experts.renormalizes,
        ROWS=rows, COLUMNS=power_of_two(count), RANKS=power_of_two(taken), CHAINED=tiling.chains,
    )  # fmt: skip
    pairs = _Pairs(chosen)
    if tokens > 1 and 4 * len(chosen) > count:
        ordered, order = chosen.sort()
        everyone = torch.arange(count + 1, dtype=torch.int32, device=x.device)
        pairs = _Pairs(chosen, order, torch.searchsorted(ordered, everyone, out_int32=True))
    y = _multiply(tiling, x, experts.gate_up[0], gate_up, pairs, taken, experts.activation)
    y = _multiply(tiling, y, experts.down[0], down, pairs, 1, None)
    result = x.new_empty(tokens, width)
    columns = min(power_of_two(width), 1024)
    rows = tiling.rows(tokens, columns)
    launch(
        _sum_pairs, (count_tiles(tokens, rows), count_tiles(width, columns)),
        y, shares, None if residual is None else residual.contiguous(), result, tokens,
        WIDTH=width, TAKEN=taken, ROWS=rows, COLUMNS=columns, CHAINED=tiling.chains,
    )  # fmt: skip
    return result


def _tensors(matrix: Matrix) -> tuple[Tensor, Tensor | None, Tensor | None]:
    if isinstance(matrix, QuantizedMatrix):
        return matrix.data, matrix.steps, matrix.scales
    return matrix.data, None, None


def _tables(matrices: Sequence[Matrix]) -> _Tables:
    """A checkpoint's quantised experts may differ in format. Otherwise the first one's is taken for that of all."""
    has_parts = any(isinstance(matrix, PrequantizedMatrix) for matrix in matrices)
    if len({(m.num_outputs, m.num_inputs, m.quantization, has_parts or m.data.dtype) for m in matrices}) > 1:
        raise ValueError("the experts of a layer must all have one shape, type and quantization")
    tables: dict[Part | None, list[list[int]]] = defaultdict(lambda: [[0, 0, 0]] * len(matrices))
    for expert, matrix in enumerate(matrices):
        row = [0 if tensor is None else tensor.data_ptr() for tensor in _tensors(matrix)]
        assert matrix.data.is_contiguous() and not any(address % _ALIGNMENT.value for address in row)
        for part in parts_of(matrix) if has_parts else [None]:
            tables[part][expert] = row
    return {part: torch.tensor(table, dtype=torch.int64).to(matrices[0].data.device) for part, table in tables.items()}


def _multiply(
    tiling: Tiling, x: Tensor, first: Matrix, tables: _Tables, pairs: _Pairs, sharing: int, gate: Activation | None
) -> Tensor:
    """A row for each pair, of which so many are `sharing` each row of x. With a `gate`, its gated activation."""
    if x.shape[1] != first.num_inputs:
        raise ValueError(f"the experts take {first.num_inputs} inputs, not {x.shape[1]}")
    if gate and any(part and part.outputs < first.num_outputs for part in tables):  # no launch has both halves
        return activate(tiling, _multiply(tiling, x, first, tables, pairs, sharing, None), gate, is_gated=True)
    x = spread(tiling, x) if isinstance(first, QuantizedMatrix) else pad_rows(tiling, x, padded_side(x.shape[1]))
    count, halves = len(pairs.chosen), 2 if gate else 1
    result = x.new_empty(count, first.num_outputs // halves)
    for part, table in tables.items():
        outputs, inputs = (part.outputs // halves, part.columns) if part else (result.shape[1], x.shape[1])
        itemsize = part.itemsize if part else first.data.itemsize
        tile = tiling.experts(count, len(table), outputs, inputs, max(x.itemsize, itemsize))
        tiles = count if pairs.order is None else count_segment_tiles(count, len(table), tile.rows)
        types = (first.data.view(torch.uint8), None, None) if part else _tensors(first)
        launch(
            _multiply_pairs, (tiles * count_tiles(outputs, tile.columns),), x, *types, table, *pairs, result,
            x.stride(0), EXPERTS=len(table), SHARING=sharing, PART=part, INPUTS=inputs, OUTPUTS=outputs,
            WIDTH=result.shape[1], GATE=gate,
            ROWS=tile.rows, COLUMNS=tile.columns, DEPTH=tile.depth, num_warps=tile.warps, num_stages=tile.stages,
            CHAINED=tiling.chains,
        )  # fmt: skip
    return result


@jit("tokens")
def _route(
    scores, scales, chosen, shares, tokens, stride,
    EXPERTS: tl.constexpr, TAKEN: tl.constexpr, RENORMALIZES: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, RANKS: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    take_turn(CHAINED)
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    expert, rank = tl.arange(0, COLUMNS)[None, :], tl.arange(0, RANKS)[None, :]
    score = tl.load(scores + token * stride + expert, (token < tokens) & (expert < EXPERTS), 0.0).to(tl.float32)
    score = tl.where(expert < EXPERTS, score, float("-inf"))
    highest = tl.max(score, 1)[:, None]
    total = tl.sum(tl.exp(score - highest), 1)[:, None]
    taken, share = tl.full((ROWS, RANKS), 0, tl.int32), tl.full((ROWS, RANKS), 0.0, tl.float32)
    for turn in range(TAKEN):
        best = tl.max(score, 1)[:, None]
        # Scores of NaN equal nothing, and must still name an expert that exists.
        first = tl.minimum(tl.min(tl.where(score == best, expert, EXPERTS), 1), EXPERTS - 1)[:, None]
        taken = tl.where(rank == turn, first, taken)
        share = tl.where(rank == turn, tl.exp(best - highest) / total, share)
        score = tl.where(expert == first, float("-inf"), score)
    if RENORMALIZES:
        share /= tl.sum(share, 1)[:, None]
    if scales is not None:
        share *= tl.load(scales + taken)
    exists = (token < tokens) & (rank < TAKEN)
    tl.store(chosen + token * TAKEN + rank, taken, exists)
    tl.store(shares + token * TAKEN + rank, share, exists)


@jit()
def _pointer(address, like):
    return tl.multiple_of(tl.load(address).to(like.dtype), _ALIGNMENT)


@jit()
def _load_expert(data, steps, row, is_row, start, PART: tl.constexpr, INPUTS: tl.constexpr, DEPTH: tl.constexpr):
    if PART is None:
        weights = load_weights(data, steps, row, is_row, start, INPUTS, row.shape[0], DEPTH)
    else:
        weights = load_part(data, row, is_row, start, PART, DEPTH)
    return weights


@jit()
def _multiply_pairs(
    inputs, first_data, first_steps, first_scales, table, chosen, order, starts, result, stride,
    EXPERTS: tl.constexpr, SHARING: tl.constexpr, PART: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    WIDTH: tl.constexpr, GATE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    take_turn(CHAINED)
    # Programs that run together share their pairs and their expert, which thus stay in the L2 cache.
    ACROSS: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    tile = tl.program_id(0) // ACROSS
    output = (tl.program_id(0) % ACROSS).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    is_output = output < OUTPUTS
    index = tl.arange(0, ROWS)[:, None]
    if order is None:
        expert, left = tl.load(chosen + tile), 1
        pair = tile.to(tl.int64) + index
    else:
        expert, start, count, first_row = find_segment(starts, EXPERTS, tile, ROWS, 1)
        left = count - first_row
        pair = tl.load(order + start + first_row + index, index < left, 0)
    if (left > 0) & (tl.load(table + 3 * expert) != 0):
        data = _pointer(table + 3 * expert, first_data)
        steps = None if first_steps is None else _pointer(table + 3 * expert + 1, first_steps)
        rows = inputs + pair // SHARING * stride
        y, values = tl.full((ROWS, COLUMNS), 0.0, tl.float32), tl.full((ROWS, COLUMNS), 0.0, tl.float32)
        for block in range(0, INPUTS, DEPTH):
            column = block + tl.arange(0, DEPTH)[None, :]
            source, is_input = (column, column < INPUTS) if PART is None else load_order(data, column, PART)
            x = tl.load(rows + source, (index < left) & is_input, 0.0)
            weights = _load_expert(data, steps, output, is_output, block, PART, INPUTS, DEPTH)
            y = tl.dot(x, tl.trans(weights.to(x.dtype)), y, input_precision="ieee")
            if GATE is not None:
                weights = _load_expert(data, steps, OUTPUTS + output, is_output, block, PART, INPUTS, DEPTH)
                values = tl.dot(x, tl.trans(weights.to(x.dtype)), values, input_precision="ieee")
        if first_scales is not None:
            scales = _pointer(table + 3 * expert + 2, first_scales) + output
            y *= tl.load(scales, is_output, 0.0)[None, :]
            if GATE is not None:
                values *= tl.load(scales + OUTPUTS, is_output, 0.0)[None, :]
        if GATE is not None:
            y = activated(y, GATE) * values
        FIRST: tl.constexpr = 0 if PART is None else PART.first_output
        tl.store(result + pair * WIDTH + FIRST + output[None, :], y, (index < left) & is_output[None, :])


@jit("tokens")
def _sum_pairs(
    outputs, shares, residual, result, tokens,
    WIDTH: tl.constexpr, TAKEN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    take_turn(CHAINED)
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    exists = (token < tokens) & (column < WIDTH)
    y = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for rank in tl.static_range(TAKEN):
        pair = token * TAKEN + rank
        share = tl.load(shares + pair, token < tokens, 0.0)
        y += share * tl.load(outputs + pair * WIDTH + column, exists, 0.0).to(tl.float32)
    if residual is not None:
        y += tl.load(residual + token * WIDTH + column, exists, 0.0).to(tl.float32)
    tl.store(result + token * WIDTH + column, y, exists)
