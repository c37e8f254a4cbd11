"""A picture's road into the prompt: a grid of patches, each of which becomes one row of features."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from einops import rearrange
from torch import Tensor

from omnizoo.layers import Linear, Weights, normalize_pixels
from omnizoo.plugin import (
    Budget,
    Checkpoint,
    Encoder,
    Image,
    ImageModality,
    ImageSize,
    Layout,
    Limit,
    Options,
    Piece,
    Rows,
    option,
)


@dataclass(frozen=True, kw_only=True)
class GridOptions(Options):
    """What users may set in `mm_processor_kwargs`."""

    max_grid: int = option(4, "The most patches along each side of a picture.", minimum=1, maximum=16)


@dataclass(frozen=True, kw_only=True)
class Grid(Layout):
    """All that `replace` and `preprocess` need to know. It is part of the picture's cache key."""

    across: int
    down: int


class PatchEncoder(Encoder):
    def __init__(self, weights: Weights, *, patch_size: int, width: int, hidden_size: int) -> None:
        self.patch_size = patch_size
        self.patches = Linear(weights / "vision" / "patches", (3, patch_size, patch_size), width)
        self.projector = Linear(weights / "vision" / "projector", width, hidden_size)

    def encode(self, pieces: Sequence[Piece]) -> list[Tensor]:
        """For each piece of `[3, height, width]`, its `[patches, hidden_size]`."""
        side = self.patch_size
        cut = (rearrange(piece.values, "c (h y) (w x) -> (h w) (c y x)", y=side, x=side) for piece in pieces)
        return [self.projector(self.patches(patches.contiguous(), "gelu")) for patches in cut]


class Images(ImageModality[GridOptions, Grid]):
    placeholder = "<image>"

    def __init__(self, checkpoint: Checkpoint, hidden_size: int) -> None:
        vision, processor = checkpoint.config["vision_config"], checkpoint.processor_config("image_processor")
        self.patch_size = vision["patch_size"]
        self.mean, self.std = processor["image_mean"], processor["image_std"]
        self.options = GridOptions().updated(processor)
        self.encoder = partial(
            PatchEncoder, patch_size=self.patch_size, width=vision["hidden_size"], hidden_size=hidden_size
        )

    def layout(self, size: ImageSize, options: GridOptions, budget: Budget) -> Grid:
        """The geometry, from the size alone: the finest grid that the options and the budget allow."""
        grids = [self._grid(size, most) for most in range(options.max_grid, 0, -1)]
        grid = next((grid for grid in grids if budget.allows(grid)), grids[-1])
        if grid == grids[0]:
            return grid
        return replace(grid, warnings=(f"{size} was scaled down to {grid.num_rows} tokens to fit the limits.",))

    def replace(self, layout: Grid, index: int) -> list[str | Rows]:
        """What takes the placeholder's place in the prompt."""
        return [Rows(count=layout.num_rows, token="<image>"), "\n"]

    def preprocess(self, item: Image, layout: Grid) -> Iterator[Piece]:
        """The encoder's input. The whole picture is one piece; a model with tiles yields one for each."""
        resized = item.resize((layout.across * self.patch_size, layout.down * self.patch_size))
        yield Piece(values=normalize_pixels(resized, self.mean, self.std))

    def dummy(self, limit: Limit, options: GridOptions) -> list[ImageSize]:
        """The costliest picture within the limit, from which memory is planned."""
        side = options.max_grid * self.patch_size
        return [ImageSize(width=limit.width or side, height=limit.height or side)]

    def _grid(self, size: ImageSize, most: int) -> Grid:
        across, down = (min(math.ceil(length / self.patch_size), most) for length in (size.width, size.height))
        return Grid(num_rows=across * down, piece_costs=(across * down,), across=across, down=down)
