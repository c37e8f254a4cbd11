"""The vision tower. Mergers turn its last layer, and a few earlier ones, into the columns of each token's row."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from einops import rearrange
from torch import Tensor
from torch.nn.functional import interpolate

from omnizoo.layers import (
    MLP,
    Block,
    BlockNames,
    BlockSpec,
    LayerNorm,
    Linear,
    Weights,
    activation_named,
    separate_windows,
)
from omnizoo.plugin import Encoder, Piece, Rotary, Rotation

_NAMES = BlockNames(
    attention_norm="norm1",
    qkv=("attn.qkv",),
    output="attn.proj",
    mlp_norm="norm2",
    up=("mlp.linear_fc1",),
    down="mlp.linear_fc2",
)


@dataclass(frozen=True, kw_only=True)
class VisionSpec:
    block: BlockSpec
    num_layers: int
    tapped_layers: tuple[int, ...]
    """Those whose outputs become further levels of features."""
    patch_size: int
    merge_size: int
    """A square of this many patches a side becomes one token."""
    frames_per_step: int
    num_positions: int
    rotary_base: float

    @property
    def token_side(self) -> int:
        """In pixels."""
        return self.patch_size * self.merge_size

    @classmethod
    def from_config(cls, vision: Mapping[str, Any]) -> Self:
        block = BlockSpec(
            width=vision.get("hidden_size", 1152),
            num_heads=vision.get("num_heads", 16),
            mlp_width=vision.get("intermediate_size", 4304),
            activation=activation_named(vision.get("hidden_act", "gelu_pytorch_tanh")),
            eps=1e-6,
            names=_NAMES,
        )
        return cls(
            block=block,
            num_layers=vision.get("depth", 27),
            tapped_layers=tuple(vision.get("deepstack_visual_indexes", (8, 16, 24))),
            patch_size=vision.get("patch_size", 16),
            merge_size=vision.get("spatial_merge_size", 2),
            frames_per_step=vision.get("temporal_patch_size", 2),
            num_positions=vision.get("num_position_embeddings", 2304),
            rotary_base=(vision.get("rope_parameters") or {}).get("rope_theta", 10000.0),
        )


class Merger:
    """Joins each token's patches. The norm covers one patch, or the joined ones."""

    def __init__(self, weights: Weights, spec: VisionSpec, output_width: int, *, norm_joined: bool) -> None:
        self.joined_width = width = spec.block.width * spec.merge_size**2
        self.norm_width = width if norm_joined else spec.block.width
        self.norm = LayerNorm(weights / "norm", self.norm_width, spec.block.eps)
        self.mlp = MLP(weights, ["linear_fc1"], "linear_fc2", (width, width, output_width), "gelu")

    def __call__(self, x: Tensor) -> Tensor:
        return self.mlp(self.norm(x.reshape(-1, self.norm_width)).view(-1, self.joined_width))


class VisionEncoder(Encoder):
    """A piece is one time step, `[frames, 3, height, width]`. A single frame stands for all frames of its step."""

    def __init__(self, spec: VisionSpec, output_width: int, weights: Weights) -> None:
        block, weights = spec.block, weights / "model.visual"
        self.spec = spec
        patch_shape = (3, spec.frames_per_step, spec.patch_size, spec.patch_size)
        self.embedding = Linear(weights / "patch_embed.proj", patch_shape, block.width)
        self.positions = weights.tensor("pos_embed.weight", spec.num_positions, block.width)
        self.blocks = [Block(weights / "blocks" / index, block) for index in range(spec.num_layers)]
        self.merger = Merger(weights / "merger", spec, output_width, norm_joined=False)
        self.taps = {
            layer: Merger(weights / "deepstack_merger_list" / index, spec, output_width, norm_joined=True)
            for index, layer in enumerate(spec.tapped_layers)
        }
        frequencies = Rotary.plain(block.head_size // 2, spec.rotary_base).inverse_frequencies
        self.frequencies = torch.tensor(frequencies, device=weights.kernels.device)

    def encode(self, pieces: Sequence[Piece]) -> list[Tensor]:
        patch = self.spec.patch_size
        grids = [(piece.values.shape[-2] // patch, piece.values.shape[-1] // patch) for piece in pieces]
        windows = separate_windows(map(math.prod, grids))
        angles = torch.cat([self._angles(grid) for grid in grids])
        rotation = Rotation(cos=angles.cos(), sin=angles.sin())
        x = torch.cat([self._embed(piece.values, grid) for piece, grid in zip(pieces, grids, strict=True)])
        levels = []
        for index, block in enumerate(self.blocks):
            x = block(x, windows, rotation)
            if index in self.taps:
                levels.append(self.taps[index](x))
        rows = torch.cat([self.merger(x), *levels], dim=1)
        return list(rows.split([math.prod(grid) // self.spec.merge_size**2 for grid in grids]))

    def _embed(self, frames: Tensor, grid: tuple[int, int]) -> Tensor:
        """The learned positions form a square, which is stretched over the grid of patches."""
        spec = self.spec
        frames = frames.expand(spec.frames_per_step, -1, -1, -1)
        patch, merge = spec.patch_size, spec.merge_size
        patches = rearrange(frames, "t c (h i y) (w j x) -> (h w i j) (c t y x)", i=merge, j=merge, y=patch, x=patch)
        square = rearrange(self.positions.float(), "(h w) c -> 1 c h w", h=math.isqrt(spec.num_positions))
        stretched = interpolate(square, grid, mode="bilinear", align_corners=True)[0]
        return self.embedding(patches).add_(self._by_token(stretched).to(frames.dtype))

    def _angles(self, grid: tuple[int, int]) -> Tensor:
        """Half of the rotating channels follow a patch's row, and half its column."""
        axes = [torch.arange(length, device=self.frequencies.device) for length in grid]
        places = self._by_token(torch.stack(torch.meshgrid(axes, indexing="ij")))
        return (places[..., None] * self.frequencies).flatten(1).contiguous()

    def _by_token(self, planes: Tensor) -> Tensor:
        """`[channels, down, across]` as `[patches, channels]`, with the patches of one token next to each other."""
        return rearrange(planes, "c (h i) (w j) -> (h w i j) c", i=self.spec.merge_size, j=self.spec.merge_size)
