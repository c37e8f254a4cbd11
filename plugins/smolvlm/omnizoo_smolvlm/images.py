"""A picture as a grid of tiles and an overview, and the tokens that surround them."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import torch

from omnizoo.layers import Weights
from omnizoo.plugin import (
    Budget,
    Embedded,
    Encoder,
    Features,
    Image,
    ImageModality,
    ImageSize,
    InputError,
    Layout,
    Limit,
    Piece,
    Rows,
    embedding_rows,
    embedding_sizes,
    finest_layout,
    option,
)
from omnizoo_smolvlm.encoder import TileSpec
from omnizoo_smolvlm.tiles import (
    BORDER,
    LARGEST_EDGE,
    Pixels,
    TileSideOptions,
    overview,
    tile_rows,
    with_bare_edge,
    with_longest_edge,
)


@dataclass(frozen=True, kw_only=True)
class TileOptions(TileSideOptions):
    do_image_splitting: bool = option(True, "Cut the picture into tiles, beside its overview.")
    size: int = option(1456, 'The longer side is scaled to this many pixels; also {"longest_edge": N}.', minimum=1)

    @classmethod
    def normalize(cls, values: dict[str, Any]) -> dict[str, Any]:
        return with_bare_edge(super().normalize(values), "size")


@dataclass(frozen=True, kw_only=True)
class TileLayout(Layout):
    down: int
    across: int
    """Tiles each way. A single tile is its own overview."""
    scaled: tuple[int, int] = (0, 0)
    """Width and height after the first of two resizes."""


class TiledImages(ImageModality[TileOptions, TileLayout]):
    placeholder = "<image>"

    def __init__(self, tile: TileSpec, processor: Mapping[str, Any], encoder: Callable[[Weights], Encoder]) -> None:
        self.tile = tile
        self.pixels = Pixels(tile, processor)
        self.options = TileOptions().updated(processor)
        self.encoder = encoder

    def layout(self, size: ImageSize, options: TileOptions, budget: Budget) -> TileLayout:
        options.require_side(self.tile)
        layout = finest_layout(size, budget, self._ever_coarser(size, options))
        if options.size > LARGEST_EDGE and not layout.warnings:
            return replace(layout, warnings=(f"size was lowered from {options.size} to its cap of {LARGEST_EDGE}.",))
        return layout

    def replace(self, layout: TileLayout, index: int) -> list[str | Rows]:
        parts: list[str | Rows] = []
        if layout.down * layout.across > 1:
            for row in range(1, layout.down + 1):
                for column in range(1, layout.across + 1):
                    parts += [f"{BORDER}<row_{row}_col_{column}>", tile_rows(self.tile)]
                parts.append("\n")
            parts.append("\n")
        return [*parts, *overview(self.tile)]

    def preprocess(self, item: Image, layout: TileLayout) -> Iterator[Piece]:
        side = self.tile.side
        # One resize would be quicker, but would give other pixels than the authors' two.
        canvas = item.resize(layout.scaled, self.pixels.resample)
        canvas = canvas.resize((layout.across * side, layout.down * side), self.pixels.resample)
        for top, left in product(range(0, canvas.height, side), range(0, canvas.width, side)):
            yield self.pixels.piece(canvas.crop((left, top, left + side, top + side)))
        if canvas.size != (side, side):
            yield self.pixels.piece(canvas.resize((side, side), self.pixels.resample))

    def dummy(self, limit: Limit, options: TileOptions) -> list[ImageSize]:
        # Small pictures are scaled up, so only the shape counts, and a square has the most tiles.
        side = min(limit.width or LARGEST_EDGE, limit.height or LARGEST_EDGE, options.size)
        return [ImageSize(width=side, height=side)]

    def from_embeddings(self, data: Any, options: TileOptions) -> list[Embedded]:
        tensors = embedding_rows(data, "image_embeds", beside=("image_tiles",))
        grids = embedding_sizes(data, "image_tiles", 2)
        if len(tensors) != len(grids):
            raise InputError(f"image_embeds has {len(tensors)} image(s), but image_tiles has {len(grids)}.")
        layouts = [TileLayout(num_rows=_num_pieces(d, a) * self.tile.num_rows, down=d, across=a) for d, a in grids]
        return [
            Embedded(layout=layout, features=Features(rows=rows)) for layout, rows in zip(layouts, tensors, strict=True)
        ]

    def to_embeddings(self, items: Sequence[Embedded]) -> dict[str, Any]:
        layouts: list[Any] = [item.layout for item in items]
        return {
            "image_embeds": [item.features.rows for item in items],
            "image_tiles": torch.tensor([(layout.down, layout.across) for layout in layouts]),
        }

    def _ever_coarser(self, size: ImageSize, options: TileOptions) -> Iterator[TileLayout]:
        yield (layout := self._layout_at(size, options.size, options.do_image_splitting))
        while (longest := max(layout.down, layout.across)) > 1:
            yield (layout := self._layout_at(size, (longest - 1) * self.tile.side // 2 * 2, split=True))

    def _layout_at(self, size: ImageSize, edge: int, split: bool) -> TileLayout:
        side = self.tile.side
        scaled = with_longest_edge(size.width, size.height, edge, even=True)
        if max(scaled) > LARGEST_EDGE:
            scaled = with_longest_edge(*scaled, LARGEST_EDGE)
        canvas = with_longest_edge(*scaled, math.ceil(max(scaled) / side) * side) if split else (side, side)
        across, down = (math.ceil(length / side) for length in canvas)
        count = _num_pieces(down, across)
        costs = (self.tile.num_patches,) * count
        return TileLayout(
            num_rows=count * self.tile.num_rows,
            piece_costs=costs,
            down=down,
            across=across,
            scaled=scaled,
            seen_size=ImageSize(width=across * side, height=down * side),
        )


def _num_pieces(down: int, across: int) -> int:
    return 1 if down * across == 1 else down * across + 1
