"""A step's inputs on the host, before they become tensors."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from omnizoo.model.decoder_weights import DecoderModules


class StepInputs(NamedTuple):
    """See `Step` and `PagedBatch` for their meanings."""

    token_ids: list[int]
    positions: list[int]
    long_rotary: list[bool]
    slots: list[int]
    query_starts: list[int]
    lengths: list[int]
    pages: list[list[int]]
    output_rows: list[int]
    media_rows: list[tuple[int, Tensor]]
    groups: list[tuple[DecoderModules, slice, slice]]
    """Each adapter's modules, tokens and outputs."""
    states: list[Tensor] | None = None


def page_table(pages: Sequence[Sequence[int]]) -> NDArray[np.int32]:
    table = np.zeros((len(pages), max(map(len, pages))), np.int32)
    for row, own in zip(table, pages, strict=True):
        row[: len(own)] = own
    return table
