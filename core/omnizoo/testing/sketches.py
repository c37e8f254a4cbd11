"""A few numbers that stand for a large tensor in a comparison. Stored packs depend on how they are made."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from omnizoo.checkpoint.shortened import Seed, grown

_COLUMNS = 4
_MOST_VALUES = 4096


def sketch(rows: Tensor) -> Tensor:
    """Each row's root mean square, then sums of its values under fixed random signs, on the same scale."""
    rows, width = rows.detach().cpu().double(), rows.shape[-1]
    signs = grown(Seed(text="signs", shape=[width, _COLUMNS], mean=0, spread=1)).ge(0).double() * 2 - 1
    return (torch.cat([rows.norm(dim=-1, keepdim=True), rows @ signs], -1) / math.sqrt(width)).float()


def row_gaps(ours: Tensor, theirs: Tensor) -> Tensor:
    """From two sketches, about how far apart each pair of rows is, as a share of the row's size."""
    sizes = theirs[..., 0].clamp(min=torch.finfo(torch.float32).tiny)
    return (ours - theirs).square().mean(-1).sqrt() / sizes


@dataclass(frozen=True, kw_only=True, eq=False)
class Values:
    """Every `stride`-th value of a tensor, as it lies and once sorted."""

    shape: tuple[int, ...]
    stride: int
    in_order: Tensor
    ascending: Tensor

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        flat = tensor.float().flatten()
        return cls(shape=tuple(tensor.shape), stride=1, in_order=flat, ascending=flat.sort().values)

    def thinned(self) -> "Values":
        """By a stride that shares no factor with the shape, so that it meets every row, column and channel."""
        count = len(self.in_order)
        stride = next(n for n in itertools.count(math.ceil(count / _MOST_VALUES)) if math.gcd(n, count) == 1)
        in_order, ascending = self.in_order[::stride].clone(), self.ascending[::stride].clone()
        return Values(shape=self.shape, stride=stride, in_order=in_order, ascending=ascending)

    def gaps(self, pieces: Sequence[Tensor]) -> Tensor | None:
        """None where the numbers of values cannot be matched, as when one side pads."""
        ours = torch.cat([piece.flatten() for piece in pieces]).float()
        repeats, rest = divmod(math.prod(self.shape), len(ours))
        if rest or repeats > 2:
            return None
        if repeats == 1 and all(piece.shape[-2:] == self.shape[-2:] for piece in pieces):
            return (ours[:: self.stride] - self.in_order).abs()
        # Cut into patches in another way, perhaps with each picture repeated: only the order is unknown.
        return (ours.sort().values.repeat_interleave(repeats)[:: self.stride] - self.ascending).abs()
