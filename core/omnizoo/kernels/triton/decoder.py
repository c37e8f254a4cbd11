"""A decoder step in few launches: residuals are added by the next norm, and rotary positions by the cache's writer."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from omnizoo.kernels.fusing import FusedAttention, FusedBlock, FusedGatedMLP, FusedHead, Projection
from omnizoo.kernels.interface import Cache, Kernels, PagedBatch, Rotation
from omnizoo.kernels.triton.heads import rotate_and_write
from omnizoo.kernels.triton.paged import attend_to_cache
from omnizoo.kernels.triton.rows import add_and_normalize
from omnizoo.kernels.triton.tiling import Tiling


@dataclass(frozen=True, eq=False)
class TritonDecoder:
    kernels: Kernels
    tiling: Tiling
    blocks: Sequence[FusedBlock]
    head: FusedHead

    def __call__(
        self, embeddings: Tensor, rotation: Rotation, batch: PagedBatch, cache: Cache, output_rows: Tensor
    ) -> tuple[Tensor, Tensor]:
        readers: list[FusedBlock | FusedHead] = [*self.blocks, self.head]
        layers = iter(cache)
        x, y = embeddings, self.kernels.rms_norm(embeddings, readers[0].norm, readers[0].norm_eps)
        for block, reader in zip(self.blocks, readers[1:], strict=True):
            if isinstance(block, FusedAttention):
                y = self._attend(block, y, rotation, batch, next(layers))
            else:
                assert isinstance(block, FusedGatedMLP)
                gated = self.kernels.gated_activation(self._project(y, block.gate_up), block.activation)
                y = self._project(gated, block.down)
            x, y = add_and_normalize(self.tiling, x, y, block.scale, reader.norm, reader.norm_eps)
        hidden = y.index_select(0, output_rows)
        return hidden, self._project(hidden, self.head.output)

    def _attend(self, block: FusedAttention, x: Tensor, rotation: Rotation, batch: PagedBatch, pages: Tensor) -> Tensor:
        qkv = self._project(x, block.qkv).unflatten(1, (-1, block.head_size))
        queries = rotate_and_write(self.tiling, qkv, rotation, batch.slots, pages, block.head_norms, block.norm_eps)
        return self._project(attend_to_cache(self.tiling, queries, batch, pages), block.output)

    def _project(self, x: Tensor, projection: Projection) -> Tensor:
        return self.kernels.linear(x, projection.matrix, projection.bias)
