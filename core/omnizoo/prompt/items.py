"""One image, video or sound of a request, with its options and its layout. Nothing is decoded here."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from omnizoo.media.source import Source, digest_of
from omnizoo.plugin import AnyModality, Features, Item, Layout, Options
from omnizoo.prompt.inputs import MediaInput
from omnizoo.types import InputError, Kind


@contextmanager
def about(label: str) -> Iterator[None]:
    """Say which request or item an `InputError` concerns."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{label}: {error}") from error.__cause__


@dataclass(frozen=True, kw_only=True, eq=False)
class MediaItem:
    """It has either a `source` to encode or its `features`."""

    label: str
    index: int
    modality: AnyModality
    options: Options
    layout: Layout
    source: Source[Any, Any] | None = None
    features: Features | None = None
    note: str | None = None
    """One more warning."""
    prefix: str = ""
    """What chat writes before its placeholder."""
    shrink: "Callable[[list[MediaItem], int, int], list[MediaItem]] | None" = None
    """On a clip's first item: given all its items, the most rows and `max_model_len`, it gives those that fit."""

    @property
    def digest(self) -> bytes:
        """No `cached_property`: before Python 3.12 that holds one lock for all items."""
        known: dict[str, bytes] = vars(self)
        return known.get("digest") or known.setdefault("digest", self._hash())

    def _hash(self) -> bytes:
        if self.features is not None:
            return digest_of(self.features.rows.float().numpy(force=True), "embeddings")
        assert self.source is not None
        with about(self.label):
            return self.source.digest()

    @cached_property
    def key(self) -> bytes:
        """Covers all that decides its features, the adapter aside."""
        return digest_of(self.digest, self.modality.kind, self.source and self.source.size, self.layout, self.options)

    @property
    def is_hashed(self) -> bool:
        return "key" in vars(self)

    @cached_property
    def public(self) -> Item:
        return Item(
            kind=self.modality.kind,
            index=self.index,
            size=self.source.size if self.source else None,
            layout=self.layout,
            placeholder=self.prefix + self.modality.chat_placeholder(self.index),
        )

    @property
    def warnings(self) -> list[str]:
        found = (*(self.source.warnings if self.source else ()), *self.layout.warnings, self.note)
        return [f"{self.label}: {warning}" for warning in found if warning]


ItemsByInput = dict[MediaInput, list[MediaItem]]


def num_rows(items: Iterable[MediaItem]) -> int:
    return sum(item.layout.num_rows for item in items)


def renumbered(items: Mapping[MediaInput, list[MediaItem]]) -> ItemsByInput:
    """In order and without gaps, after some were moved or dropped."""
    counts: Counter[Kind] = Counter()

    def in_turn(item: MediaItem) -> MediaItem:
        index = counts[item.modality.kind]
        counts[item.modality.kind] += 1
        return item if item.index == index else replace(item, index=index)

    return {entry: [in_turn(item) for item in group] for entry, group in items.items()}
