"""The vision encoder: a tower, then learned queries that gather each crop into a fixed number of rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from omnizoo.layers import LayerNorm, Linear, TowerSpec, Weights
from omnizoo.plugin import Encoder, Rotary, Window
from omnizoo_minicpm.towers import Crop, GridTower

_HEAD_SIZE = 128
_EPS = 1e-6


@dataclass(frozen=True, kw_only=True)
class VisionSpec:
    tower_type: type[GridTower]
    tower: TowerSpec
    num_queries: int
    query_positions: bool
    output_width: int


class VisionEncoder(Encoder):
    def __init__(self, spec: VisionSpec, weights: Weights) -> None:
        self.tower = spec.tower_type(weights / "vpm", spec.tower)
        self.resampler = Resampler(weights / "resampler", spec)

    def encode(self, pieces: Sequence[Crop]) -> Sequence[Tensor]:
        return self.resampler(torch.cat(self.tower(pieces)), [piece.grid for piece in pieces])


class Resampler:
    def __init__(self, weights: Weights, spec: VisionSpec) -> None:
        inputs, width, count = spec.tower.block.width, spec.output_width, spec.num_queries
        self.kernels = weights.kernels
        self.num_heads = width // _HEAD_SIZE
        self.queries = weights.tensor("query", count, width)
        self.query_positions = weights.tensor("pos_embed", count, width) if spec.query_positions else 0
        self.widen = Linear(weights / "kv_proj", inputs, width, bias=False) if inputs != width else None
        self.query_norm = LayerNorm(weights / "ln_q", width, _EPS)
        self.patch_norm = LayerNorm(weights / "ln_kv", width, _EPS)
        self.qkv = [
            weights.matrix("attn.in_proj_weight", 3 * width, width, rows=(start, start + width))
            for start in (0, width, 2 * width)
        ]
        self.qkv_biases = weights.tensor("attn.in_proj_bias", 3 * width).chunk(3)
        self.output = Linear(weights / "attn.out_proj", width, width)
        self.output_norm = LayerNorm(weights / "ln_post", width, _EPS)
        self.projection = weights.matrix("proj", width, width, transposed=True)
        frequencies = Rotary.plain(width // 2, 10000.0).inverse_frequencies
        self.frequencies = torch.tensor(frequencies, device=self.kernels.device)

    def __call__(self, patches: Tensor, grids: Sequence[tuple[int, int]]) -> Sequence[Tensor]:
        """From the crops' patches, end to end, to `[queries, width]` for each crop."""
        count, ranges = len(self.queries), list(pairwise(accumulate((h * w for h, w in grids), initial=0)))
        patches = self.patch_norm(self.widen(patches) if self.widen else patches)
        values = self._heads(2, patches)
        for (start, stop), grid in zip(ranges, grids, strict=True):
            self._add_positions_(patches[start:stop].view(*grid, 2, -1))
        keys = self._heads(1, patches)
        queries = self._heads(0, self.query_norm(self.queries) + self.query_positions).repeat(len(grids), 1, 1)
        windows = [Window(index * count, (index + 1) * count, *own) for index, own in enumerate(ranges)]
        gathered = self.output_norm(self.output(self.kernels.attention(queries, keys, values, windows)))
        return list(self.kernels.linear(gathered, self.projection).split(count))

    def _heads(self, part: int, x: Tensor) -> Tensor:
        """The queries (0), keys (1) or values (2) of `x`."""
        return self.kernels.linear(x, self.qkv[part], self.qkv_biases[part]).view(len(x), self.num_heads, -1)

    def _add_positions_(self, x: Tensor) -> None:
        """Of `[down, across, 2, width / 2]`, the first half gets the column's sinusoids and the second the row's."""
        down, across = x.shape[:2]
        angles = torch.arange(max(down, across), device=x.device)[:, None] * self.frequencies
        waves = torch.cat([angles.sin(), angles.cos()], dim=1).to(x.dtype)
        x[:, :, 0] += waves[:across]
        x[:, :, 1] += waves[:down, None]
