"""Encoding an append's media in the engine, also those whose rows depend on the appends before."""

import secrets
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from torch import Tensor

from omnizoo.frontend import Frontend
from omnizoo.model.model import Variant
from omnizoo.plugin import Encoder, Features, SessionState
from omnizoo.prompt.items import MediaItem
from omnizoo.types import Kind


class AppendEncoding(ExitStack):
    """Iterate over it, and wait for each future in turn. Leaving it withdraws the work that is not yet done."""

    def __init__(
        self,
        front: Frontend,
        items: Sequence[MediaItem],
        variant: Variant,
        state: SessionState | None,
        carried_kinds: Collection[Kind],
    ) -> None:
        super().__init__()
        self.state = state
        self._front, self._variant = front, variant
        self._carried = [item for item in items if item.modality.kind in carried_kinds]
        self._independent = [item for item in items if item.modality.kind not in carried_kinds]
        self._rows: dict[MediaItem, Future[Tensor]] = {}

    def __iter__(self) -> Iterator[Future[Tensor]]:
        independent = self._start(self._independent, self._variant)
        for item in self._carried:
            assert self.state is not None
            carrier = _Carrier(self._variant.encoders[kind := item.modality.kind], self.state)
            # No other request may find these rows in the cache.
            secret = {kind: secrets.token_bytes()}
            own = replace(self._variant, encoders={kind: carrier}, encoder_identities=secret, reuses_rows=False)
            yield from self._start([item], own)
            self.state = carrier.state
        yield from independent

    def encoded(self) -> dict[MediaItem, MediaItem]:
        """For each item, the same with its features in place of its source."""
        return {
            item: replace(item, source=None, features=Features(rows=rows.result().to("cpu", copy=True)))
            for item, rows in self._rows.items()
        }

    def _start(self, items: Sequence[MediaItem], variant: Variant) -> list[Future[Tensor]]:
        futures = self.enter_context(self._front.encoding(items, variant))
        self._rows.update(zip(items, futures, strict=True))
        return futures


class _Carrier(Encoder):
    """Gathers one item's pieces, since a session's state encodes them together."""

    def __init__(self, encoder: Encoder, state: SessionState) -> None:
        self.state = state
        self._encoder, self._pieces = encoder, list[Any]()

    def encode(self, pieces: Sequence[Any]) -> Sequence[Tensor]:
        self._pieces += pieces
        return [piece.values for piece in pieces]

    def assemble(self, outputs: Sequence[Tensor], layout: Any) -> Features:
        rows, self.state = self.state.encode(self._encoder, self._pieces)
        return Features(rows=rows)
