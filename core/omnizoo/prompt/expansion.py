"""From text and items to token ids, the spans that take features, and positions."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress, count
from operator import ne
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from omnizoo.plugin import Rows
from omnizoo.prompt.items import MediaItem
from omnizoo.prompt.memo import TextMemo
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
    sees_ahead: bool = False


class _Progress(NamedTuple):
    num_tokens: int = 0
    num_spans: int = 0
    before: str = ""
    """The token of the rows that `text` follows."""
    text: str = ""
    """Not yet tokenised."""


class Expansion(NamedTuple):
    token_ids: list[int]
    spans: list[Span]
    segments: Sequence[Segment]
    progress: Sequence[_Progress]
    """Before each segment, so that another expansion can go on from there. Empty where items are joined."""


def expand(
    segments: Sequence[Segment],
    joined: Mapping[MediaItem, MediaItem],
    tokenizer: PromptTokenizer | TextMemo,
    earlier: Expansion | None = None,
) -> Expansion:
    """`joined` maps each member of a join to the item whose rows it takes. What begins as `earlier` did is kept."""
    token_ids: list[int] = []
    spans: list[Span] = []
    progress: list[_Progress] = []
    rows_taken: Counter[MediaItem] = Counter()
    before = text = ""
    if earlier and earlier.progress and not joined:
        kept = min(num_equal(segments, earlier.segments), len(earlier.progress) - 1)
        num_tokens, num_spans, before, text = earlier.progress[kept]
        token_ids, spans = earlier.token_ids[:num_tokens], earlier.spans[:num_spans]
        progress += earlier.progress[:kept]

    def flush(after: str = "") -> None:
        # With the neighbouring tokens attached, a stretch is tokenised exactly as it would be within the whole.
        if text:
            ids = tokenizer.encode(before + text + after)
            token_ids.extend(ids[bool(before) : len(ids) - bool(after)])

    for segment in segments[len(progress) :]:
        progress.append(_Progress(len(token_ids), len(spans), before, text))
        if isinstance(segment, str):
            text += segment
        elif isinstance(segment, list):
            flush()
            token_ids += segment
            before = text = ""
        else:
            owner = joined.get(segment, segment)
            for part in _replacement(segment):
                if isinstance(part, str):
                    text += part
                    continue
                flush(part.token)
                before, text, start = part.token, "", len(token_ids)
                token_ids += [tokenizer.added_token_id(part.token)] * part.count
                positions = None if part.positions is None else np.atleast_2d(part.positions.numpy()).T
                spans.append(
                    Span(
                        start=start,
                        stop=len(token_ids),
                        item=owner,
                        first_row=rows_taken[owner],
                        positions=positions,
                        sees_ahead=part.sees_ahead,
                    )
                )
                rows_taken[owner] += part.count
    flush()
    for owner, taken in rows_taken.items():
        if taken > owner.layout.num_rows:
            raise InputError(f"{owner.label} give {owner.layout.num_rows} rows for {taken} places. Cut them evenly.")
    return Expansion(token_ids, spans, segments, () if joined else progress)


def num_equal(one: Sequence[object], other: Sequence[object]) -> int:
    """The length of their common start."""
    return next(compress(count(), map(ne, one, other)), min(len(one), len(other)))


def moved(spans: Iterable[Span], offset: int) -> list[Span]:
    return [replace(span, start=span.start + offset, stop=span.stop + offset) for span in spans]


def with_items(spans: Iterable[Span], items: Mapping[MediaItem, MediaItem]) -> list[Span]:
    return [replace(span, item=items[span.item]) if span.item in items else span for span in spans]


def assign_positions(
    length: int, spans: Sequence[Span], num_axes: int, known: NDArray[np.int64] | None = None
) -> tuple[NDArray[np.int64], int]:
    """Each token's position `[length, axes]`, and that of the first generated token.

    A cursor counts tokens. A span with positions of its own adds them to the cursor, which then moves past the largest.
    `known` has those of the first tokens, and does not end within a span.
    """
    positions = np.empty((length, num_axes), np.int64)
    cursor = done = 0
    if known is not None and len(known):
        cursor, done = int(known.max()) + 1, len(known)
        positions[:done] = known
    for span in spans:
        if span.positions is not None and span.start >= done:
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
    if (rows := sum(part.count for part in parts if isinstance(part, Rows))) != item.layout.num_rows:
        raise EngineError(
            f"The plugin's replace() has {rows} rows for {item.label}, but its layout() has {item.layout.num_rows}."
        )
    return parts
