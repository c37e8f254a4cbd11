"""Pictures and video. Each crop or frame becomes the same number of rows, between a pair of markers."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import torch
from PIL.Image import Resampling, fromarray

from omnizoo.layers import Weights, normalize_pixels
from omnizoo.plugin import (
    Budget,
    Embedded,
    Encoder,
    Features,
    FrameUse,
    Image,
    ImageModality,
    ImageSize,
    InputError,
    Layout,
    Limit,
    Options,
    Rows,
    Video,
    VideoModality,
    VideoSize,
    embedding_rows,
    embedding_sizes,
    option,
    thin_frames,
)
from omnizoo_minicpm.resampler import VisionSpec
from omnizoo_minicpm.slicing import Pair, Slicer, shrink
from omnizoo_minicpm.towers import Crop


@dataclass(frozen=True, kw_only=True)
class SliceOptions(Options):
    max_slice_nums: int = option(9, "A picture is cut into at most this many slices.", minimum=1, maximum=4096)


@dataclass(frozen=True, kw_only=True)
class NumberingOptions(SliceOptions):
    use_image_id: bool = option(True, "Write each picture's number before it.")


@dataclass(frozen=True, kw_only=True)
class CropLayout(Layout):
    size: Pair
    """Width and height as given, in pixels."""
    overview: Pair
    """Of the whole picture, or of each frame, in patches across and down. Likewise `slice`."""
    slice: Pair = (0, 0)
    grid: Pair = (0, 0)
    numbered: bool = False


class _Crops:
    def __init__(self, settings: Mapping[str, Any], vision: VisionSpec, encoder: Callable[[Weights], Encoder]) -> None:
        self.vision = vision
        self.encoder = encoder
        self.slicer = Slicer(resolution=settings.get("scale_resolution", 448), patch_size=vision.tower.patch_size)
        self.mean = settings.get("norm_mean", (0.5, 0.5, 0.5))
        self.std = settings.get("norm_std", (0.5, 0.5, 0.5))

    def _marked(self, tag: str) -> list[str | Rows]:
        return [f"<{tag}>", Rows(count=self.vision.num_queries, token="<unk>"), f"</{tag}>"]

    def _affordable(self, count: int, budget: Budget) -> int:
        """How many of `count` crops the budget has rows for; one at least."""
        return count if budget.max_rows is None else max(min(count, budget.max_rows // self.vision.num_queries), 1)

    def _crop(self, size: ImageSize | VideoSize, grid: Pair, budget: Budget, warnings: list[str]) -> Pair:
        wanted = self.slicer.crop(size.width, size.height, grid)
        most = self.slicer.max_patches if budget.max_piece_cost is None else max(budget.max_piece_cost, 1)
        crop = shrink(wanted, min(most, self.slicer.max_patches))
        if crop != wanted and not warnings:
            warnings.append(f"{size} was scaled down to {math.prod(crop)} patches a crop to fit the limits.")
        return crop

    def _pixels(self, crop: Pair, grid: Pair = (1, 1)) -> ImageSize:
        patch = self.slicer.patch_size
        return ImageSize(width=crop[0] * grid[0] * patch, height=crop[1] * grid[1] * patch)

    def _cut(self, image: Image, crop: Pair, grid: Pair, length: int) -> Iterator[Crop]:
        """Resize the picture to a grid of crops, and give them row by row."""
        width, height = (patches * self.slicer.patch_size for patches in crop)
        pixels = np.asarray(image.resize((width * grid[0], height * grid[1]), Resampling.BICUBIC))
        for row in np.vsplit(pixels, grid[1]):
            for cell in np.hsplit(row, grid[0]):
                yield Crop(values=normalize_pixels(cell, self.mean, self.std), grid=(crop[1], crop[0]), length=length)


class Images(_Crops, ImageModality[SliceOptions, CropLayout]):
    """One pair of `<slice>` markers encloses the grid, and each slice is marked like the overview."""

    placeholder = "(<image>./</image>)"
    options_type: ClassVar[type[SliceOptions]] = SliceOptions

    def __init__(self, settings: Mapping[str, Any], vision: VisionSpec, encoder: Callable[[Weights], Encoder]) -> None:
        super().__init__(settings, vision, encoder)
        self.options = self.options_type().updated(settings)

    def layout(self, size: ImageSize, options: SliceOptions, budget: Budget) -> CropLayout:
        grid = self.slicer.grid(size.width, size.height, options.max_slice_nums)
        fewer, smaller = list[str](), list[str]()
        if (most := self._affordable(1 + math.prod(grid), budget) - 1) < math.prod(grid):
            wanted, grid = grid, self.slicer.grid(size.width, size.height, most)
            fewer.append(f"{size} was cut into {math.prod(grid)} slices, not {math.prod(wanted)}, to fit the limits.")
        overview = self._crop(size, (1, 1), budget, smaller)
        cell = self._crop(size, grid, budget, smaller) if any(grid) else (0, 0)
        costs = (math.prod(overview), *[math.prod(cell)] * math.prod(grid))
        return CropLayout(
            num_rows=len(costs) * self.vision.num_queries,
            piece_costs=(max(costs),) * len(costs) if self.vision.tower_type.pads_crops else costs,
            warnings=(*fewer, *smaller),
            size=(size.width, size.height),
            overview=overview,
            seen_size=self._pixels(cell, grid) if any(grid) else self._pixels(overview),
            slice=cell,
            grid=grid,
            numbered=isinstance(options, NumberingOptions) and options.use_image_id,
        )

    def replace(self, layout: CropLayout, index: int) -> list[str | Rows]:
        slices = self._slices(layout, "image")
        return [*self._marked("image"), *(["<slice>", *slices, "</slice>"] if slices else [])]

    def preprocess(self, item: Image, layout: CropLayout) -> Iterator[Crop]:
        yield from self._cut(item, layout.overview, (1, 1), layout.piece_costs[0])
        if any(layout.grid):
            yield from self._cut(item, layout.slice, layout.grid, layout.piece_costs[1])

    def dummy(self, limit: Limit, options: SliceOptions) -> list[ImageSize]:
        sizes = (self.slicer.most_slices(limit, options.max_slice_nums), self.slicer.most_patches(limit))
        return [ImageSize(width=width, height=height) for width, height in sizes]

    def from_embeddings(self, data: Any, options: SliceOptions) -> list[Embedded]:
        tensors = embedding_rows(data, "image_embeds", beside=("image_sizes",))
        sizes = [ImageSize(width=width, height=height) for width, height in embedding_sizes(data, "image_sizes", 2)]
        layouts = [self.layout(size, options, Budget()) for size in sizes]
        wanted, given = [layout.num_rows for layout in layouts], [len(rows) for rows in tensors]
        if given != wanted:
            # The authors keep the crops of all pictures in one stack.
            if set(given) != {self.vision.num_queries} or sum(given) != sum(wanted):
                raise InputError(
                    f"image_sizes describes pictures of {wanted} rows with max_slice_nums={options.max_slice_nums}, "
                    f"but image_embeds has {given}. Give each picture's original width and height."
                )
            if len({rows.shape for rows in tensors}) > 1:
                raise InputError("The tensors of image_embeds must all be equally wide.")
            tensors = list(torch.cat(tensors).split(wanted))
        # Nothing is scaled down here, whatever a picture of that size would have been.
        layouts = [replace(layout, piece_costs=(), warnings=()) for layout in layouts]
        return [Embedded(layout=own, features=Features(rows=rows)) for own, rows in zip(layouts, tensors, strict=True)]

    def to_embeddings(self, items: Sequence[Embedded]) -> dict[str, Any]:
        return {"image_embeds": [item.features.rows for item in items], "image_sizes": _sizes(items)}

    def _slices(self, layout: CropLayout, tag: str) -> list[str | Rows]:
        columns, rows = layout.grid
        return ([*self._marked(tag) * columns, "\n"] * rows)[:-1]


class NumberedImages(Images):
    """The picture's number comes first, and each slice has its own `<slice>` markers."""

    options_type = NumberingOptions

    def replace(self, layout: CropLayout, index: int) -> list[str | Rows]:
        number = f"<image_id>{index}</image_id>" if layout.numbered else ""
        return [number, *self._marked("image"), *self._slices(layout, "slice")]


class Videos(_Crops, VideoModality[Options, CropLayout]):
    """A run of overviews, without slices or numbers."""

    placeholder = "(<video>./</video>)"
    options = Options()

    def layout(self, size: VideoSize, options: Options, budget: Budget) -> CropLayout:
        warnings: list[str] = []
        crop, count = self._crop(size, (1, 1), budget, warnings), self._affordable(size.num_frames, budget)
        if count < size.num_frames:
            warnings.append(f"{size} was thinned to {count} frames to fit the limits.")
        return CropLayout(
            num_rows=count * self.vision.num_queries,
            piece_costs=(math.prod(crop),) * count,
            warnings=tuple(warnings),
            size=(size.width, size.height),
            overview=crop,
            seen_size=self._pixels(crop),
        )

    def replace(self, layout: CropLayout, index: int) -> list[str | Rows]:
        return self._marked("image") * (layout.num_rows // self.vision.num_queries)

    def frame_use(self, layout: CropLayout) -> FrameUse:
        width, height = (patches * self.slicer.patch_size for patches in layout.overview)
        return FrameUse(count=len(layout.piece_costs), width=width, height=height, resample=Resampling.BICUBIC)

    def preprocess(self, item: Video, layout: CropLayout) -> Iterator[Crop]:
        for index in thin_frames(len(item.frames), len(layout.piece_costs)):
            yield from self._cut(fromarray(item.frames[index]), layout.overview, (1, 1), layout.piece_costs[0])

    def dummy(self, limit: Limit, options: Options) -> list[VideoSize]:
        width, height = self.slicer.most_patches(limit)
        return [VideoSize(width=width, height=height, num_frames=limit.num_frames or 1)]

    def from_embeddings(self, data: Any, options: Options) -> list[Embedded]:
        """The frames' size changes no token, so `video_image_sizes` may be left out, or list videos or frames."""
        tensors = embedding_rows(data, "video_embeds", beside=("video_image_sizes",))
        if any(len(rows) % self.vision.num_queries for rows in tensors):
            given = [len(rows) for rows in tensors]
            raise InputError(f"video_embeds has {given} rows, but a video has {self.vision.num_queries} a frame.")
        size = (self.slicer.resolution, self.slicer.resolution)
        overview = self.slicer.crop(*size)
        return [
            Embedded(layout=CropLayout(num_rows=len(rows), size=size, overview=overview), features=Features(rows=rows))
            for rows in tensors
        ]

    def to_embeddings(self, items: Sequence[Embedded]) -> dict[str, Any]:
        return {"video_embeds": [item.features.rows for item in items], "video_image_sizes": _sizes(items)}


def _sizes(items: Sequence[Embedded]) -> torch.Tensor:
    layouts: list[Any] = [item.layout for item in items]
    return torch.tensor([layout.size for layout in layouts])
