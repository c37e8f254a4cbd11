"""A vision transformer for any resolution. Patches rotate by their row and column, and squares of them are tokens."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Literal, Self, TypeAlias

import torch
from einops import rearrange
from torch import Tensor
from torch.nn.functional import interpolate

from omnizoo.kernels import Rotation
from omnizoo.layers.activations import activation_named
from omnizoo.layers.linear import Linear
from omnizoo.layers.transformer import Block, BlockNames, BlockSpec, separate_windows
from omnizoo.layers.weights import Weights

Merger: TypeAlias = Callable[[Tensor], Tensor]
"""From `[patches, width]`, with the patches of one token next to each other, to `[tokens, columns]`."""


@dataclass(frozen=True, kw_only=True)
class RotaryTowerSpec:
    block: BlockSpec
    num_layers: int
    patch_size: int
    merge_size: int
    """A square of this many patches a side becomes one token."""
    frames_per_step: int
    """A patch is this many frames deep."""
    num_positions: int
    """Rows of the position table, which is a square."""
    rotary_base: float
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    """How the position table is stretched over a grid of patches. Likewise `align_corners`."""
    align_corners: bool = True

    @property
    def token_side(self) -> int:
        """In pixels."""
        return self.patch_size * self.merge_size

    @classmethod
    def from_config(cls, vision: Mapping[str, Any], names: BlockNames) -> Self:
        """Read a transformers vision config that has `depth` and `spatial_merge_size`."""
        block = BlockSpec(
            width=vision.get("hidden_size", 1152),
            num_heads=vision.get("num_heads", 16),
            mlp_width=vision.get("intermediate_size", 4304),
            activation=activation_named(vision.get("hidden_act", "gelu_pytorch_tanh")),
            eps=1e-6,
            names=names,
        )
        return cls(
            block=block,
            num_layers=vision.get("depth", 27),
            patch_size=vision.get("patch_size", 16),
            merge_size=vision.get("spatial_merge_size", 2),
            frames_per_step=vision.get("temporal_patch_size", 2),
            num_positions=vision.get("num_position_embeddings", 2304),
            rotary_base=(vision.get("rope_parameters") or {}).get("rope_theta", 10000.0),
        )


class RotaryTower:
    def __init__(
        self,
        weights: Weights,
        spec: RotaryTowerSpec,
        *,
        patches: str,
        patch_norm: str | None = None,
        positions: str | None,
        blocks: str,
    ) -> None:
        """The keywords name the patches' convolution, a norm after it, the position table and the list of blocks."""
        block = spec.block
        self.spec = spec
        self.patches = Linear(weights / patches, (3, spec.frames_per_step, *[spec.patch_size] * 2), block.width)
        self.patch_norm = block.norm(weights / patch_norm, block.width, block.eps) if patch_norm else None
        self.positions = weights.tensor(positions, spec.num_positions, block.width) if positions else None
        self.blocks = [Block(weights / blocks / index, block) for index in range(spec.num_layers)]
        channels = block.head_size // 2
        periods = spec.rotary_base ** (torch.arange(0, channels, 2, dtype=torch.float32) / channels)
        self.frequencies: Tensor = (1 / periods).to(weights.kernels.device)

    def __call__(
        self, steps: Sequence[Tensor], merger: Merger, taps: Mapping[int, Merger] | None = None
    ) -> list[Tensor]:
        """Encode each time step, `[frames, 3, height, width]`, on its own. A single frame stands for all of its step.

        A token's row is what `merger` makes of the last block's output, then what `taps` make of earlier blocks'.
        """
        patch = self.spec.patch_size
        grids = [(step.shape[-2] // patch, step.shape[-1] // patch) for step in steps]
        windows = separate_windows(map(math.prod, grids))
        angles = torch.cat([*map(cache(self._angles), grids)])
        rotation = Rotation(cos=angles.cos(), sin=angles.sin())
        x = torch.cat([self._embed(step) for step in steps])
        if self.positions is not None:
            x += torch.cat([*map(cache(partial(self._stretched, self.positions)), grids)])
        levels = []
        for index, block in enumerate(self.blocks):
            x = block(x, windows, rotation)
            if taps and index in taps:
                levels.append(taps[index](x))
        rows = torch.cat([merger(x), *levels], dim=1)
        return list(rows.split([math.prod(grid) // self.spec.merge_size**2 for grid in grids]))

    def _embed(self, frames: Tensor) -> Tensor:
        spec = self.spec
        frames = frames.expand(spec.frames_per_step, -1, -1, -1)
        patch, merge = spec.patch_size, spec.merge_size
        patches = rearrange(frames, "t c (h i y) (w j x) -> (h w i j) (c t y x)", i=merge, j=merge, y=patch, x=patch)
        return self.patch_norm(self.patches(patches)) if self.patch_norm else self.patches(patches)

    def _stretched(self, positions: Tensor, grid: tuple[int, int]) -> Tensor:
        """The learned positions form a square, which is stretched over the grid of patches."""
        spec = self.spec
        square = rearrange(positions.float(), "(h w) c -> 1 c h w", h=math.isqrt(spec.num_positions))
        stretched = interpolate(square, grid, mode=spec.interpolation, align_corners=spec.align_corners)[0]
        return self._by_token(stretched).to(positions.dtype)

    def _angles(self, grid: tuple[int, int]) -> Tensor:
        """Half of the rotating channels follow a patch's row, and half its column."""
        axes = [torch.arange(length, device=self.frequencies.device) for length in grid]
        places = self._by_token(torch.stack(torch.meshgrid(axes, indexing="ij")))
        return (places[..., None] * self.frequencies).flatten(1).contiguous()

    def _by_token(self, planes: Tensor) -> Tensor:
        """`[channels, down, across]` as `[patches, channels]`, with the patches of one token next to each other."""
        return rearrange(planes, "c (h i) (w j) -> (h w i j) c", i=self.spec.merge_size, j=self.spec.merge_size)
