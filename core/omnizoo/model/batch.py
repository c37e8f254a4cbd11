"""A step's inputs as one record, and its one builder."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from omnizoo.blocks.block import Group
from omnizoo.kernels import PAGE_SIZE
from omnizoo.model.architecture import DecoderModules


class CrossFeed(NamedTuple):
    """The item that a sequence attends across to."""

    pages: range
    num_rows: int
    rows: Tensor | None = None
    """Its features, while its keys and values are not yet in those pages."""


class CrossFill(NamedTuple):
    """An item whose keys and values a step writes, from the given slot on, before anything reads them."""

    modules: DecoderModules
    rows: Tensor
    first_slot: int


class Feed(NamedTuple):
    """One sequence's part of a step."""

    modules: DecoderModules
    start: int
    """How many of its tokens are in `pages` already."""
    token_ids: Sequence[int]
    positions: Sequence[int]
    """Each token's axes in turn."""
    long_rotary: bool
    pages: Sequence[int]
    num_outputs: int
    """Of the last so many tokens before `num_seen_only`, the logits are wanted."""
    media_rows: Sequence[tuple[int, Tensor]] = ()
    """Features, each for the tokens from the given index of `token_ids` on."""
    state_source: int | None = None
    """The slot with its recurrent state at `start`."""
    state_targets: Sequence[tuple[int, int]] = ()
    """Slots for that state, each after the token at the given index of `token_ids`."""
    whole_spans: Sequence[tuple[int, int]] = ()
    """The start and stop, in `token_ids`, of each run of tokens that see one another."""
    num_seen_only: int = 0
    """The last so many tokens are there only for earlier ones to see."""
    window_pages: Sequence[int] = ()
    """Those of layers with a window, from the sequence's `first_window_page` on. Without any, they use `pages`."""
    first_window_page: int = 0
    cross: CrossFeed | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class Batch:
    arrays: Mapping[str, Any]
    """`token_ids`, `positions`, `long_rotary`, `output_rows` and the fields of a `PagedBatch`.

    They are NumPy's when built, and the decoder takes them as tensors on its device.
    """
    groups: Sequence[Group]
    modules: Sequence[DecoderModules]
    """For each group."""
    media_rows: Sequence[tuple[int, Tensor]] = ()
    cross_fills: Sequence[CrossFill] = ()
    carried: Mapping[str, Tensor] = field(default_factory=dict)
    """What the step begins with as its `carried`."""
    wants_all_hidden: bool = False
    """The hidden states of every token, not only of the output rows."""


def build_batch(feeds: Sequence[Feed]) -> Batch:
    """Feeds that share an adapter should lie together."""
    token_ids, positions, long_rotary, slots, output_rows = (
        list[int](),
        list[int](),
        list[int](),
        list[int](),
        list[int](),
    )
    media_rows, groups, modules, starts = [], [], [], [0]
    page_table = np.zeros((len(feeds), max(len(feed.pages) for feed in feeds)), np.int32)
    state_targets = np.full(sum(len(feed.token_ids) for feed in feeds), -1, np.int32)
    for _, members in groupby(feeds, lambda feed: id(feed.modules)):
        firsts = len(starts) - 1, len(slots), len(output_rows)
        for feed in members:
            count, pages = len(feed.token_ids), feed.pages
            media_rows += [(len(slots) + index, rows) for index, rows in feed.media_rows]
            for index, slot in feed.state_targets:
                state_targets[len(slots) + index] = slot
            token_ids += feed.token_ids
            positions += feed.positions
            long_rotary += [feed.long_rotary] * count
            slots += [pages[i // PAGE_SIZE] * PAGE_SIZE + i % PAGE_SIZE for i in range(feed.start, feed.start + count)]
            output_rows += range((end := len(slots) - feed.num_seen_only) - feed.num_outputs, end)
            page_table[len(starts) - 1, : len(pages)] = pages
            starts.append(len(slots))
        groups.append(Group(*map(slice, firsts, (len(starts) - 1, len(slots), len(output_rows)))))
        modules.append(feed.modules)
    arrays = {
        "token_ids": np.array(token_ids, np.int64),
        "positions": np.array(positions, np.int32).reshape(len(slots), -1),
        "long_rotary": np.array(long_rotary, np.int32),
        "output_rows": np.array(output_rows, np.int32),
        "query_starts": np.array(starts, np.int32),
        "lengths": np.array([feed.start + len(feed.token_ids) for feed in feeds], np.int32),
        "page_table": page_table,
        "slots": np.array(slots, np.int32),
        "state_sources": np.array([-1 if feed.state_source is None else feed.state_source for feed in feeds], np.int32),
        "state_targets": state_targets,
    }
    if any(feed.whole_spans for feed in feeds):
        arrays["horizons"] = np.concatenate([_horizons(feed) for feed in feeds])
    if feeds[0].window_pages:
        arrays["window_page_table"], arrays["window_slots"] = _window_arrays(feeds, page_table.shape)
    if crosses := [feed.cross for feed in feeds if feed.cross]:
        arrays["cross_page_table"] = np.array([np.arange(c.pages.start, c.pages.stop) for c in crosses], np.int32)
        arrays["cross_lengths"] = np.array([cross.num_rows for cross in crosses], np.int32)
    fills = {
        cross.pages: CrossFill(feed.modules, cross.rows, cross.pages.start * PAGE_SIZE)
        for feed in feeds
        if (cross := feed.cross) and cross.rows is not None
    }
    return Batch(arrays=arrays, groups=groups, modules=modules, media_rows=media_rows, cross_fills=[*fills.values()])


def _horizons(feed: Feed) -> NDArray[np.int32]:
    horizons = np.arange(1, len(feed.token_ids) + 1, dtype=np.int32)
    for start, stop in feed.whole_spans:
        horizons[start:stop] = stop
    return horizons + np.int32(feed.start)


def _window_arrays(feeds: Sequence[Feed], shape: tuple[int, ...]) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    table, slots = np.zeros(shape, np.int32), list[int]()
    for row, feed in enumerate(feeds):
        pages, first = feed.window_pages, feed.first_window_page
        table[row, first : first + len(pages)] = pages
        tokens = range(feed.start, feed.start + len(feed.token_ids))
        slots += [pages[i // PAGE_SIZE - first] * PAGE_SIZE + i % PAGE_SIZE for i in tokens]
    return table, np.array(slots, np.int32)
