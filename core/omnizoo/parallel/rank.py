"""One rank's model: the ordinary decoder, built on a shard, with kernels that complete its partial results."""

from collections.abc import Collection
from typing import Any, cast
from weakref import WeakSet

import torch
import torch.nn.functional as F
from torch import Tensor

from omnizoo.blocks.block import share_of
from omnizoo.kernels import Activation, Kernels, Matrix, Quantization
from omnizoo.layers.weights import LowRankUpdate, MatrixSpec, WeightSource
from omnizoo.model.architecture import Architecture, DecoderModules
from omnizoo.model.loading.blueprint import Blueprint
from omnizoo.model.loading.shard import Shard
from omnizoo.model.model import Model
from omnizoo.parallel.collectives import Collectives
from omnizoo.types import Kind


class RankKernels:
    """A back end whose products with cut matrices give whole results. All else is the back end's own."""

    fusable = ()  # a fused step has no place for the sums

    def __init__(self, own: Kernels, shard: Shard, collectives: Collectives) -> None:
        self.own = own
        self.summed: WeakSet[Matrix] = WeakSet()
        self.by_vocabulary: WeakSet[Matrix] = WeakSet()
        self._shard = shard
        self._collectives = collectives
        self._widths = [len(share_of(shard.decoder.spec.vocab_size, rank, shard.size)) for rank in range(shard.size)]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.own, name)

    def gather(self, matrix: Matrix, rows: Tensor) -> Tensor:
        if matrix not in self.by_vocabulary:
            return self.own.gather(matrix, rows)
        rows = rows - self._shard.tokens.start
        held = rows.clamp(0, matrix.num_outputs - 1)
        return self._collectives.sum_(self.own.gather(matrix, held).masked_fill_((held != rows)[:, None], 0))

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        bias: Tensor | None = None,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        if matrix in self.summed:
            y = self._collectives.sum_(self.own.linear(x, matrix).contiguous())
        elif matrix in self.by_vocabulary:
            padded = F.pad(self.own.linear(x, matrix), (0, max(self._widths) - matrix.num_outputs))
            parts = zip(self._collectives.gather(padded), self._widths, strict=True)
            y = torch.cat([part[:, :width] for part, width in parts], dim=1)
        else:
            return self.own.linear(x, matrix, bias, activation, residual)
        y = y if bias is None else y.add_(bias)  # after the sum, so that it counts once
        y = y if activation is None else self.own.activation(y, activation)
        return y if residual is None else y.add_(residual)

    def sum_over_ranks_(self, x: Tensor) -> Tensor:
        """For a block that adds up several cut products first, so as to sum once."""
        return self._collectives.sum_(x.contiguous())

    def fuse_decoder(self, weights: object) -> None:
        return None


class _MarkedWeights:
    """Tells the kernels which of a source's matrices are cut, and how."""

    def __init__(self, source: WeightSource, shard: Shard, kernels: RankKernels) -> None:
        self.kernels = source.kernels
        self._source, self._shard, self._marks = source, shard, kernels

    def tensor(self, name: str, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
        return self._source.tensor(name, shape, dtype)

    def matrix(self, spec: MatrixSpec) -> Matrix:
        matrix, (name, _) = self._source.matrix(spec), spec.shapes[0]
        if name in self._shard.summed:
            self._marks.summed.add(matrix)
        elif name in self._shard.by_vocabulary:
            self._marks.by_vocabulary.add(matrix)
        return matrix

    def update(self, module: str, outputs: int, inputs: int) -> LowRankUpdate | None:
        update = self._source.update(module, outputs, inputs)
        if update and f"{module}.weight" in self._shard.summed:
            self._marks.summed.add(update.down)
        return update


class RankModel(Model):
    """Its decoder must run in step with the other ranks'. Its encoders are whole, and run alone."""

    def __init__(
        self,
        blueprint: Blueprint,
        kinds: Collection[Kind],
        kernels: RankKernels,
        matrix_dtype: torch.dtype | None,
        quantization: Quantization | None,
        shard: Shard,
    ) -> None:
        self._rank_kernels = kernels
        super().__init__(blueprint, kinds, cast(Kernels, kernels), matrix_dtype, quantization, shard)

    def _load(self, architecture: Architecture, source: WeightSource) -> DecoderModules:
        return super()._load(architecture, _MarkedWeights(source, self._store.shard, self._rank_kernels))
