"""Making an item of a source or of embeddings: its family lays it out, within the engine's limits."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from omnizoo.media.audio import JoinedAudio
from omnizoo.media.frame_selection import SampledSize
from omnizoo.media.source import Source
from omnizoo.plugin import AnyModality, Budget, Features, Layout, Options, VideoModality
from omnizoo.prompt.items import MediaItem, about
from omnizoo.prompt.limits import Limits
from omnizoo.types import ImageSize, InputError

_LOW_DETAIL = ImageSize(width=512, height=512)
_MOST_LOW_DETAIL_PIXELS = 1.25 * _LOW_DETAIL.width * _LOW_DETAIL.height


@dataclass(frozen=True)
class Slot:
    """All that is known of an item before its content."""

    limits: Limits
    modality: AnyModality
    options: Options
    index: int
    label: str

    def item(self, source: Source[Any, Any], max_rows: int | None = None) -> MediaItem:
        layout = self.limits.layout(self.modality, source.size, self.options, max_rows)
        if isinstance(self.modality, VideoModality) and (use := self.modality.frame_use(layout)):
            source = source.narrowed(use)
        return self._item(layout, source=source, shrink=self._shrunk if isinstance(source.size, SampledSize) else None)

    def low_detail_item(self, source: Source[Any, Any]) -> MediaItem:
        """OpenAI's `"detail": "low"`: no dearer than a picture of 512x512, and cheaper where that is scaled up."""

        def layout(size: ImageSize, max_rows: int | None = None) -> Layout:
            found: Layout = self.modality.layout(size, self.options, Budget(max_rows=max_rows))
            return found

        def is_too_fine(max_rows: int) -> bool:
            seen = layout(source.size, max_rows).seen_size
            return seen is not None and seen.width * seen.height > _MOST_LOW_DETAIL_PIXELS

        rows = (square := layout(_LOW_DETAIL)).num_rows
        if square.seen_size is not None:
            rows = max(bisect_left(range(1, rows + 1), True, key=is_too_fine), 1)
        item = self.item(source, rows)
        if item.layout != layout(source.size, rows):  # the engine's limits took it further
            return item
        return replace(item, layout=replace(item.layout, warnings=layout(source.size).warnings))

    def embedded_item(self, layout: Layout, rows: torch.Tensor, feature_size: int) -> MediaItem:
        if list(rows.shape) != (expected := [layout.num_rows, feature_size]):
            raise InputError(
                f"the embeddings of item {self.index} have the shape {list(rows.shape)}, but this model needs "
                f"{expected}. Floats in a 3-D tensor, or in a list of 2-D ones, are read as embeddings; "
                "pass raw media as NumPy arrays."
            )
        if not torch.isfinite(rows).all():
            raise InputError(f"the embeddings of item {self.index} hold NaN or infinity.")
        return self._item(layout, features=Features(rows=rows.clone()))

    def _item(self, layout: Layout, **content: Any) -> MediaItem:
        return MediaItem(
            label=self.label, index=self.index, modality=self.modality, options=self.options, layout=layout, **content
        )

    def _shrunk(self, items: list[MediaItem], max_rows: int, max_model_len: int) -> list[MediaItem]:
        [video] = items
        assert video.source is not None
        note = (
            f"it was fitted to max_model_len={max_model_len}. Raise that, or pass a shorter clip, to keep more of it."
        )
        return [replace(self.item(video.source, max_rows), note=note)]


def joined_item(members: Sequence[MediaItem], limits: Limits) -> MediaItem:
    """Several sounds as one item."""
    first = members[0]
    label = f"{first.modality.kind} {first.index} to {members[-1].index}, joined"
    sources = [member.source for member in members if member.source and member.modality.kind == "audio"]
    with about(label):
        if len(sources) != len(members):
            raise InputError("only sounds can be joined, not precomputed embeddings.")
        return Slot(limits, first.modality, first.options, first.index, label).item(JoinedAudio(sources))
