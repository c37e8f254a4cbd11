"""Recurrent state for arithmetic that knows nothing of slots, snapshots or the other sequences of a step."""

from collections.abc import Callable
from itertools import pairwise
from typing import TypeAlias

import torch
from torch import Tensor

from omnizoo.kernels import PagedBatch

Recurrence: TypeAlias = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""From `[sequences, tokens, ...]` and the states before them, `[sequences, values]`, to their outputs and the states
after them. Both arguments are float32, and a new sequence's state is zeros. It may overwrite the states."""


def scan(function: Recurrence, x: Tensor, batch: PagedBatch, states: Tensor) -> Tensor:
    """Take each sequence on from its source in `states`, pausing at each token whose state is to be kept."""
    sources, targets, rows = batch.state_sources, batch.state_targets, x.float()
    assert sources is not None and targets is not None
    if len(x) != len(targets):
        raise RuntimeError(f"A scan takes a row for each of the step's {len(targets)} tokens, not {list(x.shape)}.")
    if len(x) == len(sources):
        return _decode(function, rows, sources, targets, states).to(x.dtype)
    spans, slots, outputs = list(pairwise(batch.query_starts.tolist())), targets.tolist(), dict[int, Tensor]()
    if decoding := [index for index, (start, stop) in enumerate(spans) if stop - start == 1]:
        tokens = [spans[index][0] for index in decoding]
        decoded = _decode(function, rows[tokens], sources[decoding], targets[tokens], states)
        outputs.update(zip(tokens, decoded.split(1), strict=True))
    for index, (first, last) in enumerate(spans):
        if first not in outputs:
            state = _read(states, sources[index : index + 1])
            pauses = [token + 1 for token in range(first, last - 1) if slots[token] >= 0]
            for start, stop in pairwise([first, *pauses, last]):
                y, state = _apply(function, rows[None, start:stop], state)
                outputs[start] = y[0].clone()  # it may be a view of the state
                if slots[stop - 1] >= 0:
                    states[slots[stop - 1]] = state[0]
    return torch.cat([outputs[start] for start in sorted(outputs)]).to(x.dtype)


def _decode(function: Recurrence, x: Tensor, sources: Tensor, targets: Tensor, states: Tensor) -> Tensor:
    """A token of each sequence. Nothing is read back to the host, so a CUDA graph of this holds for any batch."""
    y, after = _apply(function, x[:, None], _read(states, sources))
    # A row without a target repeats another's write. If no row has one, slot 0 gets back what it holds.
    writers = torch.where(targets >= 0, torch.arange(len(x), device=x.device), targets.argmax())
    slots = targets[writers].clamp(min=0)
    states[slots] = torch.where(targets[writers, None] >= 0, after[writers], states[slots])
    return y[:, 0].contiguous()


def _read(states: Tensor, sources: Tensor) -> Tensor:
    return torch.where(sources[:, None] >= 0, states[sources.clamp(min=0)], 0)


def _apply(function: Recurrence, x: Tensor, before: Tensor) -> tuple[Tensor, Tensor]:
    y, after = function(x, before)
    if y.shape[:2] != x.shape[:2] or after.shape[:1] != before.shape[:1] or after.numel() != before.numel():
        raise RuntimeError(
            f"A recurrence was given tokens of {list(x.shape)} and states of {list(before.shape)}, and returned "
            f"{list(y.shape)} and {list(after.shape)}. It must return a row for each token, and states of that size."
        )
    return y, after.float().reshape(before.shape).contiguous()
