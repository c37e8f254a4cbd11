"""A picture: one grid of tokens."""

from collections.abc import Iterator
from typing import Any

from omnizoo.plugin import Budget, Embedded, Image, ImageModality, ImageSize, Limit, Piece, Rows
from omnizoo_qwen3_vl.geometry import AreaOptions, Sizing
from omnizoo_qwen3_vl.grids import GridLayout, Grids


class Images(Grids, ImageModality[AreaOptions, GridLayout]):
    kind = "image"
    defaults = AreaOptions()

    def layout(self, size: ImageSize, options: AreaOptions, budget: Budget) -> GridLayout:
        return self._within(budget, size, 1, *self._sizing(options).grid(size.height, size.width))

    def replace(self, layout: GridLayout, index: int) -> list[str | Rows]:
        return self._step(layout)

    def preprocess(self, item: Image, layout: GridLayout) -> Iterator[Piece]:
        yield self._piece([item], layout)

    def dummy(self, limit: Limit, options: AreaOptions) -> list[ImageSize]:
        height, width = self._sizing(options).costliest(limit)
        return [ImageSize(width=width, height=height)]

    def from_embeddings(self, data: Any, options: AreaOptions) -> list[Embedded]:
        return self._embedded(data)

    def _sizing(self, options: AreaOptions) -> Sizing:
        return Sizing(unit=self.vision.token_side, least=options.min_pixels, most=options.max_pixels)
