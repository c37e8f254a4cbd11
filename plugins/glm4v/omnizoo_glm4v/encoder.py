"""The vision tower, and the projector that makes a token of each square of four patches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from einops import rearrange
from torch import Tensor

from omnizoo.layers import (
    MLP,
    BlockNames,
    BlockSpec,
    LayerNorm,
    Linear,
    TowerNames,
    TowerSpec,
    VisionTower,
    Weights,
    activation_named,
)
from omnizoo.plugin import CheckpointError, Encoder, Piece

_MERGE = 2
_BLOCK_NAMES = BlockNames(
    attention_norm="input_layernorm",
    qkv=("attention.query_key_value",),
    output="attention.dense",
    mlp_norm="post_attention_layernorm",
)
_TOWER_NAMES = TowerNames(
    patches="patch_embedding.proj",
    positions="patch_embedding.position_embedding.weight",
    class_token="patch_embedding.cls_embedding",
    blocks="transformer.layers",
    post_norm=None,
)


@dataclass(frozen=True, kw_only=True)
class VisionSpec:
    tower: TowerSpec
    image_size: int
    projector_width: int
    output_width: int
    output_divisor: float

    @property
    def tokens_across(self) -> int:
        return self.image_size // self.tower.patch_size // _MERGE

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        vision = config["vision_config"]
        side, patch, positions = vision["image_size"], vision["patch_size"], vision["num_positions"]
        if side % (patch * _MERGE) or positions != (side // patch) ** 2 + 1:
            raise CheckpointError(
                f"vision_config has image_size {side}, patch_size {patch} and num_positions {positions}. A side must "
                "be an even number of patches, and there must be a position for each patch and one more."
            )
        block = BlockSpec(
            width=vision["hidden_size"],
            num_heads=vision["num_heads"],
            mlp_width=vision["intermediate_size"],
            activation=activation_named(vision["hidden_act"]),
            eps=vision["layer_norm_eps"],
            norm_outputs=True,
            names=_BLOCK_NAMES,
        )
        tower = TowerSpec(
            block=block,
            num_layers=vision["num_hidden_layers"],
            patch_size=patch,
            num_positions=positions,
            names=_TOWER_NAMES,
            class_token_axes=2,
        )
        return cls(
            tower=tower,
            image_size=side,
            projector_width=config["ffn_hidden_size"],
            output_width=config["hidden_size"],
            output_divisor=vision["scaling_factor"],
        )


class VisionEncoder(Encoder):
    """A piece is a whole picture, `[3, side, side]`. Its output begins and ends with a learned row."""

    def __init__(self, spec: VisionSpec, weights: Weights) -> None:
        weights, width = weights / "transformer.vision", spec.output_width
        self.spec = spec
        self.kernels = weights.kernels
        self.tower = VisionTower(weights, spec.tower)
        self.merge = Linear(weights / "conv", (spec.tower.block.width, _MERGE, _MERGE), width)
        projector, widths = weights / "linear_proj", (width, spec.projector_width, width)
        self.linear = Linear(projector / "linear_proj", width, width, bias=False)
        self.norm = LayerNorm(projector / "norm1", width, 1e-5)
        self.mlp = MLP(projector, ["gate_proj", "dense_h_to_4h"], "dense_4h_to_h", widths, "silu", bias=False)
        self.opening, self.closing = (weights.tensor(name, 1, 1, width)[0] for name in ("boi", "eoi"))

    def encode(self, pieces: Sequence[Piece]) -> list[Tensor]:
        return [self._project(patches) for patches in self.tower([piece.values for piece in pieces])]

    def _project(self, patches: Tensor) -> Tensor:
        squares = rearrange(patches, "(h y w x) c -> (h w) (c y x)", w=self.spec.tokens_across, y=_MERGE, x=_MERGE)
        x = self.kernels.activation(self.norm(self.linear(self.merge(squares))), "gelu")
        return torch.cat([self.opening, self.mlp(x), self.closing]).div_(self.spec.output_divisor)
