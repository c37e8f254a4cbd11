"""Plain PyTorch: the definition that other back ends are tested against, and the fallback on any device."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from omnizoo.kernels.interface import PAGE_SIZE, Activation, Kernels, Matrix, PagedBatch, Rotation, Window

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": F.relu,
    "silu": F.silu,
}

# Weights are widened a slab at a time, so that a large head is never held twice.
_SLAB_VALUES = 1 << 22


class ReferenceKernels(Kernels):
    name = "reference"

    def __init__(self, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32) -> None:
        self.device = torch.device(device)
        self.dtype = dtype

    def pack(self, weight: Tensor) -> Matrix:
        return Matrix(data=weight.to(self.device, copy=True), num_outputs=weight.shape[0], num_inputs=weight.shape[1])

    def gather(self, matrix: Matrix, rows: Tensor) -> Tensor:
        return matrix.data[rows].to(self.dtype)

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        bias: Tensor | None = None,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        if matrix.data.dtype == x.dtype:
            y = F.linear(x, matrix.data)
        else:
            slabs = matrix.data.split(max(1, _SLAB_VALUES // matrix.num_inputs))
            y = torch.cat([F.linear(x, slab.to(x.dtype)) for slab in slabs], dim=1)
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


def _attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None) -> Tensor:
    # With a batch axis PyTorch takes its tiled kernel, which builds no score matrix.
    q, k, v = (x.transpose(0, 1)[None] for x in (queries, keys, values))
    return F.scaled_dot_product_attention(q, k, v, attn_mask=mask, enable_gqa=True)[0].transpose(0, 1)
