"""A configurable vision transformer, and the step from pictures to its input."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from einops import rearrange
from numpy.typing import NDArray
from PIL.Image import Image
from torch import Tensor

from omnizoo.layers.linear import StackedLinear
from omnizoo.layers.transformer import Block, BlockSpec, separate_windows
from omnizoo.layers.weights import Weights

CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)


def normalize_pixels(image: Image | NDArray[Any], mean: Sequence[float], std: Sequence[float]) -> Tensor:
    """8-bit RGB `[..., height, width, 3]` as float32 `[..., 3, height, width]`: (pixel / 255 - mean) / std."""
    # NumPy, because this runs beside the engine, and PyTorch would start a second team of threads.
    values = np.moveaxis(np.asarray(image), -1, -3).astype(np.float32, order="C")
    values /= 255
    values -= np.asarray(mean, np.float32).reshape(-1, 1, 1)
    values /= np.asarray(std, np.float32).reshape(-1, 1, 1)
    return torch.from_numpy(values)


@dataclass(frozen=True, kw_only=True)
class TowerNames:
    """A tower's tensors; None where it has no such part. The defaults are SigLIP's."""

    patches: str = "embeddings.patch_embedding"
    positions: str = "embeddings.position_embedding.weight"
    class_token: str | None = None
    pre_norm: str | None = None
    blocks: str = "encoder.layers"
    post_norm: str | None = "post_layernorm"


CLIP_NAMES = TowerNames(class_token="embeddings.class_embedding", pre_norm="pre_layrnorm", post_norm=None)
"""CLIP as language models use it: hidden states, without the final norm."""


@dataclass(frozen=True, kw_only=True)
class TowerSpec:
    block: BlockSpec
    num_layers: int
    """How many to run, which may be fewer than are stored."""
    patch_size: int
    num_positions: int
    """Rows of the position table, the class token's included."""
    patch_bias: bool = True
    names: TowerNames = TowerNames()
    class_token_axes: int = 1
    """Axes of the stored class token, the leading ones being of length 1. Likewise `position_axes`."""
    position_axes: int = 2
    flat_patches: bool = False
    """The patch embedding is no convolution, but a linear layer over a patch's pixels with their channels last."""


class VisionTower:
    def __init__(self, weights: Weights, spec: TowerSpec) -> None:
        names, block, side = spec.names, spec.block, spec.patch_size
        self.spec = spec
        patch_shape = 3 * side**2 if spec.flat_patches else (3, side, side)
        biased = [names.patches] * spec.patch_bias
        self.patches = StackedLinear(
            weights, patch_shape, {names.patches: block.width}, biased=biased, quantizable=False
        )
        table_shape = (1,) * (spec.position_axes - 2) + (spec.num_positions, block.width)
        self.positions = weights.tensor(names.positions, *table_shape).flatten(0, -2)
        """The learned position table, `[num_positions, width]`."""
        self.class_token = None
        if names.class_token:
            token_shape = (1,) * (spec.class_token_axes - 1) + (block.width,)
            self.class_token = weights.tensor(names.class_token, *token_shape).reshape(1, -1)
        self.pre_norm = block.norm(weights / names.pre_norm, block.width, block.eps) if names.pre_norm else None
        self.blocks = [Block(weights / names.blocks / index, block) for index in range(spec.num_layers)]
        self.post_norm = block.norm(weights / names.post_norm, block.width, block.eps) if names.post_norm else None

    def __call__(self, images: Sequence[Tensor], positions: Sequence[Tensor] | None = None) -> list[Tensor]:
        """Encode each `[3, height, width]` on its own, to `[patches, width]`, row by row, without the class token.

        `positions` gives each image's position embeddings, where they are not simply the whole table.
        """
        tokens = [self._embed(image, positions[i] if positions else self.positions) for i, image in enumerate(images)]
        lengths = [len(rows) for rows in tokens]
        x, windows = torch.cat(tokens), separate_windows(lengths)
        del tokens
        if self.pre_norm:
            x = self.pre_norm(x)
        for block in self.blocks:
            x = block(x, windows)
        if self.post_norm:
            x = self.post_norm(x)
        return [rows if self.class_token is None else rows[1:] for rows in x.split(lengths)]

    def _embed(self, image: Tensor, positions: Tensor) -> Tensor:
        side, order = self.spec.patch_size, "y x c" if self.spec.flat_patches else "c y x"
        x = self.patches(rearrange(image, f"c (h y) (w x) -> (h w) ({order})", y=side, x=side))
        return (x if self.class_token is None else torch.cat([self.class_token, x])).add_(positions)
