"""A picture as a grid of tiles and an overview, and the tokens that surround them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import torch
from PIL.Image import Resampling

from omnizoo.layers import normalize_pixels
from omnizoo.plugin import (
    Budget,
    CheckpointError,
    Embedded,
    Features,
    Image,
    ImageModality,
    ImageSize,
    InputError,
    Layout,
    Limit,
    Options,
    Piece,
    Rows,
    embedding_rows,
    embedding_sizes,
    option,
)
from omnizoo_smolvlm.encoder import TileEncoder, TileSpec

_BORDER = "<fake_token_around_image>"
_LARGEST_EDGE = 4096


@dataclass(frozen=True, kw_only=True)
class TileOptions(Options):
    do_image_splitting: bool = option(True, "Cut the picture into tiles, beside its overview.")
    size: int = option(1456, 'The longer side is scaled to this many pixels; also {"longest_edge": N}.', minimum=1)

    @classmethod
    def normalize(cls, values: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(size := values.get("size"), Mapping):
            return values
        if [key for key in size if size[key] is not None] != ["longest_edge"]:
            raise InputError(f'size must be {{"longest_edge": N}}, not {size!r}.')
        return values | {"size": size["longest_edge"]}


@dataclass(frozen=True, kw_only=True)
class TileLayout(Layout):
    down: int
    across: int
    """Tiles each way. A single tile is its own overview."""
    scaled: tuple[int, int] = (0, 0)
    """Width and height after the first of two resizes."""


class TiledImages(ImageModality[TileOptions, TileLayout]):
    placeholder = "<image>"

    def __init__(self, tile: TileSpec, processor: Mapping[str, Any]) -> None:
        supported = {"do_resize": True, "do_rescale": True, "do_normalize": True}
        for key, value in (supported | {"max_image_size": {"longest_edge": tile.side}}).items():
            if processor.get(key, value) != value:
                raise CheckpointError(f"The image processor sets {key} to {processor[key]}; only {value} is supported.")
        self.tile = tile
        self.options = TileOptions().updated(processor)
        self.encoder = partial(TileEncoder, tile)
        self.resample = Resampling(processor.get("resample", Resampling.LANCZOS))
        self.mean = processor.get("image_mean", (0.5, 0.5, 0.5))
        self.std = processor.get("image_std", (0.5, 0.5, 0.5))

    def layout(self, size: ImageSize, options: TileOptions, budget: Budget) -> TileLayout:
        wanted = layout = self._layout_at(size, options.size, options.do_image_splitting)
        while not budget.allows(layout) and (longest := max(layout.down, layout.across)) > 1:
            layout = self._layout_at(size, (longest - 1) * self.tile.side // 2 * 2, split=True)
        if layout is not wanted:
            warning = f"{size} was scaled down from {wanted.num_rows} to {layout.num_rows} tokens to fit the limits."
            return replace(layout, warnings=(warning,))
        if options.size > _LARGEST_EDGE:
            return replace(layout, warnings=(f"size was lowered from {options.size} to its cap of {_LARGEST_EDGE}.",))
        return layout

    def replace(self, layout: TileLayout, index: int) -> list[str | Rows]:
        tile = Rows(count=self.tile.num_rows, token="<image>")
        parts: list[str | Rows] = []
        if layout.down * layout.across > 1:
            for row in range(1, layout.down + 1):
                for column in range(1, layout.across + 1):
                    parts += [f"{_BORDER}<row_{row}_col_{column}>", tile]
                parts.append("\n")
            parts.append("\n")
        return [*parts, f"{_BORDER}<global-img>", tile, _BORDER]

    def preprocess(self, item: Image, layout: TileLayout) -> Iterator[Piece]:
        side = self.tile.side
        # One resize would be quicker, but would give other pixels than the authors' two.
        canvas = item.resize(layout.scaled, self.resample)
        canvas = canvas.resize((layout.across * side, layout.down * side), self.resample)
        for top, left in product(range(0, canvas.height, side), range(0, canvas.width, side)):
            yield self._piece(canvas.crop((left, top, left + side, top + side)))
        if canvas.size != (side, side):
            yield self._piece(canvas.resize((side, side), self.resample))

    def dummy(self, limit: Limit, options: TileOptions) -> list[ImageSize]:
        # Small pictures are scaled up, so only the shape counts, and a square has the most tiles.
        side = min(limit.width or _LARGEST_EDGE, limit.height or _LARGEST_EDGE, options.size)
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

    def _layout_at(self, size: ImageSize, edge: int, split: bool) -> TileLayout:
        side = self.tile.side
        scaled = _with_longest_edge(size.width, size.height, edge, even=True)
        if max(scaled) > _LARGEST_EDGE:
            scaled = _with_longest_edge(*scaled, _LARGEST_EDGE)
        canvas = _with_longest_edge(*scaled, math.ceil(max(scaled) / side) * side) if split else (side, side)
        across, down = (math.ceil(length / side) for length in canvas)
        count = _num_pieces(down, across)
        costs = (self.tile.num_patches,) * count
        return TileLayout(
            num_rows=count * self.tile.num_rows, piece_costs=costs, down=down, across=across, scaled=scaled
        )

    def _piece(self, tile: Image) -> Piece:
        return Piece(values=normalize_pixels(tile, self.mean, self.std))


def _num_pieces(down: int, across: int) -> int:
    return 1 if down * across == 1 else down * across + 1


def _with_longest_edge(width: int, height: int, edge: int, *, even: bool = False) -> tuple[int, int]:
    """Keeps the aspect ratio. The order of the floating-point operations is the authors', and decides the rounding."""
    aspect = width / height
    short = int(edge / aspect if width >= height else edge * aspect)
    short = max(short + short % 2 if even else short, 1)
    return (edge, short) if width >= height else (short, edge)
