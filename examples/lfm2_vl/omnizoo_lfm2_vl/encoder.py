"""SigLIP 2 at any resolution, and the projector that makes one token of each square of patches."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from omnizoo import layers, plugin


class Encoder(plugin.Encoder):
    def __init__(self, config: Mapping[str, Any], hidden_size: int, weights: layers.Weights) -> None:
        vision, projector = config["vision_config"], weights / "model.multi_modal_projector"
        block = layers.BlockSpec(
            width=vision["hidden_size"],
            num_heads=vision["num_attention_heads"],
            mlp_width=vision["intermediate_size"],
            activation=layers.activation_named(vision["hidden_act"]),
            eps=vision["layer_norm_eps"],
        )
        tower = layers.TowerSpec(
            block=block,
            num_layers=vision["num_hidden_layers"],
            patch_size=vision["patch_size"],
            num_positions=vision["num_patches"],
            flat_patches=True,
        )
        self.tower = layers.VisionTower(weights / "model.vision_tower", tower)
        self.merge = config["downsample_factor"]
        widths = (block.width * self.merge**2, config["projector_hidden_size"], hidden_size)
        has_norm, activation = (
            config["projector_use_layernorm"],
            layers.activation_named(config["projector_hidden_act"]),
        )
        self.norm = layers.LayerNorm(projector / "layer_norm", widths[0], 1e-5) if has_norm else None
        self.mlp = layers.MLP(projector, ["linear_1"], "linear_2", widths, activation, bias=config["projector_bias"])

    def encode(self, pieces: Sequence[plugin.Piece]) -> list[Tensor]:
        images = [piece.values for piece in pieces]
        grids = [[length // self.tower.spec.patch_size for length in image.shape[1:]] for image in images]
        outputs = self.tower(images, [self._positions(grid) for grid in grids])
        return [self._project(patches, across) for patches, (_, across) in zip(outputs, grids, strict=True)]

    def _positions(self, grid: Sequence[int]) -> Tensor:
        """The learned table is a square, which is stretched over the image's patches."""
        table = self.tower.positions
        square = rearrange(table.float(), "(h w) c -> 1 c h w", h=math.isqrt(len(table)))
        return rearrange(F.interpolate(square, grid, mode="bilinear", antialias=True), "1 c h w -> (h w) c").to(table)

    def _project(self, patches: Tensor, across: int) -> Tensor:
        x = rearrange(patches, "(h y w x) c -> (h w) (y x c)", y=self.merge, x=self.merge, w=across // self.merge)
        return self.mlp(self.norm(x) if self.norm else x)
