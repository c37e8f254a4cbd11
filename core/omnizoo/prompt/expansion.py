"""From text and items to token ids, the spans that take features, and positions."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from omnizoo.plugin import Rows
from omnizoo.prompt.items import MediaItem
from omnizoo.prompt.placeholders import Segment
from omnizoo.prompt.tokenizer import PromptTokenizer
from omnizoo.types import EngineError, InputError


@dataclass(frozen=True, kw_only=True, eq=False)
class Span:
    """Prompt positions `start:stop` take an item's features, from `first_row` on."""

    start: int
    stop: int
    item: MediaItem
    first_row: int
    positions: NDArray[np.int64] | None
    """`[tokens, axes]`, relative to the cursor."""


def expand(
    segments: Sequence[Segment], joined: Mapping[MediaItem, MediaItem], tokenizer: PromptTokenizer
) -> tuple[list[int], list[Span]]:
    """Token ids and spans. `joined` maps each member of a join to the item whose rows it takes."""
    token_ids: list[int] = []
    spans: list[Span] = []
    rows_taken: Counter[MediaItem] = Counter()
    text: list[str] = []
    before = ""

    def flush(after: str = "") -> None:
        # With the neighbouring tokens attached, a stretch is tokenised exactly as it would be within the whole.
        if stretch := "".join(text):
            ids = tokenizer.encode(before + stretch + after)
            token_ids.extend(ids[bool(before) : len(ids) - bool(after)])
        text.clear()

    for segment in segments:
        if isinstance(segment, str):
            text.append(segment)
        elif isinstance(segment, list):
            flush()
            token_ids += segment
            before = ""
        else:
            owner = joined.get(segment, segment)
            for part in _replacement(segment):
                if isinstance(part, str):
                    text.append(part)
                    continue
                flush(part.token)
                before, start = part.token, len(token_ids)
                token_ids += [tokenizer.added_token_id(part.token)] * part.count
                positions = None if part.positions is None else np.atleast_2d(part.positions.numpy()).T
                spans.append(
                    Span(start=start, stop=len(token_ids), item=owner, first_row=rows_taken[owner], positions=positions)
                )
                rows_taken[owner] += part.count
    flush()
    for owner, count in rows_taken.items():
        if count > owner.layout.num_rows:
            raise InputError(f"{owner.label} give {owner.layout.num_rows} rows for {count} places. Cut them evenly.")
    return token_ids, spans


def assign_positions(length: int, spans: Sequence[Span], num_axes: int) -> tuple[NDArray[np.int64], int]:
    """Each token's position `[length, axes]`, and that of the first generated token.

    A cursor counts tokens. A span with positions of its own adds them to the cursor, which then moves past the largest.
    """
    positions = np.empty((length, num_axes), np.int64)
    cursor = done = 0
    for span in spans:
        if span.positions is not None:
            if span.positions.shape not in ((span.stop - span.start, 1), (span.stop - span.start, num_axes)):
                raise EngineError(
                    f"The plugin's positions for {span.item.label} do not fit {num_axes} axes and its rows."
                )
            positions[done : span.start] = cursor + np.arange(span.start - done)[:, None]
            cursor += span.start - done
            positions[span.start : span.stop] = cursor + span.positions
            cursor += int(span.positions.max()) + 1
            done = span.stop
    positions[done:] = cursor + np.arange(length - done)[:, None]
    return positions, cursor + length - done


def _replacement(item: MediaItem) -> list[str | Rows]:
    parts = [part for part in item.modality.replace(item.layout, item.index) if isinstance(part, str) or part.count]
    if (count := sum(part.count for part in parts if isinstance(part, Rows))) != item.layout.num_rows:
        raise EngineError(
            f"The plugin's replace() has {count} rows for {item.label}, but its layout() has {item.layout.num_rows}."
        )
    return parts
