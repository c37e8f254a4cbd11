"""A picture is squeezed into a square. With pan and scan, crops along its long side follow."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from PIL.Image import Resampling

from omnizoo.layers import normalize_pixels
from omnizoo.plugin import (
    Budget,
    Checkpoint,
    CheckpointError,
    Embedded,
    Image,
    ImageModality,
    ImageSize,
    InputError,
    Layout,
    Limit,
    Options,
    Piece,
    Rows,
    finest_layout,
    option,
    require_values,
)
from omnizoo_gemma.v3.encoder import VisionEncoder, tower_spec

_START, _TOKEN, _END = "<start_of_image>", "<image_soft_token>", "<end_of_image>"


@dataclass(frozen=True, kw_only=True)
class PanAndScan(Options):
    do_pan_and_scan: bool = option(False, "Add crops of a wide or tall picture.", per_item=True)
    pan_and_scan_min_crop_size: int = option(256, "The shortest side of a crop, in pixels.", minimum=1)
    pan_and_scan_max_num_crops: int = option(4, "The most crops of one picture.", minimum=1, maximum=64)
    pan_and_scan_min_ratio_to_activate: float = option(1.2, "The least aspect ratio that gets crops.", above=0)

    def num_crops(self, size: ImageSize) -> int:
        (short, long), least = sorted((size.width, size.height)), self.pan_and_scan_min_crop_size
        if not self.do_pan_and_scan or long / short < self.pan_and_scan_min_ratio_to_activate:
            return 0
        count = min(self.pan_and_scan_max_num_crops, max(2, min(math.floor(long / short + 0.5), long // least)))
        length = math.ceil(long / count)
        # Crops of a few pixels can reach the end early, which would leave the last ones empty.
        return math.ceil(long / length) if min(length, short) >= least else 0


class Images(ImageModality[PanAndScan, Layout]):
    """The first piece is the whole picture, and any others are its crops."""

    placeholder = _START

    def __init__(self, checkpoint: Checkpoint, hidden_size: int) -> None:
        config, processor = checkpoint.config, checkpoint.processor_config("image_processor")
        self.tower = tower_spec(config["vision_config"])
        self.num_tokens: int = config.get("mm_tokens_per_image", 256)
        patches, tokens = math.isqrt(self.tower.num_positions), math.isqrt(self.num_tokens)
        if not tokens or tokens**2 != self.num_tokens or patches % tokens:
            raise CheckpointError(f"{patches}x{patches} patches cannot be pooled into {self.num_tokens} tokens.")
        self.side: int = config["vision_config"].get("image_size", 224)
        steps = {"do_resize": True, "do_rescale": True, "do_normalize": True, "rescale_factor": 1 / 255}
        require_values(processor, "the image processor", size={"height": self.side, "width": self.side}, **steps)
        self.mean, self.std = (processor.get(key, (0.5, 0.5, 0.5)) for key in ("image_mean", "image_std"))
        self.resample = Resampling(processor.get("resample", Resampling.BILINEAR))
        self.options = PanAndScan().updated(processor)
        self.encoder = partial(VisionEncoder, self.tower, self.num_tokens, hidden_size)

    def layout(self, size: ImageSize, options: PanAndScan, budget: Budget) -> Layout:
        wanted = options.num_crops(size)
        fewer = (options.updated({"pan_and_scan_max_num_crops": most}) for most in range(wanted - 1, 1, -1))
        counts = (wanted, *(coarser.num_crops(size) for coarser in fewer), 0) if wanted else (0,)
        return finest_layout(size, budget, map(self._with_crops, counts))

    def replace(self, layout: Layout, index: int) -> list[str | Rows]:
        view: list[str | Rows] = [
            f"\n\n{_START}",
            Rows(count=self.num_tokens, token=_TOKEN, sees_ahead=True),
            f"{_END}\n\n",
        ]
        if not (num_crops := layout.num_rows // self.num_tokens - 1):
            return view
        crops = [" ", *view] * num_crops
        return ["Here is the original image ", *view, " and here are some crops to help you see better", *crops]

    def preprocess(self, item: Image, layout: Layout) -> Iterator[Piece]:
        yield self._piece(item)
        (width, height), count = item.size, len(layout.piece_costs) - 1
        for index in range(count):
            length = math.ceil(max(width, height) / count)
            start, stop = index * length, min((index + 1) * length, max(width, height))
            yield self._piece(item.crop((start, 0, stop, height) if width >= height else (0, start, width, stop)))

    def dummy(self, limit: Limit, options: PanAndScan) -> list[ImageSize]:
        """The thinnest strip that may be cropped has the most crops, whichever way it lies."""
        least = options.pan_and_scan_min_crop_size
        ratio = max(options.pan_and_scan_max_num_crops, options.pan_and_scan_min_ratio_to_activate, 2)
        sides = (self.side, self.side)
        strips = [(math.ceil(least * ratio), least), (least, math.ceil(least * ratio))]
        sizes = [
            ImageSize(width=min(width, limit.width or width), height=min(height, limit.height or height))
            for width, height in (sides, *strips)
        ]
        return [max(sizes, key=options.num_crops)]

    def from_embeddings(self, data: Any, options: PanAndScan) -> Sequence[Embedded]:
        items = super().from_embeddings(data, options)
        if odd := [item.layout.num_rows for item in items if item.layout.num_rows % self.num_tokens]:
            raise InputError(
                f"image_embeds must have {self.num_tokens} rows for a picture and for each of its crops, not {odd[0]}."
            )
        return items

    def _with_crops(self, count: int) -> Layout:
        return Layout(
            num_rows=(1 + count) * self.num_tokens,
            piece_costs=(self.tower.num_positions,) * (1 + count),
            seen_size=ImageSize(width=self.side, height=self.side),
        )

    def _piece(self, view: Image) -> Piece:
        return Piece(values=normalize_pixels(view.resize((self.side, self.side), self.resample), self.mean, self.std))
