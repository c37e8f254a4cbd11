"""The vision towers. All are SigLIP; they differ in their tensors' names and in how a patch finds its position."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import torch
from einops import rearrange
from torch import Tensor
from torch.nn.functional import interpolate, pad

from omnizoo.layers import BlockNames, BlockSpec, TowerNames, TowerSpec, VisionTower, Weights, activation_named
from omnizoo.plugin import Checkpoint, Piece


@dataclass(frozen=True, kw_only=True, eq=False)
class Crop(Piece):
    """An overview, a slice or a frame, `[3, height, width]`."""

    grid: tuple[int, int]
    """Patches down and across."""
    length: int
    """The patches that the tower works on, padding included."""


class GridTower:
    """A patch takes the position embedding of the cell that it falls in, when the table is laid over the crop."""

    pads_crops = False
    """Whether each crop is padded to the longest of its picture."""

    def __init__(self, weights: Weights, spec: TowerSpec) -> None:
        self.tower = VisionTower(weights, spec)
        self.side = math.isqrt(spec.num_positions)

    @staticmethod
    def read_spec(checkpoint: Checkpoint) -> TowerSpec:
        vision = checkpoint.config.get("vision_config") or {}
        block = BlockSpec(
            width=vision.get("hidden_size", 1152),
            num_heads=vision.get("num_attention_heads", 16),
            mlp_width=vision.get("intermediate_size", 4304),
            activation=activation_named(vision.get("hidden_act", "gelu_pytorch_tanh")),
            eps=vision.get("layer_norm_eps", 1e-6),
        )
        patch_size = vision.get("patch_size", 14)
        return TowerSpec(
            block=block,
            num_layers=vision.get("num_hidden_layers", 27) - checkpoint.config.get("drop_vision_last_layer", True),
            patch_size=patch_size,
            num_positions=(vision.get("image_size", 980) // patch_size) ** 2,
        )

    def __call__(self, crops: Sequence[Crop]) -> list[Tensor]:
        """`[patches, width]` for each crop."""
        positions = cache(self._positions)
        return self.tower([crop.values for crop in crops], [positions(*crop.grid) for crop in crops])

    def _positions(self, down: int, across: int) -> Tensor:
        cells = self._cells(down)[:, None] * self.side + self._cells(across)
        return self.tower.positions[cells.flatten().to(self.tower.positions.device, non_blocking=True)]

    def _cells(self, count: int) -> Tensor:
        """`i * side // count`, but one lower at some ties: the models were trained with this float32 rounding."""
        step = (1 / torch.tensor(count, dtype=torch.float32)).item()
        edges = torch.arange(1 / self.side, 1.0, 1 / self.side, dtype=torch.float32)
        return torch.bucketize(torch.arange(0, 1 - 1e-6, step, dtype=torch.float32), edges, right=True)


class LineTower(GridTower):
    """Sees a crop as one line of patches, followed by blank ones that take part in attention."""

    pads_crops = True

    def __call__(self, crops: Sequence[Crop]) -> list[Tensor]:
        side = self.tower.spec.patch_size
        lines = [rearrange(crop.values, "c (h y) x -> c y (h x)", y=side) for crop in crops]
        lines = [pad(line, (0, crop.length * side - line.shape[-1])) for line, crop in zip(lines, crops, strict=True)]
        outputs = self.tower(lines, [self._positions(1, crop.length) for crop in crops])
        return [rows[: math.prod(crop.grid)] for rows, crop in zip(outputs, crops, strict=True)]


class TimmTower(GridTower):
    """Has timm's names, and resizes the position table to the crop."""

    @staticmethod
    def read_spec(checkpoint: Checkpoint) -> TowerSpec:
        """The config only names the tower, so the sizes are the tensors', or else the published ones."""
        shapes = checkpoint.tensor_shapes
        _, num_positions, width = shapes.get("vpm.pos_embed", (1, 729, 1152))
        block = BlockSpec(
            width=width,
            num_heads=width // 72,
            mlp_width=shapes.get("vpm.blocks.0.mlp.fc1.bias", (4304,))[0],
            activation="gelu",
            eps=1e-6,
            names=BlockNames(attention_norm="norm1", qkv=("attn.qkv",), output="attn.proj", mlp_norm="norm2"),
        )
        return TowerSpec(
            block=block,
            num_layers=len({name.split(".")[2] for name in shapes if name.startswith("vpm.blocks.")}) or 26,
            patch_size=checkpoint.config.get("patch_size", 14),
            num_positions=num_positions,
            names=TowerNames(patches="patch_embed.proj", positions="pos_embed", blocks="blocks", post_norm="norm"),
            position_axes=3,
        )

    def _positions(self, down: int, across: int) -> Tensor:
        table = rearrange(self.tower.positions, "(h w) c -> 1 c h w", h=self.side)
        resized = interpolate(table.float(), (down, across), mode="bicubic", antialias=True)
        return rearrange(resized, "1 c h w -> (h w) c").to(table.dtype)
