"""Pictures: their option, their tokens and their pixels."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Resampling, Transpose

from omnizoo.layers import CLIP_MEAN, CLIP_STD, Weights, normalize_pixels
from omnizoo.plugin import (
    SPLIT,
    Budget,
    Checkpoint,
    Encoder,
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
)
from omnizoo_phi3v.geometry import TILE, CropLayout, costliest, crop_layout, resized_sides

_HALFWAY_TAPS = np.array([-3, 19, 19, -3], np.float32) / 32
"""PyTorch's cubic kernel, halfway between two pixels."""


@dataclass(frozen=True, kw_only=True)
class CropOptions(Options):
    num_crops: int = option(1, "the most crops that a picture is cut into", minimum=1, maximum=1024)


class Images(ImageModality[CropOptions, CropLayout]):
    placeholder = "<|image_{n}|>"

    def __init__(self, checkpoint: Checkpoint, encoder: Callable[[Weights], Encoder]) -> None:
        processor = checkpoint.processor_config("image_processor")
        self.encoder = encoder
        self.options = CropOptions().updated(processor)
        self.mean = processor.get("image_mean", CLIP_MEAN)
        self.std = processor.get("image_std", CLIP_STD)

    def layout(self, size: ImageSize, options: CropOptions, budget: Budget) -> CropLayout:
        if resized_sides(size, options.num_crops)[1] == 0:
            raise InputError(f"{size} is too thin: its resized side is 0 pixels. Crop or pad it, or raise num_crops.")
        return finest_layout(size, budget, (crop_layout(size, count) for count in range(options.num_crops, 0, -1)))

    def replace(self, layout: Layout, index: int) -> list[str | Rows]:
        # The authors tokenise the text between pictures stretch by stretch, each with its own start token.
        return [SPLIT, Rows(count=layout.num_rows, token="<|image|>"), f"{SPLIT}<s>{SPLIT}"]

    def preprocess(self, item: Image, layout: CropLayout) -> Iterator[Piece]:
        canvas = _canvas(item, layout.sides)
        yield Piece(values=normalize_pixels(_to_one_tile(_to_one_tile(canvas, 0), 1), self.mean, self.std))
        for top, left in product(range(0, canvas.shape[0], TILE), range(0, canvas.shape[1], TILE)):
            yield Piece(values=normalize_pixels(canvas[top : top + TILE, left : left + TILE], self.mean, self.std))

    def dummy(self, limit: Limit, options: CropOptions) -> list[ImageSize]:
        return [costliest(limit, options.num_crops)]


def _canvas(image: Image, sides: tuple[int, int]) -> NDArray[np.uint8]:
    """The picture, resized and centred on white crops."""
    # Pillow rounds between its two passes, so an upright picture must be resized lying down, as the authors do.
    upright = image.width < image.height
    lying = (image.transpose(Transpose.TRANSPOSE) if upright else image).resize(sides, Resampling.BILINEAR)
    spare = -lying.height % TILE
    canvas = np.pad(np.asarray(lying), ((spare // 2, spare - spare // 2), (0, 0), (0, 0)), constant_values=255)
    return canvas.swapaxes(0, 1) if upright else canvas


def _to_one_tile(pixels: NDArray[Any], axis: int) -> NDArray[Any]:
    """Shrink an axis as PyTorch's bicubic does without antialiasing. The factor is whole, which leaves two cases."""
    factor = pixels.shape[axis] // TILE
    centres = np.arange(TILE) * factor + factor // 2
    if factor % 2:
        return np.asarray(pixels.take(centres, axis))
    taps = [pixels.take(centres + offset, axis, mode="clip") * tap for offset, tap in enumerate(_HALFWAY_TAPS, -2)]
    return np.asarray(sum(taps))
