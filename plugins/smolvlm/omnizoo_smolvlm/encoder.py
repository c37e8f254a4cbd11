"""A tile's road to rows of features: SigLIP, a pixel shuffle, and one projection."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from einops import rearrange
from torch import Tensor

from omnizoo.layers import BlockSpec, Linear, TowerSpec, VisionTower, Weights, activation_named
from omnizoo.plugin import Encoder, Piece

# transformers leaves these out of a saved config.
_VISION_DEFAULTS = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "image_size": 224,
    "patch_size": 32,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
}


@dataclass(frozen=True, kw_only=True)
class TileSpec:
    side: int
    """In pixels."""
    tower: TowerSpec
    shuffle: int
    """A square of this many patches a side becomes one row."""
    output_width: int

    @property
    def num_patches(self) -> int:
        return self.tower.num_positions

    @property
    def num_rows(self) -> int:
        return self.num_patches // self.shuffle**2

    @classmethod
    def from_config(cls, config: Mapping[str, Any], output_width: int) -> Self:
        vision = _VISION_DEFAULTS | config["vision_config"]
        block = BlockSpec(
            width=vision["hidden_size"],
            num_heads=vision["num_attention_heads"],
            mlp_width=vision["intermediate_size"],
            activation=activation_named(vision["hidden_act"]),
            eps=vision["layer_norm_eps"],
        )
        side, patch = vision["image_size"], vision["patch_size"]
        tower = TowerSpec(
            block=block, num_layers=vision["num_hidden_layers"], patch_size=patch, num_positions=(side // patch) ** 2
        )
        return cls(side=side, tower=tower, shuffle=config.get("scale_factor", 2), output_width=output_width)


class TileEncoder(Encoder):
    def __init__(self, tile: TileSpec, weights: Weights) -> None:
        self.tile = tile
        self.tower = VisionTower(weights / "model.vision_model", tile.tower)
        self.projection = Linear(
            weights / "model.connector.modality_projection.proj",
            tile.tower.block.width * tile.shuffle**2,
            tile.output_width,
            bias=False,
        )

    def encode(self, pieces: Sequence[Piece]) -> list[Tensor]:
        return [self.projection(self._shuffle(patches)) for patches in self.tower([piece.values for piece in pieces])]

    def _shuffle(self, patches: Tensor) -> Tensor:
        factor = self.tile.shuffle
        across = self.tile.side // self.tile.tower.patch_size // factor
        return rearrange(patches, "(h y w x) c -> (h w) (y x c)", w=across, y=factor, x=factor)
