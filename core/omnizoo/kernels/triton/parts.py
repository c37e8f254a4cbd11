# mypy: disable-error-code="import-untyped, no-untyped-def"
"""How a checkpoint's quantised weights lie on the device, and how a kernel widens a tile of them.

A matrix is one run of bytes, so an expert is found by one address. Each part of it, rows of one scheme, has a section
for each of its tensors. Levels of fewer than 8 bits are split: nibbles in one section, the bits above them in another.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import torch
import torch.nn.functional as F
import triton.language as tl
from torch import Tensor

from omnizoo.kernels.interface import Matrix
from omnizoo.kernels.prequantized import MIN_GROUP, QuantizedWeight, joined
from omnizoo.kernels.triton.launching import jit

_ALIGNMENT = 16
_PADDING = tl.constexpr(MIN_GROUP)
_WHOLE_ROW = 1 << 30
_FLOATS = MappingProxyType({torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16})


@dataclass(frozen=True, kw_only=True)
class Part:
    """A constant of the kernels that read it, which are thus compiled for each scheme and shape."""

    first_output: int
    outputs: int
    columns: int
    floats: Any
    """Triton's type for the scales and minimums, or for plain weights."""
    bits: int | None = None
    """None for plain weights."""
    is_float: bool = False
    group_size: int = _WHOLE_ROW
    block_size: int = _WHOLE_ROW
    zero: int | None = 0
    # Where each section starts, in bytes.
    levels: int = 0
    high_bits: int | None = None
    scales: int | None = None
    minimums: int | None = None
    zeros: int | None = None
    group_scales: int | None = None
    group_minimums: int | None = None
    order: int | None = None

    @property
    def itemsize(self) -> int:
        """The most bytes that a tile holds for each weight."""
        return 1 if self.bits else int(self.floats.itemsize)


@dataclass(frozen=True, kw_only=True, eq=False)
class PrequantizedMatrix(Matrix):
    parts: tuple[Part, ...]


def pack_parts(weights: Sequence[QuantizedWeight | Tensor], device: torch.device) -> PrequantizedMatrix:
    weights = joined(weights)
    parts, outputs, size = [], 0, 0
    for weight in weights:
        fields = _described(weight)
        for name, section_size in _section_sizes(weight).items():
            fields[name] = size
            size += section_size + -section_size % _ALIGNMENT
        parts.append(Part(first_output=outputs, outputs=weight.shape[0], **fields))
        outputs += weight.shape[0]
    data = torch.empty(size, dtype=torch.uint8, device=device)
    for weight, part in zip(weights, parts, strict=True):
        _fill(data, weight, part)
    return PrequantizedMatrix(data=data, parts=tuple(parts), num_outputs=outputs, num_inputs=weights[0].shape[1])


def parts_of(matrix: Matrix) -> tuple[Part, ...]:
    """A dense matrix is one plain part."""
    if isinstance(matrix, PrequantizedMatrix):
        return matrix.parts
    return (Part(first_output=0, outputs=matrix.num_outputs, **_described(matrix.data)),)


def _described(weight: QuantizedWeight | Tensor) -> dict[str, Any]:
    if isinstance(weight, Tensor):
        return {"columns": weight.shape[1], "floats": _FLOATS[weight.dtype]}
    scheme, group_size = weight.scheme, weight.scheme.group_size or _WHOLE_ROW
    return {
        "columns": weight.levels.shape[1],
        "floats": _FLOATS[scheme.scale_dtype],
        "bits": scheme.bits,
        "is_float": scheme.is_float,
        "group_size": group_size,
        "block_size": scheme.block_size or group_size,
        "zero": scheme.zero,
    }


def _section_sizes(weight: QuantizedWeight | Tensor) -> dict[str, int]:
    if isinstance(weight, Tensor):
        return {"levels": weight.nbytes}
    one_row = _sections(weight.take_rows(slice(1)), weight.levels.device)
    sizes = {name: len(weight.levels) * section.nbytes for name, section in one_row.items()}
    return sizes if weight.order is None else sizes | {"order": len(weight.order) * torch.int32.itemsize}


def _sections(weight: QuantizedWeight, device: torch.device) -> dict[str, Tensor]:
    sections, bits = {name: tensor.to(device) for name, tensor in weight.tensors().items()}, weight.scheme.bits
    levels = F.pad(sections["levels"].view(torch.uint8), (0, -weight.levels.shape[1] % MIN_GROUP))
    sections["levels"] = levels if bits == 8 else _in_bytes(levels & 15, 4)
    return sections | {"high_bits": _in_bytes(levels >> 4, bits - 4)} if bits in (5, 6) else sections


def _in_bytes(fields: Tensor, bits: int) -> Tensor:
    """The first of a byte's fields is its lowest."""
    return fields if bits == 8 else _in_bytes(fields[:, 0::2] | fields[:, 1::2] << bits, 2 * bits)


def _fill(data: Tensor, weight: QuantizedWeight | Tensor, part: Part) -> None:
    ends = dict(vars(part))

    def append(name: str, values: Tensor) -> None:
        start, ends[name] = ends[name], ends[name] + values.nbytes
        data[start : ends[name]].view(values.dtype).view(values.shape).copy_(values)

    if isinstance(weight, Tensor):
        append("levels", weight)
        return
    for slab in weight.slabs():
        if part.is_float and (slab.levels.view(torch.uint8) & 127).max() == 127:  # kernels would take it for 480
            raise ValueError("an FP8 weight is NaN, so the checkpoint is damaged; download it again")
        for name, values in _sections(slab, data.device).items():
            append(name, values)
    if weight.order is not None:
        append("order", weight.order.int())


@jit()
def load_order(data, column, PART: tl.constexpr):
    """The input that each column multiplies, and whether there is one."""
    source, exists = column, column < PART.columns
    if PART.order is not None:
        source = tl.load((data + PART.order).to(tl.pointer_type(tl.int32)) + column, exists, -1)
        exists = source >= 0
    return source, exists


@jit()
def load_part(data, row, is_row, start, PART: tl.constexpr, DEPTH: tl.constexpr):
    """The given rows from column `start` on, as exact floats. Columns past the end hold some finite value."""
    if PART.bits is None:
        column = start + tl.arange(0, DEPTH)[None, :]
        source = (data + PART.levels).to(tl.pointer_type(PART.floats)) + row[:, None] * PART.columns + column
        weights = tl.load(source, is_row[:, None] & (column < PART.columns), 0.0)
    else:
        # The most columns that always share a group, so that each scale is loaded once for them all.
        SPAN: tl.constexpr = DEPTH if PART.group_size % DEPTH == 0 else PART.group_size & -PART.group_size
        levels = tl.reshape(_load_levels(data, row, is_row, start, PART, DEPTH), (row.shape[0], DEPTH // SPAN, SPAN))
        first = start + SPAN * tl.arange(0, DEPTH // SPAN)[None, :]
        spans = row[:, None], first, is_row[:, None] & (first < PART.columns)
        if PART.zero is None:
            levels -= _load_shared(data + PART.zeros, spans, tl.uint8, PART.group_size, PART.columns)
        elif PART.zero != 0:
            levels -= PART.zero
        levels *= _load_by_group(data, spans, PART.scales, PART.group_scales, PART)
        if PART.minimums is not None:
            levels -= _load_by_group(data, spans, PART.minimums, PART.group_minimums, PART)
        weights = tl.reshape(levels, (row.shape[0], DEPTH))
    return weights


@jit()
def _load_levels(data, row, is_row, start, PART: tl.constexpr, DEPTH: tl.constexpr):
    PADDED: tl.constexpr = (PART.columns + _PADDING - 1) // _PADDING * _PADDING
    levels = _load_fields(data + PART.levels, row, is_row, start, 8 if PART.bits == 8 else 4, PADDED, DEPTH)
    if PART.high_bits is not None:
        levels |= _load_fields(data + PART.high_bits, row, is_row, start, PART.bits - 4, PADDED, DEPTH) << 4
    return _widened_fp8(levels) if PART.is_float else levels.to(tl.float32)


@jit()
def _load_fields(section, row, is_row, start, BITS: tl.constexpr, PADDED: tl.constexpr, DEPTH: tl.constexpr):
    TILE: tl.constexpr = DEPTH * BITS // 8
    STRIDE: tl.constexpr = PADDED * BITS // 8
    byte = start // DEPTH * TILE + tl.arange(0, TILE)[None, :]
    fields = tl.load(section + row[:, None] * STRIDE + byte, is_row[:, None] & (byte < STRIDE), 0)
    if BITS <= 4:
        fields = _halves(fields, 4)
    if BITS <= 2:
        fields = _halves(fields, 2)
    if BITS == 1:
        fields = _halves(fields, 1)
    return fields


@jit()
def _halves(fields, BITS: tl.constexpr):
    return tl.reshape(tl.join(fields & (2**BITS - 1), fields >> BITS), (fields.shape[0], 2 * fields.shape[1]))


@jit()
def _widened_fp8(levels):
    """Without FP8 instructions: e4m3's bits, moved into a float16, are its value over 256, subnormals included."""
    half = (levels & 128).to(tl.uint16) << 8 | (levels & 127).to(tl.uint16) << 7
    return half.to(tl.float16, bitcast=True).to(tl.float32) * 256


@jit()
def _load_by_group(data, spans, FLOATS: tl.constexpr, FACTORS: tl.constexpr, PART: tl.constexpr):
    values = _load_shared(data + FLOATS, spans, PART.floats, PART.block_size, PART.columns)
    if FACTORS is not None:
        values *= _load_shared(data + FACTORS, spans, tl.int8, PART.group_size, PART.columns)
    return values


@jit()
def _load_shared(section, spans, TYPE: tl.constexpr, SHARING: tl.constexpr, COLUMNS: tl.constexpr):
    """For each span of columns, its value from a section that has one for every SHARING columns."""
    row, first, exists = spans
    source = section.to(tl.pointer_type(TYPE)) + row * ((COLUMNS + SHARING - 1) // SHARING) + first // SHARING
    return tl.load(source, exists, 0.0).to(tl.float32)[:, :, None]
