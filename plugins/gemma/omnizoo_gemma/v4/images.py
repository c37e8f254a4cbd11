"""A picture is scaled, up or down, to the largest grid of its shape within a number of tokens."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from PIL.Image import Resampling

from omnizoo.layers import Weights, normalize_pixels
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
    VideoSize,
    finest_layout,
    option,
    require_values,
)
from omnizoo_gemma.v4.vision import VisionSpec


@dataclass(frozen=True, kw_only=True)
class TokenBudget(Options):
    max_soft_tokens: Literal[70, 140, 280, 560, 1120] = option(
        280, "The most tokens for a picture, or for a frame.", per_item=True
    )


class Pictures:
    """What pictures and the frames of a video share."""

    kind: ClassVar[Any]
    placeholder: str
    defaults: ClassVar[Any]

    def __init__(
        self, checkpoint: Checkpoint, tower: VisionSpec, encoder: Callable[[Weights], Encoder], *, sees_ahead: bool
    ) -> None:
        self.processor = processor = checkpoint.processor_config(f"{self.kind}_processor")
        sizes = {"patch_size": tower.patch_size, "pooling_kernel_size": tower.pooling_kernel_size}
        steps = {"do_resize": True, "do_rescale": True, "rescale_factor": 1 / 255}
        require_values(processor, f"the {self.kind} processor", **sizes, **steps)
        self.tower, self.encoder, self.sees_ahead = tower, encoder, sees_ahead
        self.token_side = tower.patch_size * tower.pooling_kernel_size
        self.resample = Resampling(processor.get("resample", Resampling.BICUBIC))
        # The file's own rate or count says how to sample files, not how fast given frames run.
        self.options = self.defaults.updated(processor | {"fps": None, "num_frames": None})
        # After the processor's own normalising, usually none, the tower takes 2x - 1.
        given = processor if processor.get("do_normalize", self.kind == "video") else {}
        mean, std = given.get("image_mean", (0.0,) * 3), given.get("image_std", (1.0,) * 3)
        self.mean, self.std = [m + s / 2 for m, s in zip(mean, std, strict=True)], [s / 2 for s in std]

    def _picture(self, size: ImageSize | VideoSize, options: TokenBudget, budget: Budget) -> Layout:
        patches, wanted = self.tower.pooling_kernel_size**2, options.max_soft_tokens
        most = min(budget.max_rows or wanted, (budget.max_piece_cost or wanted * patches) // patches, wanted)
        return finest_layout(size, budget, (self._grid(size, tokens) for tokens in (wanted, max(most, 1))))

    def _grid(self, size: ImageSize | VideoSize, tokens: int) -> Layout:
        """The order of the floating-point operations is the authors', and decides the rounding."""
        unit, pool = self.token_side, self.tower.pooling_kernel_size
        factor = math.sqrt(tokens * unit**2 / (size.height * size.width))
        sides = [math.floor(factor * side / unit) for side in (size.width, size.height)]
        longest = min(tokens, self.tower.position_embedding_size // pool)
        across, down = (min(max(side, 1), longest) for side in sides)
        seen = ImageSize(width=across * unit, height=down * unit)
        return Layout(num_rows=down * across, piece_costs=(down * across * pool**2,), seen_size=seen)

    def _fullest(self, options: TokenBudget) -> ImageSize:
        """Small pictures are enlarged, so no limit on the sides spares the largest grid."""
        tokens = options.max_soft_tokens
        down = next(side for side in range(math.isqrt(tokens), 0, -1) if tokens % side == 0)
        return ImageSize(width=tokens // down * self.token_side, height=down * self.token_side)

    def _span(self, count: int) -> list[str | Rows]:
        return ["<|image>", Rows(count=count, token=self.placeholder, sees_ahead=self.sees_ahead), "<image|>"]

    def _piece(self, picture: Image, layout: Layout) -> Piece:
        assert layout.seen_size is not None
        resized = picture.resize((layout.seen_size.width, layout.seen_size.height), self.resample)
        return Piece(values=normalize_pixels(resized, self.mean, self.std))


class Images(Pictures, ImageModality[TokenBudget, Layout]):
    kind = "image"
    placeholder = "<|image|>"
    defaults = TokenBudget()

    def layout(self, size: ImageSize, options: TokenBudget, budget: Budget) -> Layout:
        return self._picture(size, options, budget)

    def replace(self, layout: Layout, index: int) -> list[str | Rows]:
        return self._span(layout.num_rows)

    def preprocess(self, item: Image, layout: Layout) -> Iterator[Piece]:
        yield self._piece(item, layout)

    def dummy(self, limit: Limit, options: TokenBudget) -> list[ImageSize]:
        return [self._fullest(options)]
