"""Pictures, and what video shares with them: a picture is a video of one frame."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from PIL.Image import Resampling

from omnizoo.layers import CLIP_MEAN, CLIP_STD, Weights, normalize_pixels
from omnizoo.plugin import (
    Budget,
    Checkpoint,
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
    VideoSize,
    embedding_rows,
    embedding_sizes,
    require_values,
)
from omnizoo_qwen2_vl.encoder import VisionSpec
from omnizoo_qwen2_vl.geometry import PixelOptions, costliest, shrink, token_grid

_START, _END = "<|vision_start|>", "<|vision_end|>"


@dataclass(frozen=True, kw_only=True)
class GridLayout(Layout):
    grid: tuple[int, int, int]
    """Time steps, tokens down and tokens across."""
    times: tuple[int, ...] = ()
    """Each step's position on the time axis, unless they simply count up."""
    seconds_per_step: float | None = None


class Grids:
    kind: ClassVar[Any]
    options_type: ClassVar[Any] = PixelOptions
    timing_keys: tuple[str, ...] = ()
    """Further keys that precomputed embeddings may have."""

    def __init__(self, checkpoint: Checkpoint, vision: VisionSpec, encoder: Callable[[Weights], Encoder]) -> None:
        processor = checkpoint.processor_config(f"{self.kind}_processor")
        require_values(processor, f"the {self.kind} processor", do_resize=True, do_rescale=True, do_normalize=True)
        self.vision = vision
        self.encoder = encoder
        self.token = f"<|{self.kind}_pad|>"
        self.placeholder = _START + self.token + _END
        # A checkpoint's own fps says how to sample files, not how fast given frames run.
        self.options = self.options_type().updated(processor | {"fps": None})
        self.resample = Resampling(processor.get("resample", Resampling.BICUBIC))
        self.mean = processor.get("image_mean", CLIP_MEAN)
        self.std = processor.get("image_std", CLIP_STD)

    def replace(self, layout: GridLayout, index: int) -> list[str | Rows]:
        axes = np.indices(layout.grid).reshape(3, -1)
        if layout.times:
            axes[0] = np.take(layout.times, axes[0])
        positions = torch.from_numpy(axes)
        return [_START, Rows(count=layout.num_rows, token=self.token, positions=positions), _END]

    def from_embeddings(self, data: Any, options: Any) -> list[Embedded]:
        rows_key, grid_key, merge = f"{self.kind}_embeds", f"{self.kind}_grid_thw", self.vision.merge_size
        tensors = embedding_rows(data, rows_key, beside=(grid_key, *self.timing_keys))
        layouts = []
        for steps, height, width in embedding_sizes(data, grid_key, 3):
            if height % merge or width % merge or (self.kind == "image" and steps != 1):
                raise InputError(
                    f"{grid_key} has {[steps, height, width]}, but it counts time steps (1 for an image) "
                    f"and patches, in multiples of {merge}."
                )
            down, across = height // merge, width // merge
            grid = (steps, down, across)
            layouts.append(GridLayout(num_rows=steps * down * across, grid=grid, seen_size=self._pixels(down, across)))
        wanted, given = [layout.num_rows for layout in layouts], [len(rows) for rows in tensors]
        if given not in (wanted, [sum(wanted)]):
            raise InputError(f"{grid_key} describes items of {wanted} rows, but {rows_key} has {given}.")
        items = tensors if given == wanted else tensors[0].split(wanted)
        return [
            Embedded(layout=layout, features=Features(rows=rows)) for layout, rows in zip(layouts, items, strict=True)
        ]

    def to_embeddings(self, items: Sequence[Embedded]) -> dict[str, Any]:
        layouts: list[Any] = [item.layout for item in items]
        patches_per_token = torch.tensor([1, self.vision.merge_size, self.vision.merge_size])
        return {
            f"{self.kind}_embeds": torch.cat([item.features.rows for item in items]),
            f"{self.kind}_grid_thw": torch.tensor([layout.grid for layout in layouts]) * patches_per_token,
        }

    def _layout(self, size: ImageSize | VideoSize, steps: int, options: PixelOptions, budget: Budget) -> GridLayout:
        """To meet the budget, frames shrink as far as `min_pixels`; then they are dropped; then the last shrinks on."""
        unit, patches_per_token = self.vision.token_side, self.vision.merge_size**2
        down, across = token_grid(size.height, size.width, options, unit)
        wanted = self._grid_layout(steps, down, across)
        if budget.allows(wanted):
            return wanted
        max_rows = wanted.num_rows if budget.max_rows is None else budget.max_rows
        max_cost = wanted.piece_costs[0] if budget.max_piece_cost is None else budget.max_piece_cost
        per_step = min(down * across, max_cost // patches_per_token)
        smallest = max(min(per_step, options.min_pixels // unit**2), 1)
        kept = max(min(steps, max_rows // smallest), 1)
        per_step = max(min(per_step, max_rows // kept), 1)
        warnings = []
        if per_step < down * across:
            down, across = shrink(size.height, size.width, per_step)
            warnings.append(f"{size} was scaled down to {across * unit}x{down * unit} to fit the limits.")
        if kept < steps:
            warnings.append(f"{size} was thinned to {kept * self.vision.frames_per_step} frames to fit the limits.")
        return self._grid_layout(kept, down, across, *warnings)

    def _grid_layout(self, steps: int, down: int, across: int, *warnings: str) -> GridLayout:
        costs = (down * across * self.vision.merge_size**2,) * steps
        return GridLayout(
            num_rows=steps * down * across,
            piece_costs=costs,
            grid=(steps, down, across),
            warnings=warnings,
            seen_size=self._pixels(down, across),
        )

    def _pixels(self, down: int, across: int) -> ImageSize:
        return ImageSize(width=across * self.vision.token_side, height=down * self.vision.token_side)

    def _piece(self, frames: Sequence[Image], layout: GridLayout) -> Piece:
        _, down, across = layout.grid
        size = (across * self.vision.token_side, down * self.vision.token_side)
        pixels = np.stack([np.asarray(frame.resize(size, self.resample)) for frame in frames])
        return Piece(values=normalize_pixels(pixels, self.mean, self.std))


class Images(Grids, ImageModality[PixelOptions, GridLayout]):
    kind = "image"

    def layout(self, size: ImageSize, options: PixelOptions, budget: Budget) -> GridLayout:
        return self._layout(size, 1, options, budget)

    def preprocess(self, item: Image, layout: GridLayout) -> Iterator[Piece]:
        yield self._piece([item], layout)

    def dummy(self, limit: Limit, options: PixelOptions) -> list[ImageSize]:
        height, width = costliest(limit, options, self.vision.token_side)
        return [ImageSize(width=width, height=height)]
