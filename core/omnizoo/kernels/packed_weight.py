"""A `QuantizedWeight` in as few bytes as its checkpoint takes, as `reference` keeps it and `cpu` reads it.

Every tensor is cut into panels of 32 outputs and stored `[panel, value, output]`. Levels are padded to steps of 32
columns, and four of them make a quad, one in each byte of a word. A step of integers is `bits` words. With 8 bits they
are its quads. Otherwise four words have the low nibbles of two quads each, and the rest have the higher bits. FP8
levels are kept in pairs.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from omnizoo.kernels.prequantized import QuantizedWeight, WeightScheme

PANEL_WIDTH = 32
STEP = 32
_CACHE_LINE = 64
_SLAB_VALUES = 1 << 20
_EACH_BYTE = 0x01010101


@dataclass(frozen=True, kw_only=True, eq=False)
class PackedWeight:
    scheme: WeightScheme
    num_outputs: int
    num_inputs: int
    num_columns: int
    data: Tensor
    """Bytes, of which the tensors are views."""
    tensors: dict[str, Tensor]
    order: Tensor | None
    """Int32."""

    @classmethod
    def of(cls, weight: QuantizedWeight, device: torch.device) -> "PackedWeight":
        scheme, (num_outputs, num_columns) = weight.scheme, weight.levels.shape
        if not num_outputs:
            raise ValueError("a quantised weight must have at least one row")
        if weight.order is not None:
            inputs = weight.order[weight.order >= 0].sort().values
            if not torch.equal(inputs, torch.arange(len(inputs))) or int(weight.order.min()) < -1:
                raise ValueError("the order of a quantised weight must name each input once")
        num_panels, num_steps = -(-num_outputs // PANEL_WIDTH), -(-num_columns // STEP)
        layout = scheme.tensors(num_columns)
        layout["levels"] = (
            (num_steps * STEP // 2, torch.int16) if scheme.is_float else (num_steps * scheme.bits, torch.int32)
        )
        sizes = [num_panels * PANEL_WIDTH * width * dtype.itemsize for width, dtype in layout.values()]
        data = torch.empty(sum(size + -size % _CACHE_LINE for size in sizes), dtype=torch.uint8, device=device)
        regions = data.split([size + -size % _CACHE_LINE for size in sizes])
        tensors = {
            name: region[:size].view(dtype).view(num_panels, width, PANEL_WIDTH)
            for (name, (width, dtype)), region, size in zip(layout.items(), regions, sizes, strict=True)
        }
        slab = max(1, _SLAB_VALUES // (PANEL_WIDTH * num_columns))
        for name, tensor in weight.tensors().items():
            for rows, panels in zip(tensor.split(slab * PANEL_WIDTH), tensors[name].split(slab), strict=True):
                panels.copy_(_packed_levels(rows, scheme) if name == "levels" else _panels(rows))
        order = None if weight.order is None else weight.order.to(device, torch.int32)
        return cls(
            scheme=scheme,
            num_outputs=num_outputs,
            num_inputs=weight.shape[1],
            num_columns=num_columns,
            data=data,
            tensors=tensors,
            order=order,
        )

    def take_rows(self, rows: Tensor) -> QuantizedWeight:
        taken = {name: tensor[rows // PANEL_WIDTH, :, rows % PANEL_WIDTH] for name, tensor in self.tensors.items()}
        words = taken["levels"] if self.scheme.bits == 8 else _quads(taken["levels"], self.scheme.bits)
        levels = words.contiguous().view(torch.float8_e4m3fn if self.scheme.is_float else torch.uint8)
        taken["levels"] = levels[:, : self.num_columns]
        return QuantizedWeight(scheme=self.scheme, order=None if self.order is None else self.order.long(), **taken)


def _panels(rows: Tensor) -> Tensor:
    if padding := -len(rows) % PANEL_WIDTH:
        rows = F.pad(rows, (0, 0, 0, padding))
    return torch.unflatten(rows, 0, (-1, PANEL_WIDTH)).transpose(1, 2)


def _packed_levels(levels: Tensor, scheme: WeightScheme) -> Tensor:
    # Always a copy, since a view of words must be aligned.
    padded = levels.new_zeros(len(levels), levels.shape[1] + -levels.shape[1] % STEP, dtype=torch.uint8)
    padded[:, : levels.shape[1]] = levels.view(torch.uint8)
    if scheme.is_float:
        if (padded & 0x7F).max() == 0x7F:
            raise ValueError("an FP8 weight is NaN, so the checkpoint is damaged; download it again")
        return _panels(padded.view(torch.int16))
    quads = _panels(padded.view(torch.int32))
    if scheme.bits == 8:
        return quads
    if int(largest := padded.max()) >> scheme.bits:
        raise ValueError(f"a level of {scheme.bits} bits cannot be {int(largest)}")
    quads = quads.contiguous().unflatten(1, (-1, STEP // 4))
    words = [_merged(quads & 15 * _EACH_BYTE, 4)]
    if extra := scheme.bits - 4:
        words.append(_merged(quads >> 4 & ((1 << extra) - 1) * _EACH_BYTE, extra))
    return torch.cat(words, dim=2).flatten(1, 2)


def _merged(fields: Tensor, bits: int) -> Tensor:
    """Consecutive words along axis 2, with `bits` bits in each byte, share a word. The first is lowest."""
    while bits < 8:
        fields, bits = fields[:, :, 0::2] | fields[:, :, 1::2] << bits, 2 * bits
    return fields


def _quads(words: Tensor, bits: int) -> Tensor:
    def fields(merged: Tensor, width: int) -> Tensor:
        shifts = torch.arange(0, 8, width, dtype=torch.int32, device=words.device)
        return (merged[..., None] >> shifts & ((1 << width) - 1) * _EACH_BYTE).flatten(1)

    steps = words.unflatten(1, (-1, bits))
    low = fields(steps[..., :4], 4)
    return low if bits == 4 else low | fields(steps[..., 4:], bits - 4) << 4
