"""The Triton back end. Most dense products are PyTorch's, which on a GPU means cuBLAS."""

from collections.abc import Sequence
from types import MappingProxyType

import torch
from torch import Tensor

from omnizoo.kernels.fusing import FusedBlock, FusedExperts, FusedHead
from omnizoo.kernels.interface import (
    Activation,
    AttentionRule,
    DeltaRule,
    ExpertWeights,
    FusedStep,
    Kernels,
    Matrix,
    PagedBatch,
    Quantization,
    Rotation,
    Window,
)
from omnizoo.kernels.prequantized import QuantizedWeight
from omnizoo.kernels.refined import RefinedMatrix
from omnizoo.kernels.triton import dense, heads, prequantized, quantized
from omnizoo.kernels.triton.decoder import TritonDecoder
from omnizoo.kernels.triton.delta_net import run_delta_rule
from omnizoo.kernels.triton.experts import addresses, mix_experts
from omnizoo.kernels.triton.launching import IS_INTERPRETED
from omnizoo.kernels.triton.paged import attend_to_cache
from omnizoo.kernels.triton.parts import PrequantizedMatrix, pack_parts
from omnizoo.kernels.triton.rows import activate, normalize, sigmoid_gate
from omnizoo.kernels.triton.sampling import choose_tokens
from omnizoo.kernels.triton.tiling import InterpreterTiling, Tiling
from omnizoo.kernels.triton.windows import attend_in_windows
from omnizoo.types import InputError


class TritonKernels(Kernels):
    """A step can be padded and captured in a CUDA graph.

    Its launches depend on shapes alone, a slot of -1 writes nothing, and a sequence of length 0 attends to zeros.
    Where tokens outnumber sequences, the last sequences may feed none, and the last tokens may belong to none.
    """

    name = "triton"
    _knows_all_matrices = True
    _choose_tokens = staticmethod(choose_tokens)
    fusable = MappingProxyType(
        {
            "attention": ("scale", "post_norm", "norm_bias", "head_norms", "output_gate", "rule", "rotation"),
            "delta_net": ("scale", "post_norm"),
            "gated_mlp": ("scale", "post_norm", "norm_bias"),
            "plain_mlp": ("scale", "post_norm", "norm_bias"),
            "cross_attention": ("scale", "post_norm", "norm_bias"),
            "head": ("norm_bias",),
            "experts": ("scale", "post_norm", "shared"),
        }
    )

    def __init__(self, device: torch.device | str, dtype: torch.dtype, tiling: Tiling | None = None) -> None:
        self.device = torch.device(device)
        self.dtype = dtype
        if self.device.type == "cpu" and not IS_INTERPRETED:
            raise InputError(
                'kernels="triton" needs a GPU. Leave kernels out, or to check them slowly on the CPU, '
                "start Python with TRITON_INTERPRET=1."
            )
        if IS_INTERPRETED and dtype == torch.bfloat16:
            raise InputError('Triton\'s interpreter cannot compute in bfloat16. Pass dtype="float32".')
        self._tiling = tiling or (InterpreterTiling() if IS_INTERPRETED else Tiling())

    def pack(self, weight: Tensor, quantization: Quantization | None = None) -> Matrix:
        if quantization is None:
            return dense.pack(weight, self.device)
        return quantized.pack(weight, quantization, self.device)

    def pack_quantized(self, parts: Sequence[QuantizedWeight | Tensor]) -> Matrix:
        return pack_parts(parts, self.device)

    def gather(self, matrix: Matrix, rows: Tensor) -> Tensor:
        if isinstance(matrix, PrequantizedMatrix):
            return prequantized.gather(self._tiling, matrix, rows, self.dtype)
        if isinstance(matrix, quantized.QuantizedMatrix):
            return quantized.gather(self._tiling, matrix, rows, self.dtype)
        return matrix.data[rows, : matrix.num_inputs].to(self.dtype)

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
        if isinstance(matrix, PrequantizedMatrix):
            return prequantized.multiply(self._tiling, x, matrix, bias, activation, residual)
        if isinstance(matrix, quantized.QuantizedMatrix):
            return quantized.multiply(self._tiling, x, matrix, bias, activation, residual)
        return dense.multiply(self._tiling, x, matrix, bias, activation, residual)

    def activation(self, x: Tensor, activation: Activation) -> Tensor:
        return activate(self._tiling, x, activation)

    def gated_activation(self, x: Tensor, activation: Activation) -> Tensor:
        return activate(self._tiling, x, activation, is_gated=True)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return normalize(self._tiling, x, weight, None, eps)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return normalize(self._tiling, x, weight, bias, eps)

    def rotate_(self, x: Tensor, rotation: Rotation) -> None:
        heads.rotate_(self._tiling, x, rotation)

    def attention(self, queries: Tensor, keys: Tensor, values: Tensor, windows: Sequence[Window]) -> Tensor:
        return attend_in_windows(self._tiling, queries, keys, values, windows)

    def paged_attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, batch: PagedBatch, cache: Tensor
    ) -> Tensor:
        return self.masked_attention(queries, keys, values, batch, cache, AttentionRule())

    def masked_attention(
        self,
        queries: Tensor,
        keys: Tensor | None,
        values: Tensor | None,
        batch: PagedBatch,
        cache: Tensor,
        rule: AttentionRule,
    ) -> Tensor:
        batch = batch.under(rule)
        if keys is not None and values is not None:
            heads.write_cache(self._tiling, keys, values, batch.slots, cache)
        return attend_to_cache(self._tiling, queries, batch, cache, rule)

    def write_cache(self, keys: Tensor, values: Tensor, slots: Tensor, cache: Tensor) -> None:
        heads.write_cache(self._tiling, keys, values, slots, cache)

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        return sigmoid_gate(self._tiling, x, gate.expand_as(x)[:, :, None])

    def gated_delta_rule(self, x: Tensor, gates: Tensor, rule: DeltaRule, batch: PagedBatch, states: Tensor) -> Tensor:
        return run_delta_rule(self._tiling, x, gates, rule, batch, states)

    def mix_experts(self, x: Tensor, scores: Tensor, experts: ExpertWeights) -> Tensor:
        return mix_experts(self._tiling, x, scores, experts)

    def fuse_blocks(self, blocks: Sequence[FusedBlock], head: FusedHead) -> FusedStep:
        for block in blocks:
            if isinstance(block, FusedExperts):
                addresses(block.experts)
        return TritonDecoder(self, self._tiling, blocks, head)
