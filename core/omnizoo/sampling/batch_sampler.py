"""The arithmetic of `sampler.py` for all of a step's rows at once, on the device, with one wait at the end."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from omnizoo.engine.scheduler import Chunk
from omnizoo.engine.sequence import Sequence
from omnizoo.model.device import Arrays, download
from omnizoo.outputs import Logprobs
from omnizoo.sampling import sampler
from omnizoo.sampling.detokenizer import TokenTexts

_FLOATS = {"bias", "repetition", "penalty"}
_DOUBLES = {"plain_settings", "sorted_settings"}


class Draws:
    """Each sequence's next random number. A step that fails and runs again gets the same one."""

    def __init__(self) -> None:
        self._latest: WeakKeyDictionary[Sequence, tuple[int, float]] = WeakKeyDictionary()

    def next_of(self, sequence: Sequence) -> float:
        length = len(sequence.token_ids)
        if sequence not in self._latest or self._latest[sequence][0] != length:
            self._latest[sequence] = length, sequence.random.random()
        return self._latest[sequence][1]


class BatchSampler:
    """One step's: upload its `arrays`, `choose`, then ask for each row. A name ending in `_at` has flat indices."""

    def __init__(self, chunks: list[Chunk], vocab_size: int, draws: Draws) -> None:
        self._vocab_size = vocab_size
        self._lists: defaultdict[str, list[Any]] = defaultdict(list)
        self._most_ranked = self._most_reported = 0
        self._results: Arrays = {}
        row = 0
        for sequence, _, stop, first_logits in chunks:
            params = sequence.request.params
            for index in range(first_logits + 1, stop + 1):
                if index < len(sequence.token_ids):
                    self._report(row, params.prompt_logprobs or 0, sequence.token_ids[index])
                else:
                    self._note_adjustments(row, sequence)
                    if params.temperature >= sampler.GREEDY_BELOW:
                        self._note_draw(row, sequence, draws.next_of(sequence))
                    if params.logprobs is not None:
                        self._report(row, params.logprobs, -1)
                row += 1
        self.arrays: Arrays = {name: np.array(values, _dtype(name)) for name, values in self._lists.items() if values}

    def choose(self, logits: Tensor, placed: Mapping[str, Tensor]) -> None:
        if len(logits):
            self._results = download(choose_tokens(logits, placed, self._most_ranked, self._most_reported))

    def token(self, row: int, sequence: Sequence) -> int:
        for stage, fault in (
            ("largest", sampler.broken_logits),
            ("largest_adjusted", sampler.nothing_left),
            ("largest_allowed", sampler.nothing_continues),
        ):
            if stage in self._results and not math.isfinite(self._results[stage][row]):
                raise fault()
        return int(self._results["tokens"][row])

    def logprobs(self, row: int, token: int, count: int, texts: TokenTexts | None) -> Logprobs:
        results, index = self._results, self._lists["reported_rows"].index(row)
        best = slice(None if count < 0 else count)
        tokens, values = results["best_tokens"][index, best].astype(int), results["best_logprobs"][index, best]
        own = float(results["logprobs"][index]), int(results["ranks"][index])
        return sampler.as_logprobs({token: own}, tokens.tolist(), values.tolist(), texts)

    def _note_adjustments(self, row: int, sequence: Sequence) -> None:
        params, lists, first = sequence.request.params, self._lists, row * self._vocab_size
        seen = dict.fromkeys(sequence.token_ids, params.repetition_penalty) if params.repetition_penalty != 1 else None
        for name, values in ("bias", params.logit_bias), ("repetition", seen), ("penalty", sampler.penalties(sequence)):
            if values:
                lists[f"{name}_at"] += [first + token for token in values]
                lists[name] += values.values()
        if params.allowed_token_ids:
            lists["restricted_rows"].append(row)
            lists["allowed_at"] += [first + token for token in params.allowed_token_ids]
        if banned := sampler.banned_tokens(sequence):
            lists["banned_at"] += [first + token for token in banned]
        if constraint := sequence.completion.constraint:
            lists["structured_rows"].append(row)
            lists["structure"].append(constraint.allowed(sequence.completion.stop_ids))

    def _note_draw(self, row: int, sequence: Sequence, draw: float) -> None:
        params = sequence.request.params
        top_k = params.top_k if 0 < params.top_k < self._vocab_size else self._vocab_size
        order = "sorted" if top_k < self._vocab_size or params.top_p < 1 else "plain"
        self._lists[f"{order}_rows"].append(row)
        self._lists[f"{order}_settings"].append((params.temperature, params.min_p, top_k, params.top_p, draw))
        if order == "sorted":
            self._most_ranked = max(self._most_ranked, top_k)

    def _report(self, row: int, count: int, token: int) -> None:
        """A token of -1 stands for the one that will be chosen."""
        self._lists["reported_rows"].append(row)
        self._lists["reported_tokens"].append(token)
        self._most_reported = max(self._most_reported, self._vocab_size if count < 0 else min(count, self._vocab_size))


def costliest_arrays(num_drawn: int, num_rows: int, vocab_size: int) -> Arrays:
    """Those that take the most memory, with `most_ranked` at the vocabulary's size."""
    return {
        "banned_at": np.zeros(1, np.int64),
        "sorted_rows": np.arange(num_drawn),
        "sorted_settings": np.tile([1, 0, vocab_size, 0.5, 0.5], (num_drawn, 1)),
        "reported_rows": np.arange(num_rows),
        "reported_tokens": np.full(num_rows, -1),
    }


def choose_tokens(
    logits: Tensor, placed: Mapping[str, Tensor], most_ranked: int, most_reported: int
) -> dict[str, Tensor]:
    largest, tokens = logits.max(dim=1)
    results, adjusted = {"largest": largest}, logits
    if "structure" in placed or any(name.endswith("_at") for name in placed):
        adjusted = _adjusted(logits, placed)
        largest, tokens = adjusted.max(dim=1)
        results["largest_adjusted"] = largest
    if (rows := placed.get("structured_rows")) is not None:
        adjusted[rows] = adjusted[rows].masked_fill_(~placed["structure"], -math.inf)
        largest, tokens = adjusted.max(dim=1)
        results["largest_allowed"] = largest
    for order, ranked in ("plain", 0), ("sorted", most_ranked):
        if (rows := placed.get(f"{order}_rows")) is not None:
            tokens[rows] = _draw(adjusted[rows].sub_(largest[rows, None]), placed[f"{order}_settings"], ranked)
    if (rows := placed.get("reported_rows")) is not None:
        logprobs, given = logits[rows].log_softmax(1), placed["reported_tokens"]
        own = logprobs.gather(1, torch.where(given < 0, tokens[rows], given)[:, None])
        results["logprobs"], results["ranks"] = own[:, 0], (logprobs > own).sum(1) + 1
        results["best_logprobs"], results["best_tokens"] = logprobs.topk(most_reported)
    return results | {"tokens": tokens}


def _adjusted(logits: Tensor, placed: Mapping[str, Tensor]) -> Tensor:
    logits = logits.clone(memory_format=torch.contiguous_format)
    flat = logits.view(-1)
    if (at := placed.get("bias_at")) is not None:
        flat[at] += placed["bias"]
    if (at := placed.get("repetition_at")) is not None:
        values, penalty = flat[at], placed["repetition"]
        flat[at] = torch.where(values > 0, values / penalty, values * penalty)
    if (at := placed.get("penalty_at")) is not None:
        flat[at] += placed["penalty"]
    if (at := placed.get("allowed_at")) is not None:
        values = flat[at]
        logits.index_fill_(0, placed["restricted_rows"], -math.inf)
        flat[at] = values
    if (at := placed.get("banned_at")) is not None:
        flat.index_fill_(0, at, -math.inf)
    return logits


def _draw(below_largest: Tensor, settings: Tensor, most_ranked: int) -> Tensor:
    """Among the `most_ranked` likeliest tokens in that order, or with 0 among all in the vocabulary's."""
    temperature, min_p, top_k, top_p, draw = settings.split(1, dim=1)
    weights, tokens = below_largest.div_(temperature.float()).exp_(), None
    weights.masked_fill_(weights < min_p.float(), 0)
    if most_ranked:
        is_all = most_ranked == weights.shape[1]
        weights, tokens = weights.sort(descending=True) if is_all else weights.topk(most_ranked)
        weights.masked_fill_(torch.arange(most_ranked, device=weights.device) >= top_k, 0)
    cumulative, last = weights.cumsum(1, dtype=torch.float64), weights.shape[1] - 1
    total = cumulative[:, -1:]
    # A row of NaN finds no place, and is refused later.
    if most_ranked:
        total = cumulative.gather(1, torch.searchsorted(cumulative, total * top_p).clamp_(max=last))
    index = torch.searchsorted(cumulative, total * draw, right=True).clamp_(max=last)
    return (index if tokens is None else tokens.gather(1, index))[:, 0]


def _dtype(name: str) -> type:
    return (
        np.float32 if name in _FLOATS else np.float64 if name in _DOUBLES else bool if name == "structure" else np.int64
    )
