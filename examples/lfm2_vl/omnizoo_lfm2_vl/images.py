"""A picture is seen whole, in its own shape. A large one is first seen in square tiles."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from PIL.Image import Resampling

from omnizoo import layers, plugin
from omnizoo.plugin import ImageSize, InputError, option


@dataclass(frozen=True, kw_only=True)
class Options(plugin.Options):
    do_image_splitting: bool = option(True, "whether a large picture is cut into tiles")
    min_tiles: int = option(2, minimum=1, maximum=10)  # the tokenizer can number ten rows and columns
    max_tiles: int = option(10, minimum=1, maximum=10)
    use_thumbnail: bool = option(True, "whether the whole picture follows its tiles")
    min_image_tokens: int = option(64, "of the whole picture", minimum=1, maximum=4096)
    max_image_tokens: int = option(256, "of the whole picture", minimum=1, maximum=4096)
    max_pixels_tolerance: float = option(2.0, "a picture is large above this many times max_image_tokens", above=0)


@dataclass(frozen=True, kw_only=True)
class Layout(plugin.Layout):
    tiles: tuple[int, int]
    """Across and down, or zeros. Likewise `whole`, in tokens."""
    whole: tuple[int, int]


class Images(plugin.ImageModality[Options, Layout]):
    placeholder = "<image>"

    def __init__(self, patch_size: int, merge: int, processor: Mapping[str, Any]) -> None:
        plugin.require_values(processor, "the image processor", encoder_patch_size=patch_size, downsample_factor=merge)
        plugin.require_values(
            processor, "the image processor", rescale_factor=1 / 255, do_rescale=True, do_normalize=True
        )
        self.options = Options().updated(processor)
        self.token_side, self.tile_side = patch_size * merge, processor.get("tile_size", 512)
        self.token_cost, self.tile_rows = merge**2, (self.tile_side // self.token_side) ** 2
        self.resample = Resampling(processor.get("resample", Resampling.BILINEAR))
        self.mean, self.std = processor.get("image_mean", [0.5] * 3), processor.get("image_std", [0.5] * 3)

    def layout(self, size: ImageSize, options: Options, budget: plugin.Budget) -> Layout:
        return plugin.finest_layout(size, budget, self._layouts(size, options))

    def replace(self, layout: Layout, index: int) -> list[str | plugin.Rows]:
        parts: list[str | plugin.Rows] = []
        for row, column in _places(layout):
            parts += [f"<|img_row_{row + 1}_col_{column + 1}|>", plugin.Rows(count=self.tile_rows, token="<image>")]
        if count := math.prod(layout.whole):
            parts += ["<|img_thumbnail|>" if parts else "", plugin.Rows(count=count, token="<image>")]
        return ["<|image_start|>", *parts, "<|image_end|>"]

    def preprocess(self, item: plugin.Image, layout: Layout) -> Iterator[plugin.Piece]:
        if any(layout.tiles):
            sheet, side = self._resized(item, layout.tiles, self.tile_side), self.tile_side
            for row, column in _places(layout):
                yield self._piece(sheet.crop((column * side, row * side, (column + 1) * side, (row + 1) * side)))
        if any(layout.whole):
            yield self._piece(self._resized(item, layout.whole, self.token_side))

    def dummy(self, limit: plugin.Limit, options: Options) -> list[ImageSize]:
        """The cost depends on the shape, so try many: strips, and small grids at three scales."""
        width, height, most = limit.width or 8192, limit.height or 8192, 2 * self._most_tokens(options)
        sides = {round(1.03**power) for power in range(300)}
        shapes = [shape for side in sides for shape in ((side, height), (width, side), (side, 1))]
        for across, down in ((a, d) for a in range(1, most + 1) for d in range(1, most // a + 1)):
            scales = 1, self.token_side, min(width / across, height / down)
            shapes += [(math.ceil(across * scale), math.ceil(down * scale)) for scale in scales]
        layouts = {}
        for size in (ImageSize(width=min(w, width), height=min(h, height)) for w, h in shapes):
            with suppress(InputError):
                layouts[size] = self._layout(size, options)
        sizes = sorted(layouts, key=lambda size: size.width * size.height)  # of equals, the smallest
        return [max(sizes, key=lambda s: layouts[s].num_rows), max(sizes, key=lambda s: max(layouts[s].piece_costs))]

    def _layouts(self, size: ImageSize, options: Options) -> Iterator[Layout]:
        """The authors', and then coarser ones: with fewer tiles, and at last with none."""
        yield self._layout(size, options)
        for count in range(options.max_tiles - 1, 1, -1):
            yield self._layout(size, replace(options, min_tiles=1, max_tiles=count))
        untiled = replace(options, do_image_splitting=False, min_image_tokens=1)
        for count in range(options.max_image_tokens, 0, -1):
            yield self._layout(size, replace(untiled, max_image_tokens=count))

    def _layout(self, size: ImageSize, options: Options) -> Layout:
        tiles = self._tiles(size, options)
        whole = self._whole(size, options) if options.use_thumbnail or not any(tiles) else (0, 0)
        counts = [self.tile_rows] * math.prod(tiles) + [math.prod(whole)] * any(whole)
        (across, down), side = (tiles, self.tile_side) if any(tiles) else (whole, self.token_side)
        return Layout(
            num_rows=sum(counts),
            piece_costs=tuple(count * self.token_cost for count in counts),
            seen_size=ImageSize(width=across * side, height=down * side),
            tiles=tiles,
            whole=whole,
        )

    def _tiles(self, size: ImageSize, options: Options) -> tuple[int, int]:
        """The grid that is nearest in shape. Of equals, the largest of which the picture fills over a half."""
        tokens = math.prod(round(length / self.token_side) or 0.5 for length in (size.width, size.height))
        if not options.do_image_splitting or tokens <= options.max_image_tokens * options.max_pixels_tolerance:
            return 0, 0
        if options.min_tiles > options.max_tiles:
            raise InputError(f"min_tiles is {options.min_tiles}, so max_tiles cannot be {options.max_tiles}.")

        def misfit(grid: tuple[int, int]) -> tuple[float, int]:
            count = math.prod(grid)
            is_filled = 2 * size.width * size.height > count * self.tile_side**2
            return abs(size.width / size.height - grid[0] / grid[1]), -count if is_filled else count

        counts = range(options.min_tiles, options.max_tiles + 1)
        grid = min(((a, n // a) for n in counts for a in range(1, n + 1) if n % a == 0), key=misfit)
        return (0, 0) if grid == (1, 1) else grid

    def _whole(self, size: ImageSize, options: Options) -> tuple[int, int]:
        side, area, lengths = self.token_side, size.width * size.height, (size.width, size.height)
        across, down = (max(round(length / side), 1) for length in lengths)
        if across * down > options.max_image_tokens:
            scale = math.sqrt(area / (options.max_image_tokens * side**2))
            across, down = (max(math.floor(length / scale / side), 1) for length in lengths)
        elif across * down < options.min_image_tokens:
            scale = math.sqrt(options.min_image_tokens * side**2 / area)
            across, down = (math.ceil(length * scale / side) for length in lengths)
        if across * down > self._most_tokens(options):
            raise InputError(f"{size} takes {across * down} tokens in its shape. Crop it, or raise max_image_tokens.")
        return across, down

    def _most_tokens(self, options: Options) -> int:
        """In one view. Rounding, or a very thin picture, can exceed `max_image_tokens`."""
        return max(options.max_image_tokens, self.tile_rows)

    def _resized(self, image: plugin.Image, grid: tuple[int, int], side: int) -> plugin.Image:
        return image.resize((grid[0] * side, grid[1] * side), self.resample)

    def _piece(self, image: plugin.Image) -> plugin.Piece:
        return plugin.Piece(values=layers.normalize_pixels(image, self.mean, self.std))


def _places(layout: Layout) -> Iterator[tuple[int, int]]:
    """Each tile's row and column."""
    return product(range(layout.tiles[1]), range(layout.tiles[0]))
