"""Pictures and video. A frame is cut like a picture, and a crop has a row for each square of its patches."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from PIL.Image import Resampling, fromarray

from omnizoo.layers import Weights, normalize_pixels
from omnizoo.plugin import (
    Budget,
    Clip,
    Embedded,
    Encoder,
    Features,
    FrameChoice,
    FrameUse,
    Image,
    ImageModality,
    ImageSize,
    InputError,
    Layout,
    Limit,
    Rows,
    Video,
    VideoModality,
    VideoSize,
    embedding_rows,
    embedding_sizes,
    option,
    thin_frames,
)
from omnizoo_minicpm.pictures import NumberingOptions
from omnizoo_minicpm.slicing import Pair, Slicer, shrink
from omnizoo_minicpm.v4.encoder import MergedCrop

_MERGE_SIZES = {"16x": 4, "4x": 2}


@dataclass(frozen=True, kw_only=True)
class MergeOptions(NumberingOptions):
    downsample_mode: Literal["16x", "4x"] = option("16x", "How many patches make a token. 4x keeps finer detail.")


@dataclass(frozen=True, kw_only=True)
class FrameOptions(MergeOptions):
    max_num_frames: int = option(128, "A file gives a frame a second, and this many at most.", minimum=1)


@dataclass(frozen=True, kw_only=True)
class Cut:
    """How a picture is cut: the overview and each slice in tokens across and down, and the grid of slices."""

    overview: Pair
    slice: Pair
    grid: Pair

    @classmethod
    def of(cls, size: ImageSize | VideoSize, slicer: Slicer, max_slices: int) -> "Cut":
        grid = slicer.grid(size.width, size.height, max_slices)
        cell = slicer.crop(size.width, size.height, grid) if any(grid) else (0, 0)
        return cls(overview=slicer.crop(size.width, size.height), slice=cell, grid=grid)

    @property
    def crop_rows(self) -> list[int]:
        return [math.prod(self.overview), *[math.prod(self.slice)] * math.prod(self.grid)]

    def shrunk(self, max_crop_rows: int) -> "Cut":
        return replace(self, overview=shrink(self.overview, max_crop_rows), slice=shrink(self.slice, max_crop_rows))


@dataclass(frozen=True, kw_only=True)
class CutLayout(Layout):
    size: Pair
    """Width and height as given, in pixels."""
    num_frames: int
    cut: Cut
    merge_size: int
    numbered: bool


class _Cuts:
    kind: ClassVar[Any]
    defaults: ClassVar[Any]
    placeholder: str

    def __init__(self, settings: Mapping[str, Any], patch_size: int, encoder: Callable[[Weights], Encoder]) -> None:
        self.patch_size = patch_size
        self.encoder = encoder
        self.options = self.defaults.updated(settings)
        self.resolution = settings.get("scale_resolution", 448)
        self.resample = Resampling(settings.get("resample", Resampling.BICUBIC))
        self.mean, self.std = (settings.get(key, (0.5, 0.5, 0.5)) for key in ("image_mean", "image_std"))

    def replace(self, layout: CutLayout, index: int) -> list[str | Rows]:
        def marked(tag: str, crop: Pair) -> list[str | Rows]:
            return [f"<{tag}>", Rows(count=math.prod(crop), token=self.placeholder), f"</{tag}>"]

        columns, rows = layout.cut.grid
        slices = ([*marked("slice", layout.cut.slice) * columns, "\n"] * rows)[:-1]
        number = f"<image_id>{index}</image_id>" if layout.numbered else ""
        return [number, *[*marked("image", layout.cut.overview), *slices] * layout.num_frames]

    def _slicer(self, options: MergeOptions) -> Slicer:
        """It counts in tokens, where that of the older models counts in patches."""
        return Slicer(resolution=self.resolution, patch_size=self.patch_size * _MERGE_SIZES[options.downsample_mode])

    def _layout(self, size: ImageSize | VideoSize, num_frames: int, options: MergeOptions, budget: Budget) -> CutLayout:
        slicer, merge_size = self._slicer(options), _MERGE_SIZES[options.downsample_mode]
        cut, kept, warnings = _within(budget, size, num_frames, slicer, options.max_slice_nums, merge_size**2)
        seen = (cut.slice[0] * cut.grid[0], cut.slice[1] * cut.grid[1]) if any(cut.grid) else cut.overview
        return CutLayout(
            num_rows=kept * sum(cut.crop_rows),
            piece_costs=tuple(rows * merge_size**2 for rows in cut.crop_rows) * kept,
            warnings=tuple(warnings),
            seen_size=ImageSize(width=seen[0] * slicer.patch_size, height=seen[1] * slicer.patch_size),
            size=(size.width, size.height),
            num_frames=kept,
            cut=cut,
            merge_size=merge_size,
            numbered=options.use_image_id,
        )

    def _crops(self, image: Image, layout: CutLayout) -> Iterator[MergedCrop]:
        """The overview, then the slices row by row. Both are resized from the original."""
        cut, unit = layout.cut, self.patch_size * layout.merge_size
        for (across, down), (columns, rows) in [(cut.overview, (1, 1)), *[(cut.slice, cut.grid)] * any(cut.grid)]:
            pixels = np.asarray(image.resize((across * columns * unit, down * rows * unit), self.resample))
            for row in np.vsplit(pixels, rows):
                for cell in np.hsplit(row, columns):
                    yield MergedCrop(values=normalize_pixels(cell, self.mean, self.std), merge_size=layout.merge_size)

    def _costliest(self, limit: Limit, options: MergeOptions) -> list[Pair]:
        slicer = self._slicer(options)
        return list(dict.fromkeys([slicer.most_in_all(limit, options.max_slice_nums), slicer.most_patches(limit)]))

    def _embedded(self, data: Any, sizes: Sequence[tuple[int, ...]], options: MergeOptions) -> list[Embedded]:
        """`sizes` has each item's frames, width and height."""
        rows_key, sizes_key = f"{self.kind}_embeds", f"{self.kind}_sizes"
        tensors = embedding_rows(data, rows_key, beside=(sizes_key,))
        frames = [self._layout(ImageSize(width=w, height=h), 1, options, Budget()) for _, w, h in sizes]
        layouts = [
            replace(frame, num_frames=count, num_rows=count * frame.num_rows, piece_costs=(), warnings=())
            for frame, (count, _, _) in zip(frames, sizes, strict=True)
        ]
        wanted, given = [layout.num_rows for layout in layouts], [len(rows) for rows in tensors]
        if given != wanted:
            raise InputError(
                f"{sizes_key} describes items of {wanted} rows with max_slice_nums={options.max_slice_nums} and "
                f"downsample_mode={options.downsample_mode!r}, but {rows_key} has {given}. Give the original sizes, "
                "and the options that the embeddings were made with."
            )
        return [Embedded(layout=own, features=Features(rows=rows)) for own, rows in zip(layouts, tensors, strict=True)]

    def to_embeddings(self, items: Sequence[Embedded]) -> dict[str, Any]:
        layouts: list[Any] = [item.layout for item in items]
        sizes = [(layout.num_frames, *layout.size) if self.kind == "video" else layout.size for layout in layouts]
        rows = [item.features.rows for item in items]
        return {f"{self.kind}_embeds": rows, f"{self.kind}_sizes": torch.tensor(sizes)}


class Images(_Cuts, ImageModality[MergeOptions, CutLayout]):
    kind = "image"
    placeholder = "<|image_pad|>"
    defaults = MergeOptions()

    def layout(self, size: ImageSize, options: MergeOptions, budget: Budget) -> CutLayout:
        return self._layout(size, 1, options, budget)

    def preprocess(self, item: Image, layout: CutLayout) -> Iterator[MergedCrop]:
        return self._crops(item, layout)

    def dummy(self, limit: Limit, options: MergeOptions) -> list[ImageSize]:
        return [ImageSize(width=width, height=height) for width, height in self._costliest(limit, options)]

    def from_embeddings(self, data: Any, options: MergeOptions) -> list[Embedded]:
        return self._embedded(data, [(1, *size) for size in embedding_sizes(data, "image_sizes", 2)], options)


class Videos(_Cuts, VideoModality[FrameOptions, CutLayout]):
    kind = "video"
    placeholder = "<|video_pad|>"
    defaults = FrameOptions()

    def choose_frames(self, clip: Clip, options: FrameOptions) -> FrameChoice:
        if (count := max(math.ceil(clip.duration), 1)) > options.max_num_frames:
            return FrameChoice(count=options.max_num_frames)
        return FrameChoice(count=count, stop=count - 1)

    def layout(self, size: VideoSize, options: FrameOptions, budget: Budget) -> CutLayout:
        return self._layout(size, size.num_frames, options, budget)

    def frame_use(self, layout: CutLayout) -> FrameUse:
        """A frame with slices is resized twice, and so must stay as it is until then."""
        unit = self.patch_size * layout.merge_size
        width, height = layout.size if any(layout.cut.grid) else (side * unit for side in layout.cut.overview)
        return FrameUse(count=layout.num_frames, width=width, height=height, resample=self.resample)

    def preprocess(self, item: Video, layout: CutLayout) -> Iterator[MergedCrop]:
        for index in thin_frames(len(item.frames), layout.num_frames):
            yield from self._crops(fromarray(item.frames[index]), layout)

    def dummy(self, limit: Limit, options: FrameOptions) -> list[VideoSize]:
        sizes = self._costliest(limit, options)
        return [VideoSize(width=width, height=height, num_frames=limit.num_frames or 1) for width, height in sizes]

    def from_embeddings(self, data: Any, options: FrameOptions) -> list[Embedded]:
        return self._embedded(data, embedding_sizes(data, "video_sizes", 3), options)


def _within(
    budget: Budget, size: ImageSize | VideoSize, num_frames: int, slicer: Slicer, max_slices: int, token_cost: int
) -> tuple[Cut, int, list[str]]:
    """The cut, the frames kept, and warnings. For fewer rows slices go first, then frames, then the overview's size."""
    bounds = (slicer.max_patches, budget.max_rows, budget.max_piece_cost and budget.max_piece_cost // token_cost)
    largest = max(min(bound for bound in bounds if bound is not None), 1)
    wanted = whole = Cut.of(size, slicer, max_slices)
    cut, kept, changes = whole.shrunk(largest), num_frames, []
    if budget.max_rows is not None:
        share = budget.max_rows // num_frames
        while any(cut.grid) and sum(cut.crop_rows) > share:
            whole = Cut.of(size, slicer, min(math.prod(cut.grid) - 1, share // math.prod(cut.slice)))
            cut = whole.shrunk(largest)
        kept = max(min(num_frames, budget.max_rows // sum(cut.crop_rows)), 1)
    if whole != wanted:
        changes.append(f"cut into {math.prod(cut.grid)} slices, not {math.prod(wanted.grid)},")
    if kept < num_frames:
        changes.append(f"thinned to {kept} frames")
    if cut != whole:
        changes.append(f"scaled down to {max(cut.crop_rows)} tokens a crop")
    return cut, kept, [f"{size} was {change} to fit the limits." for change in changes]
