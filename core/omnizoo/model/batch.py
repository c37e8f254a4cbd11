"""A step's inputs as one record, and its one builder."""

from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain, compress, groupby, pairwise, repeat
from operator import add, sub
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
    pages: "array[int]"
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

    They are NumPy's when built, and the decoder takes them as tensors on its device. In place of `page_table` it may
    have all the `pages` end to end and their `page_starts`, so that one long sequence does not widen what is uploaded.
    """
    page_width: int = 0
    """The most pages of one sequence. As many zeros follow the last of `pages`."""
    groups: Sequence[Group]
    modules: Sequence[DecoderModules]
    """For each group."""
    media_rows: Sequence[tuple[int, Tensor]] = ()
    cross_fills: Sequence[CrossFill] = ()
    carried: Mapping[str, Tensor] = field(default_factory=dict)
    """What the step begins with as its `carried`."""
    wants_all_hidden: bool = False
    """The hidden states of every token, not only of the output rows."""
    embeddings: Tensor | None = None
    """The first block's result, if that has been run already."""
    logits: Tensor | None = None
    """Where to leave them, in float32."""
    sampled: Tensor | None = None
    """Tokens that the host does not know yet. A token id of `~i` stands for the one at index i."""

    def page_table(self, placed: Mapping[str, Tensor]) -> Tensor:
        """Beyond a sequence's own pages its row has the next one's, which are never read."""
        return placed["pages"].unfold(0, self.page_width, 1)[placed["page_starts"]]

    def with_sampled(self, token_ids: Tensor) -> Tensor:
        assert self.sampled is not None
        return self.sampled.index_select(0, (~token_ids).clamp_(min=0)).where(token_ids < 0, token_ids)


def build_batch(feeds: Sequence[Feed]) -> Batch:
    """Feeds that share an adapter should lie together. It works field by field, since a step may have thousands."""
    of = dict(zip(Feed._fields, zip(*feeds, strict=True), strict=True))
    counts = list(map(len, of["token_ids"]))
    starts, lengths = list(accumulate(counts, initial=0)), list(map(add, of["start"], counts))
    ends = list(map(sub, starts[1:], of["num_seen_only"]))
    paging, width = _paging(of["pages"])
    state_targets = [-1] * starts[-1]
    for first, targets in compress(zip(starts, of["state_targets"], strict=False), of["state_targets"]):
        for index, slot in targets:
            state_targets[first + index] = slot
    lists = {
        "positions": list(chain.from_iterable(of["positions"])),
        "long_rotary": list(chain.from_iterable(map(repeat, of["long_rotary"], counts))),
        "output_rows": list(chain.from_iterable(map(range, map(sub, ends, of["num_outputs"]), ends))),
        "query_starts": starts,
        "lengths": lengths,
        "slots": _slots(of["pages"], of["start"], lengths),
        "state_sources": [-1 if slot is None else slot for slot in of["state_source"]],
        "state_targets": state_targets,
    }
    arrays: dict[str, NDArray[Any]] = {name: np.array(values, np.int32) for name, values in lists.items()}
    arrays["token_ids"] = np.array(list(chain.from_iterable(of["token_ids"])), np.int64)
    arrays["positions"] = arrays["positions"].reshape(starts[-1], -1)
    arrays |= paging
    if any(of["whole_spans"]):
        arrays["horizons"] = np.concatenate([_horizons(feed) for feed in feeds])
    if feeds[0].window_pages:
        arrays["window_page_table"], arrays["window_slots"] = _window_arrays(feeds, (len(feeds), width))
    fills = {}
    if crosses := list(filter(None, of["cross"])):
        firsts = np.array([cross.pages.start for cross in crosses], np.int32)
        arrays["cross_page_table"] = firsts[:, None] + np.arange(len(crosses[0].pages), dtype=np.int32)
        arrays["cross_lengths"] = np.array([cross.num_rows for cross in crosses], np.int32)
        fills = {
            cross.pages: CrossFill(modules, cross.rows, cross.pages.start * PAGE_SIZE)
            for modules, cross in zip(of["modules"], crosses, strict=True)
            if cross.rows is not None
        }
    bounds = list(accumulate((len(list(run)) for _, run in groupby(of["modules"], id)), initial=0))
    outputs = list(accumulate(of["num_outputs"], initial=0))
    with_media = compress(zip(starts, of["media_rows"], strict=False), of["media_rows"])
    return Batch(
        arrays=arrays,
        page_width=width,
        groups=[
            Group(slice(a, b), slice(starts[a], starts[b]), slice(outputs[a], outputs[b])) for a, b in pairwise(bounds)
        ],
        modules=[of["modules"][first] for first in bounds[:-1]],
        media_rows=[(first + index, rows) for first, own in with_media for index, rows in own],
        cross_fills=[*fills.values()],
    )


def next_batch(batch: Batch, pages: Sequence["array[int]"], state_targets: Sequence[int]) -> Batch:
    """After one in which each sequence fed a token of its answer, without windows: each feeds the one then sampled."""
    (paging, width), before = _paging(pages), batch.arrays
    page, place = np.divmod(before["lengths"], PAGE_SIZE)
    arrays = {
        **before,
        **paging,
        "token_ids": ~np.arange(len(pages)),
        "positions": before["positions"] + 1,
        "lengths": before["lengths"] + 1,
        "slots": paging["pages"][paging["page_starts"] + page] * PAGE_SIZE + place,
    }
    if state_targets:
        arrays |= {"state_sources": before["state_targets"], "state_targets": np.array(state_targets, np.int32)}
    return replace(batch, arrays=arrays, page_width=width, cross_fills=())


def _paging(pages: Sequence["array[int]"]) -> tuple[dict[str, NDArray[Any]], int]:
    width = max(counts := list(map(len, pages)))
    joined = np.frombuffer(bytearray().join([*pages, bytes(pages[0].itemsize * width)]), np.int32)
    return {"pages": joined, "page_starts": np.array([0, *accumulate(counts[:-1])])}, width


def _slots(pages: Iterable[Sequence[int]], starts: Iterable[int], stops: Iterable[int]) -> list[int]:
    return [
        own[index // PAGE_SIZE] * PAGE_SIZE + index % PAGE_SIZE
        for own, start, stop in zip(pages, starts, stops, strict=True)
        for index in range(start, stop)
    ]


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
