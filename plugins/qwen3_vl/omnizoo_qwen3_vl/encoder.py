"""The vision tower. Mergers turn its last layer, and a few earlier ones, into the columns of each token's row."""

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


class Merger:
    """Joins each token's patches. The norm covers one patch, or the joined ones."""

    def __init__(self, weights: Weights, spec: RotaryTowerSpec, output_width: int, *, norm_joined: bool) -> None:
        self.joined_width = width = spec.block.width * spec.merge_size**2
        self.norm_width = width if norm_joined else spec.block.width
        self.norm = LayerNorm(weights / "norm", self.norm_width, spec.block.eps)
        self.mlp = MLP(weights, ["linear_fc1"], "linear_fc2", (width, width, output_width), "gelu")

    def __call__(self, x: Tensor) -> Tensor:
        return self.mlp(self.norm(x.reshape(-1, self.norm_width)).view(-1, self.joined_width))


class VisionEncoder(Encoder):
    def __init__(
        self, spec: RotaryTowerSpec, tapped_layers: Sequence[int], output_width: int, weights: Weights
    ) -> None:
        """The outputs of `tapped_layers` become further levels of features."""
        weights = weights / "model.visual"
        self.tower = RotaryTower(
            weights, spec, patches="patch_embed.proj", positions="pos_embed.weight", blocks="blocks"
        )
        self.merger = Merger(weights / "merger", spec, output_width, norm_joined=False)
        self.taps = {
            layer: Merger(weights / "deepstack_merger_list" / index, spec, output_width, norm_joined=True)
            for index, layer in enumerate(tapped_layers)
        }

    def encode(self, pieces: Sequence[Piece]) -> list[Tensor]:
        return self.tower([piece.values for piece in pieces], self.merger, self.taps)
