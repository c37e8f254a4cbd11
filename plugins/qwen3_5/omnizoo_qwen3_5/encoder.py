"""The vision tower, and the merger that joins each token's patches."""

from collections.abc import Sequence

from torch import Tensor

from omnizoo.layers import MLP, BlockNames, LayerNorm, RotaryTower, RotaryTowerSpec, Weights
from omnizoo.plugin import Encoder, Piece

BLOCK_NAMES = BlockNames(
    attention_norm="norm1",
    qkv=("attn.qkv",),
    output="attn.proj",
    mlp_norm="norm2",
    up=("mlp.linear_fc1",),
    down="mlp.linear_fc2",
)


class VisionEncoder(Encoder):
    def __init__(self, spec: RotaryTowerSpec, output_width: int, weights: Weights) -> None:
        weights = weights / "model.visual"
        self.tower = RotaryTower(
            weights, spec, patches="patch_embed.proj", positions="pos_embed.weight", blocks="blocks"
        )
        self.joined_width = width = spec.block.width * spec.merge_size**2
        self.norm = LayerNorm(weights / "merger.norm", spec.block.width, spec.block.eps)
        self.mlp = MLP(weights / "merger", ["linear_fc1"], "linear_fc2", (width, width, output_width), "gelu")

    def encode(self, pieces: Sequence[Piece]) -> list[Tensor]:
        return self.tower([piece.values for piece in pieces], self._merge)

    def _merge(self, patches: Tensor) -> Tensor:
        return self.mlp(self.norm(patches).view(-1, self.joined_width))
