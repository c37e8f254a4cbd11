"""`Kernels._choose_tokens` in plain PyTorch, for the back ends that lack it."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from omnizoo.model.device import Arrays

ROWS_AT_ONCE = 128
"""Bounds the working memory."""
_NUCLEUS_GUESS = 256
"""Sorting a vocabulary is slow on a CPU, and top-p is nearly always met within this many tokens."""


def group_rows(settings: NDArray[np.float64], vocab_size: int) -> tuple[Arrays, int]:
    """The rows that need each kind of work, and the most tokens that one of them ranks."""
    groups: dict[str, list[int]] = {}
    most_ranked = 0
    for row, (_, _, slot, _, temperature, _, top_k, top_p) in enumerate(settings.tolist()):
        if slot >= 0:
            groups.setdefault("penalized_rows", []).append(row)
        if temperature and (top_k < vocab_size or top_p < 1):
            groups.setdefault("sorted_rows", []).append(row)
            most_ranked = max(most_ranked, int(top_k))
        elif temperature:
            groups.setdefault("plain_rows", []).append(row)
    return {name: np.array(rows) for name, rows in groups.items()}, most_ranked


def choose_tokens(logits: Tensor, placed: Mapping[str, Tensor], penalties: Tensor, most_ranked: int) -> Tensor:
    """`placed` has the settings and their groups."""
    settings = placed["settings"]
    places = None if len(settings) == len(logits) else settings[:, 0].long()
    largest_given, _ = largest, tokens = likeliest(logits, places)
    if "penalized_rows" in placed:
        for rows in placed["penalized_rows"].split(ROWS_AT_ONCE):
            _penalize(logits, settings[rows], penalties)
        largest, tokens = likeliest(logits, places)
    for group, ranked in ("plain_rows", 0), ("sorted_rows", most_ranked):
        for rows in placed[group].split(ROWS_AT_ONCE) if group in placed else ():
            own = settings[rows]
            tokens[rows] = _draw(logits.index_select(0, own[:, 0].long()).sub_(largest[rows, None]), own, ranked)
    if logits.is_cpu:  # PyTorch takes longer over a few numbers than over the logits
        return torch.from_numpy(np.stack([tokens.numpy(), _faults(np, largest_given.numpy(), largest.numpy())]))
    return torch.stack([tokens, _faults(torch, largest_given, largest)])


def likeliest(logits: Tensor, places: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The largest value and its token, for these rows or all. A NaN counts as the largest."""
    if logits.is_cpu:
        rows = logits.numpy()  # NumPy's argmax is vectorised, and ten times as quick as PyTorch's
        found = rows.argmax(1)
        largest, tokens = torch.from_numpy(rows[np.arange(len(rows)), found]), torch.from_numpy(found)
    else:
        largest, tokens = logits.max(dim=1)
    return (largest, tokens) if places is None else (largest[places], tokens[places])


def _faults(library: Any, largest_given: Any, largest: Any) -> Any:
    return library.where(library.isfinite(largest_given), 2 * ~library.isfinite(largest), 1)


def _penalize(logits: Tensor, settings: Tensor, penalties: Tensor) -> None:
    if logits.is_cpu:  # where the few tokens that were seen can be listed without a wait
        for place, _, slot, repetition, *_ in settings.tolist():
            row, added = logits[int(place)], penalties[int(slot)]
            seen = torch.from_numpy(np.flatnonzero(added.numpy() != math.inf))
            row[seen] = _penalized(row[seen], torch.tensor([repetition], dtype=torch.float32), added[seen])
    else:
        places, added = settings[:, 0].long(), penalties.index_select(0, settings[:, 2].long())
        rows = logits.index_select(0, places)
        logits[places] = torch.where(added == math.inf, rows, _penalized(rows, settings[:, 3:4].float(), added))


def _penalized(logits: Tensor, repetition: Tensor, added: Tensor) -> Tensor:
    return torch.where(logits > 0, logits / repetition, logits * repetition).add_(added)


def _draw(below_largest: Tensor, settings: Tensor, most_ranked: int) -> Tensor:
    """Among the `most_ranked` likeliest tokens in that order, or with 0 among all in the vocabulary's."""
    _, draw, _, _, temperature, min_p, top_k, top_p = settings.split(1, dim=1)
    weights, tokens, nucleus = below_largest.div_(temperature.float()).exp_(), None, None
    if not weights.is_cpu or min_p.any():
        weights.masked_fill_(weights < min_p.float(), 0)
    if most_ranked:
        weights, tokens, nucleus = _ranked(weights, most_ranked, top_k, top_p)
    cumulative, last = weights.cumsum(1, dtype=torch.float64), weights.shape[1] - 1
    # A row of NaN finds no place, and is refused later.
    if nucleus is None:
        total = cumulative[:, -1:]
    else:
        total = cumulative.gather(1, torch.searchsorted(cumulative, nucleus).clamp_(max=last))
    index = torch.searchsorted(cumulative, total * draw, right=True).clamp_(max=last)
    return (index if tokens is None else tokens.gather(1, index))[:, 0]


def _ranked(weights: Tensor, count: int, top_k: Tensor, top_p: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The likeliest weights in order and 0 past top-k, their tokens, and the sum at which top-p is met."""
    vocab_size = weights.shape[1]
    if count == vocab_size > _NUCLEUS_GUESS and weights.is_cpu and (top_k == vocab_size).all():
        nucleus, (best, tokens) = top_p * weights.sum(1, True, dtype=torch.float64), weights.topk(_NUCLEUS_GUESS)
        if (best.sum(1, True) >= nucleus).all():
            return best, tokens, nucleus
    best, tokens = weights.sort(descending=True) if count == vocab_size else weights.topk(count)
    best.masked_fill_(torch.arange(count, device=best.device) >= top_k, 0)
    return best, tokens, top_p * best.sum(1, True, dtype=torch.float64)
