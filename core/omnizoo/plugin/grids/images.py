"""A picture: one grid of tokens."""

from collections.abc import Iterator
from typing import Any

from PIL.Image import Image

from omnizoo.plugin.grids.geometry import AreaOptions, Sizing
from omnizoo.plugin.grids.steps import GridLayout, Grids
from omnizoo.plugin.modality import Budget, Embedded, ImageModality, Limit, Piece, Rows
from omnizoo.types import ImageSize


class GridImages(Grids, ImageModality[AreaOptions, GridLayout]):
    """A picture keeps its shape, and is resized to whole tokens within bounds on its area."""

    kind = "image"
    defaults = AreaOptions()
    counted_frames = 1
    """The bounds are on the area of so many copies of a picture."""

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
        unit = self.tower.token_side
        return Sizing(unit=unit, least=options.min_pixels, most=options.max_pixels, frames=self.counted_frames)
