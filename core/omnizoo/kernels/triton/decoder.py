"""A decoder step in few launches: residuals are added by the next norm, and rotary positions by the cache's writer."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from omnizoo.kernels.fusing import (
    FusedAttention,
    FusedBlock,
    FusedCrossAttention,
    FusedDeltaNet,
    FusedExperts,
    FusedGatedMLP,
    FusedHead,
    FusedPlainMLP,
    Projection,
    SharedExpert,
)
from omnizoo.kernels.interface import Activation, Cache, Kernels, Matrix, PagedBatch, Rotation
from omnizoo.kernels.triton import dense
from omnizoo.kernels.triton.experts import mix_experts
from omnizoo.kernels.triton.heads import rotate_and_write
from omnizoo.kernels.triton.paged import attend_to_cache
from omnizoo.kernels.triton.rows import add_and_normalize, normalize, sigmoid_gate
from omnizoo.kernels.triton.tiling import Tiling


@dataclass(frozen=True, eq=False)
class TritonDecoder:
    kernels: Kernels
    tiling: Tiling
    blocks: Sequence[FusedBlock]
    head: FusedHead

    def __call__(
        self, embeddings: Tensor, rotations: Sequence[Rotation], batch: PagedBatch, cache: Cache, output_rows: Tensor
    ) -> tuple[Tensor, Tensor]:
        readers: list[FusedBlock | FusedHead] = [*self.blocks, self.head]
        layers, first = iter(cache), readers[0]
        x, y = embeddings, normalize(self.tiling, embeddings, first.norm, first.norm_bias, first.norm_eps)
        for block, reader in zip(self.blocks, readers[1:], strict=True):
            if isinstance(block, FusedAttention):
                y = self._attend(block, y, rotations[block.rotation], batch, next(layers))
            elif isinstance(block, FusedCrossAttention):
                y = self._attend_across(block, y, batch, next(layers))
            elif isinstance(block, FusedPlainMLP):
                y = self._project(self.kernels.linear(y, block.up.matrix, block.up.bias, block.activation), block.down)
            elif isinstance(block, FusedDeltaNet):
                y = self._recur(block, y, batch, next(layers))
            elif isinstance(block, FusedExperts):
                y = self._mix(block, y)
            else:
                assert isinstance(block, FusedGatedMLP)
                y = self._feed_forward(block, y, block.activation)
            x, y = add_and_normalize(self.tiling, x, y, block, reader)
        hidden = y.index_select(0, output_rows)
        return hidden, self._project(hidden, self.head.output)

    def _attend(self, block: FusedAttention, x: Tensor, rotation: Rotation, batch: PagedBatch, pages: Tensor) -> Tensor:
        batch = batch.under(block.rule)
        qkv = self._project(x, block.qkv).unflatten(1, (-1, block.head_size))
        queries = rotate_and_write(
            self.tiling, qkv, rotation, batch.slots, pages, block.head_norms, block.norm_eps, block.output_gate
        )
        y = attend_to_cache(self.tiling, queries, batch, pages, block.rule)
        if block.output_gate:
            y = sigmoid_gate(self.tiling, y, qkv[:, 1 : 2 * block.num_heads : 2])
        return self._project(y, block.output)

    def _attend_across(self, block: FusedCrossAttention, x: Tensor, batch: PagedBatch, pages: Tensor) -> Tensor:
        queries = self._project(x, block.query).unflatten(1, (-1, block.head_size))
        return self._project(self.kernels.masked_attention(queries, None, None, batch, pages, block.rule), block.output)

    def _recur(self, block: FusedDeltaNet, x: Tensor, batch: PagedBatch, states: Tensor) -> Tensor:
        inputs, gates = self._project(x, block.inputs), self._project(x, block.gates)
        return self._project(self.kernels.gated_delta_rule(inputs, gates, block.rule, batch, states), block.output)

    def _mix(self, block: FusedExperts, x: Tensor) -> Tensor:
        shared = None
        if block.shared is not None:
            shared = self._feed_forward(block.shared, x, block.experts.activation)
            shared = self.kernels.sigmoid_gate(shared, self._project(x, block.shared.gate))
        return mix_experts(self.tiling, x, self._project(x, block.router), block.experts, shared)

    def _feed_forward(self, mlp: FusedGatedMLP | SharedExpert, x: Tensor, activation: Activation) -> Tensor:
        if type(matrix := mlp.gate_up.matrix) is Matrix:
            y = dense.multiply(self.tiling, x, matrix, mlp.gate_up.bias, activation, is_gated=True)
        else:
            y = self.kernels.gated_activation(self._project(x, mlp.gate_up), activation)
        return self._project(y, mlp.down)

    def _project(self, x: Tensor, projection: Projection) -> Tensor:
        return self.kernels.linear(x, projection.matrix, projection.bias)
