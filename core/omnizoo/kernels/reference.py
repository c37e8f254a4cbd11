"""Plain PyTorch: the definition that other back ends are tested against, and the fallback on any device."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from omnizoo.kernels.interface import PAGE_SIZE, Activation, Kernels, Matrix, PagedBatch, Quantization, Rotation, Window
from omnizoo.kernels.packed_weight import PackedWeight
from omnizoo.kernels.prequantized import QuantizedWeight, joined
from omnizoo.kernels.quantization import check_quantization, quantize, rotated, round_rows, whole_numbers
from omnizoo.kernels.refined import RefinedMatrix

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": F.relu,
    "silu": F.silu,
}

# Weights are widened a slab at a time, so that a large head is never held twice.
_SLAB_VALUES = 1 << 22


@dataclass(frozen=True, kw_only=True, eq=False)
class _QuantizedMatrix(Matrix):
    quantization: Quantization
    scales: Tensor


@dataclass(frozen=True, kw_only=True, eq=False)
class _PrequantizedMatrix(Matrix):
    """`data` is that of the first part."""

    parts: Sequence[PackedWeight | Tensor]

    def take_rows(self, rows: Tensor) -> Tensor:
        if not ((rows >= 0) & (rows < self.num_outputs)).all():
            raise ValueError("rows must lie inside the matrix")
        result = torch.empty(len(rows), self.num_inputs, dtype=torch.float32, device=rows.device)
        for part in self.parts:
            count = len(part) if isinstance(part, Tensor) else part.num_outputs
            if len(own := rows[is_own := (rows >= 0) & (rows < count)]):
                result[is_own] = part[own].float() if isinstance(part, Tensor) else part.take_rows(own).dequantize()
            rows = rows - count
        return result

    def slabs(self) -> Iterator[Tensor]:
        rows = torch.arange(self.num_outputs, device=self.data.device)
        return map(self.take_rows, rows.split(max(1, _SLAB_VALUES // self.num_inputs)))


class ReferenceKernels(Kernels):
    name = "reference"

    def __init__(self, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32) -> None:
        self.device = torch.device(device)
        self.dtype = dtype
        # A subclass with products of its own knows only the matrices that `pack` makes.
        self._knows_all_matrices = all(
            getattr(type(self), name) is getattr(ReferenceKernels, name) for name in ("pack", "gather", "linear")
        )

    def pack(self, weight: Tensor, quantization: Quantization | None = None) -> Matrix:
        num_outputs, num_inputs = weight.shape
        if quantization is None:
            return Matrix(data=weight.to(self.device, copy=True), num_outputs=num_outputs, num_inputs=num_inputs)
        check_quantization(quantization)
        slabs = [quantize(slab.to(self.device), quantization) for slab in _slabs(weight)]
        data, scales = (torch.cat(parts) for parts in zip(*slabs, strict=True))
        return _QuantizedMatrix(
            data=data, scales=scales, num_outputs=num_outputs, num_inputs=num_inputs, quantization=quantization
        )

    def pack_quantized(self, parts: Sequence[QuantizedWeight | Tensor]) -> Matrix:
        if not self._knows_all_matrices:
            return super().pack_quantized(parts)
        packed = [
            part.to(self.device, copy=True) if isinstance(part, Tensor) else PackedWeight.of(part, self.device)
            for part in joined(parts)
        ]
        num_outputs, num_inputs = sum(part.shape[0] for part in parts), parts[0].shape[1]
        return _PrequantizedMatrix(data=packed[0].data, parts=packed, num_outputs=num_outputs, num_inputs=num_inputs)

    def gather(self, matrix: Matrix, rows: Tensor) -> Tensor:
        if isinstance(matrix, _PrequantizedMatrix):
            return matrix.take_rows(rows).to(self.dtype)
        if isinstance(matrix, _QuantizedMatrix):
            weights = rotated(whole_numbers(matrix.data[rows], matrix.quantization)) * matrix.scales[rows, None]
            return weights[:, : matrix.num_inputs].to(self.dtype).contiguous()
        return matrix.data[rows].to(self.dtype)

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        bias: Tensor | None = None,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        if isinstance(matrix, RefinedMatrix):
            return matrix.multiply(self, x, bias, activation, residual)
        if isinstance(matrix, _QuantizedMatrix):
            values, scales = round_rows(x)
            sums = [F.linear(values, whole_numbers(slab, matrix.quantization)) for slab in _slabs(matrix.data)]
            y = (torch.cat(sums, dim=1) * scales[:, None] * matrix.scales).to(x.dtype)
        elif isinstance(matrix, _PrequantizedMatrix):
            y = torch.cat([F.linear(x, slab.to(x.dtype)) for slab in matrix.slabs()], dim=1)
        elif matrix.data.dtype == x.dtype:
            y = F.linear(x, matrix.data)
        else:
            y = torch.cat([F.linear(x, slab.to(x.dtype)) for slab in _slabs(matrix.data)], dim=1)
        if bias is not None:
            y += bias
        if activation is not None:
            y = self.activation(y, activation)
        return y if residual is None else y.add_(residual)

    def activation(self, x: Tensor, activation: Activation) -> Tensor:
        return _ACTIVATIONS[activation](x)

    def gated_activation(self, x: Tensor, activation: Activation) -> Tensor:
        gate, values = x.chunk(2, dim=1)
        return self.activation(gate, activation) * values

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        wide = x.float()
        return weight * (wide * torch.rsqrt(wide.square().mean(dim=1, keepdim=True) + eps)).to(x.dtype)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return F.layer_norm(x, weight.shape, weight, bias, eps)

    def rotate_(self, x: Tensor, rotation: Rotation) -> None:
        cos, sin = rotation.cos[:, None], rotation.sin[:, None]
        pairs = cos.shape[-1]
        if rotation.style == "neox":
            u, v = x[..., :pairs], x[..., pairs : 2 * pairs]
        else:
            u, v = x[..., 0 : 2 * pairs : 2], x[..., 1 : 2 * pairs : 2]
        u[:], v[:] = u * cos - v * sin, v * cos + u * sin

    def attention(self, queries: Tensor, keys: Tensor, values: Tensor, windows: Sequence[Window]) -> Tensor:
        result = queries.new_empty(queries.shape)
        for window in windows:
            asking, seen = slice(window.query_start, window.query_stop), slice(window.key_start, window.key_stop)
            result[asking] = _attend(queries[asking], keys[seen], values[seen])
        return result.flatten(1)

    def paged_attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, batch: PagedBatch, cache: Tensor
    ) -> Tensor:
        stored = cache.view(2, -1, *keys.shape[1:])  # [key or value, slot, kv_heads, head_size]
        stored[:, batch.slots] = torch.stack([keys, values]).to(cache.dtype)
        result = queries.new_empty(queries.shape)
        starts = batch.query_starts.tolist()
        for pages, length, start, stop in zip(
            batch.page_table, batch.lengths.tolist(), starts, starts[1:], strict=False
        ):
            tokens = torch.arange(length, device=self.device)
            seen_keys, seen_values = stored[:, pages[tokens // PAGE_SIZE] * PAGE_SIZE + tokens % PAGE_SIZE].to(
                self.dtype
            )
            causal = tokens <= tokens[length - (stop - start) :, None]
            result[start:stop] = _attend(queries[start:stop], seen_keys, seen_values, causal)
        return result.flatten(1)


def _slabs(rows: Tensor) -> Sequence[Tensor]:
    return torch.split(rows, max(1, _SLAB_VALUES // rows.shape[1]))


def _attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None) -> Tensor:
    # With a batch axis PyTorch takes its tiled kernel, which builds no score matrix.
    q, k, v = (x.transpose(0, 1)[None] for x in (queries, keys, values))
    return F.scaled_dot_product_attention(q, k, v, attn_mask=mask, enable_gqa=True)[0].transpose(0, 1)
