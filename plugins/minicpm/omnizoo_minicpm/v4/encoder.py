"""The vision encoder. Squares of 2 x 2 patches merge at the tower's end, and in 16x mode also on the way through."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from einops import rearrange
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from omnizoo.layers import (
    MLP,
    BlockSpec,
    LayerNorm,
    Linear,
    StackedLinear,
    TowerSpec,
    VisionTower,
    Weights,
    separate_windows,
)
from omnizoo.plugin import Encoder, Piece

_SQUARE = 4  # patches that merge at once
_PROJECTOR_EPS = 1e-6


@dataclass(frozen=True, kw_only=True)
class MergingSpec:
    tower: TowerSpec
    layers_before_merging: int
    output_width: int


@dataclass(frozen=True, kw_only=True, eq=False)
class MergedCrop(Piece):
    """An overview or a slice, `[3, height, width]`."""

    merge_size: int
    """A square of this many patches a side becomes one token: 4 or 2."""


class MergingEncoder(Encoder):
    def __init__(self, spec: MergingSpec, weights: Weights) -> None:
        joined, projector = _SQUARE * spec.tower.block.width, weights / "model.merger.mlp.0"
        self.spec = spec
        self.tower = VisionTower(weights / "model.vision_tower", spec.tower)
        # The memory plan takes the first product after the blocks for the one that says how many patches merge.
        self.projector = MLP(projector, ["linear_1"], "linear_2", (joined, joined, spec.output_width), "gelu")
        self.projector_norm = LayerNorm(projector / "pre_norm", joined, _PROJECTOR_EPS)
        self.window_merger = WindowMerger(weights / "model.vision_tower.vit_merger", spec.tower.block)

    def encode(self, pieces: Sequence[MergedCrop]) -> list[Tensor]:
        """Crops of the two modes take different ways through the tower, and so go apart."""
        outputs = {
            size: iter(self._encode([piece.values for piece in pieces if piece.merge_size == size], size))
            for size in {piece.merge_size for piece in pieces}
        }
        return [next(outputs[piece.merge_size]) for piece in pieces]

    def _encode(self, crops: Sequence[Tensor], merge_size: int) -> Sequence[Tensor]:
        lengths = [crop[0].numel() // self.spec.tower.patch_size**2 for crop in crops]
        x, windows = torch.cat([self._embed(crop, merge_size) for crop in crops]), separate_windows(lengths)
        for count, block in enumerate(self.tower.blocks, 1):
            x = block(x, windows)
            if count == self.spec.layers_before_merging and merge_size == 4:
                x, windows = self.window_merger(x), separate_windows(length // _SQUARE for length in lengths)
        assert self.tower.post_norm is not None
        joined = self.tower.post_norm(x).view(len(x) // _SQUARE, -1)
        rows = self.projector(self.projector_norm(joined))
        return torch.split(rows, [length // merge_size**2 for length in lengths])

    def _embed(self, crop: Tensor, merge_size: int) -> Tensor:
        """`[patches, width]`, ordered so that at each merging the four that merge are next to each other."""
        patch, side = self.spec.tower.patch_size, math.isqrt(self.spec.tower.num_positions)
        counts = [length // patch for length in crop.shape[1:]]
        rows, columns = (torch.arange(count, device=crop.device) * side // count for count in counts)
        nesting = {"i": 2, "j": 2, "k": merge_size // 2, "l": merge_size // 2}
        cells = rearrange(rows[:, None] * side + columns, "(h i k) (w j l) -> (h w i j k l)", **nesting)
        patches = rearrange(crop, "c (h i k y) (w j l x) -> (h w i j k l) (c y x)", y=patch, x=patch, **nesting)
        return self.tower.patches(patches).add_(self.tower.positions[cells])


class WindowMerger:
    """Each four patches attend to each other, and become their mean plus an MLP of them all."""

    def __init__(self, weights: Weights, spec: BlockSpec) -> None:
        names, width = spec.names, spec.width
        self.head_size = spec.head_size
        self.attention_norm = LayerNorm(weights / names.attention_norm, width, spec.eps)
        self.qkv = StackedLinear(weights, width, dict.fromkeys(names.qkv, width), biased=names.qkv)
        self.output = Linear(weights / names.output, width, width)
        self.mlp_norm = LayerNorm(weights / "pre_norm", _SQUARE * width, spec.eps)
        widths = (_SQUARE * width, _SQUARE * spec.mlp_width, width)
        self.mlp = MLP(weights, ["linear_1"], "linear_2", widths, "gelu_tanh")

    def __call__(self, x: Tensor) -> Tensor:
        squares = self.output(self._attend(self.attention_norm(x)), residual=x).view(len(x) // _SQUARE, _SQUARE, -1)
        return self.mlp(self.mlp_norm(squares.flatten(1)), residual=squares.mean(dim=1))

    def _attend(self, x: Tensor) -> Tensor:
        """As one batch: the kernels' attention is made for a few long windows, and these are many and tiny."""
        heads = rearrange(self.qkv(x), "(n s) (part h d) -> part n h s d", s=_SQUARE, part=3, d=self.head_size)
        return rearrange(scaled_dot_product_attention(heads[0], heads[1], heads[2]), "n h s d -> (n s) (h d)")
