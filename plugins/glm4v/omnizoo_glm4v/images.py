"""Pictures. Each is stretched to one square, so all cost the same."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from PIL.Image import Resampling

from omnizoo.layers import CLIP_MEAN, CLIP_STD, normalize_pixels
from omnizoo.plugin import Budget, Embedded, Image, ImageModality, ImageSize, Layout, Limit, Options, Piece, Rows
from omnizoo_glm4v.encoder import VisionEncoder, VisionSpec

_OPENING, _PATCH, _CLOSING = "<|begin_of_image|>", "<|endoftext|>", "<|end_of_image|>"


class Images(ImageModality[Options, Layout]):
    placeholder = _OPENING + _PATCH + _CLOSING
    options = Options()
    max_items = 1

    def __init__(self, vision: VisionSpec, patches_share_position: bool) -> None:
        self.encoder = partial(VisionEncoder, vision)
        self._side = vision.image_size
        count = vision.tokens_across**2
        positions = torch.zeros(count, dtype=torch.int64) if patches_share_position else None
        # The markers' rows come from the encoder too, not from the word embeddings.
        self._runs = (
            Rows(count=1, token=_OPENING),
            Rows(count=count, token=_PATCH, positions=positions),
            Rows(count=1, token=_CLOSING),
        )
        seen = ImageSize(width=self._side, height=self._side)
        self._layout = Layout(num_rows=count + 2, piece_costs=(vision.tower.num_positions,), seen_size=seen)

    def layout(self, size: ImageSize, options: Options, budget: Budget) -> Layout:
        """The tower has no smaller size to offer a budget."""
        return self._layout

    def replace(self, layout: Layout, index: int) -> tuple[Rows, ...]:
        return self._runs

    def preprocess(self, item: Image, layout: Layout) -> Iterator[Piece]:
        square = item.resize((self._side, self._side), Resampling.BICUBIC)
        yield Piece(values=normalize_pixels(square, CLIP_MEAN, CLIP_STD))

    def dummy(self, limit: Limit, options: Options) -> list[ImageSize]:
        return [ImageSize(width=limit.width or self._side, height=limit.height or self._side)]

    def from_embeddings(self, data: Any, options: Options) -> list[Embedded]:
        layout = Layout(num_rows=self._layout.num_rows, seen_size=self._layout.seen_size)
        return [Embedded(layout=layout, features=item.features) for item in super().from_embeddings(data, options)]
