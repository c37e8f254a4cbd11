"""SigLIP, and the projector that averages its patches in squares."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from einops import reduce
from torch import Tensor

from omnizoo.layers import BlockSpec, RMSNorm, TowerSpec, VisionTower, Weights, activation_named
from omnizoo.plugin import Encoder, Piece

TOWER, PROJECTOR = "vision_tower.vision_model", "multi_modal_projector"


def tower_spec(vision: Mapping[str, Any]) -> TowerSpec:
    block = BlockSpec(
        width=vision.get("hidden_size", 768),
        num_heads=vision.get("num_attention_heads", 12),
        mlp_width=vision.get("intermediate_size", 3072),
        activation=activation_named(vision.get("hidden_act", "gelu_pytorch_tanh")),
        eps=vision.get("layer_norm_eps", 1e-6),
    )
    patch_size = vision.get("patch_size", 16)
    return TowerSpec(
        block=block,
        num_layers=vision.get("num_hidden_layers", 12),
        patch_size=patch_size,
        num_positions=(vision.get("image_size", 224) // patch_size) ** 2,
    )


class VisionEncoder(Encoder):
    def __init__(self, spec: TowerSpec, num_tokens: int, hidden_size: int, weights: Weights) -> None:
        projector, width = weights / PROJECTOR, spec.block.width
        self.kernels = weights.kernels
        self.tower = VisionTower(weights / TOWER, spec)
        self.norm = RMSNorm(projector / "mm_soft_emb_norm", width, spec.block.eps, offset=1.0)
        self.projection = projector.matrix("mm_input_projection_weight", width, hidden_size, transposed=True)
        self.side, self.pool = math.isqrt(num_tokens), math.isqrt(spec.num_positions // num_tokens)

    def encode(self, pieces: Sequence[Piece]) -> list[Tensor]:
        return [self._project(patches) for patches in self.tower([piece.values for piece in pieces])]

    def _project(self, patches: Tensor) -> Tensor:
        pooled = reduce(patches, "(h y w x) c -> (h w) c", "mean", h=self.side, y=self.pool, x=self.pool)
        return self.kernels.linear(self.norm(pooled), self.projection)
