"""A decoder step in few launches: residuals are added by the next norm, and rotary positions by the cache's writer."""

from dataclasses import dataclass

from torch import Tensor

from omnizoo.kernels.interface import DecoderWeights, Kernels, PagedBatch, Projection, Rotation
from omnizoo.kernels.triton.heads import rotate_and_write
from omnizoo.kernels.triton.paged import attend_to_cache
from omnizoo.kernels.triton.rows import add_and_normalize
from omnizoo.kernels.triton.tiling import Tiling


@dataclass(frozen=True, eq=False)
class TritonDecoder:
    kernels: Kernels
    tiling: Tiling
    weights: DecoderWeights

    def __call__(
        self, embeddings: Tensor, rotation: Rotation, batch: PagedBatch, cache: Tensor, output_rows: Tensor
    ) -> tuple[Tensor, Tensor]:
        kernels, tiling, weights = self.kernels, self.tiling, self.weights
        scale, eps = weights.branch_scale, weights.norm_eps
        norms = [*(layer.attention_norm for layer in weights.layers), weights.final_norm]
        x, y = embeddings, kernels.rms_norm(embeddings, norms[0], eps)
        for index, layer in enumerate(weights.layers):
            pages = cache[index]
            qkv = self._project(y, layer.qkv).unflatten(1, (-1, weights.head_size))
            queries = rotate_and_write(tiling, qkv, rotation, batch.slots, pages, layer.head_norms, eps)
            y = attend_to_cache(tiling, queries, batch, pages)
            x, y = add_and_normalize(tiling, x, self._project(y, layer.output), scale, layer.mlp_norm, eps)
            y = kernels.gated_activation(self._project(y, layer.gate_up), weights.activation)
            x, y = add_and_normalize(tiling, x, self._project(y, layer.down), scale, norms[index + 1], eps)
        hidden = y.index_select(0, output_rows)
        return hidden, self._project(hidden, weights.head)

    def _project(self, x: Tensor, projection: Projection) -> Tensor:
        return self.kernels.linear(x, projection.matrix, projection.bias)
