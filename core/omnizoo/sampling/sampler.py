"""Choosing tokens from logits, and reporting log-probabilities. A row's result depends on that row alone."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from omnizoo.kernels import Kernels
from omnizoo.model.device import Arrays, download, upload
from omnizoo.sampling.completion import Completion
from omnizoo.sampling.penalties import banned_tokens, penalties, repeating_tokens
from omnizoo.types import EngineError, InputError

Rules = Sequence[Callable[[Tensor], None]]
"""Each changes its own row of the logits."""

_GREEDY_BELOW = 1e-5
_NUCLEUS_GUESS = 256
"""Sorting a vocabulary is slow on a CPU, and top-p is nearly always met within this many tokens."""
_DTYPES = {
    **dict.fromkeys(("bias", "repetition", "penalty"), np.float32),
    **dict.fromkeys(("plain_settings", "sorted_settings"), np.float64),
    "grammar": np.bool_,
}
# The largest logit must still be finite after each stage.
_FAULTS = {
    "largest": (EngineError, 'The model\'s logits hold NaN or infinity. Check the weights, or try dtype="float32".'),
    "largest_adjusted": (InputError, "The sampling options leave no token to choose. Loosen them."),
    "largest_allowed": (InputError, "No token can continue the structured answer. Remove bad_words or stop_token_ids."),
}


class Row(NamedTuple):
    """What is wanted of one row of logits."""

    num_logprobs: int | None
    """How many of the likeliest tokens to report beside the row's own; -1 for all, and None for no report."""
    token: int = -1
    """The prompt's next token, which is only scored. Otherwise one is chosen for `completion`."""
    completion: Completion | None = None
    context: Sequence[int] = ()
    """The prompt and the completion so far."""


class Sample(NamedTuple):
    token: int
    logprobs: dict[int, tuple[float, int]] | None
    """Each reported token's value and rank, the row's own first."""


class Sampling(NamedTuple):
    tokens: Tensor
    """Each row's choice, on the logits' device. It lies in the vocabulary even if the row fails."""
    samples: Callable[[], list[Sample | Exception]]
    """Waits for these results alone."""


class Sampler:
    def __init__(self, vocab_size: int, kernels: Kernels, max_num_seqs: int) -> None:
        self._vocab_size, self._device = vocab_size, kernels.device

    def start(self, rows: Sequence[Row], logits: Tensor, at: Sequence[int]) -> Sampling:
        """`at` rises, and has each row's place in `logits`. It neither waits nor changes a completion."""
        if not rows:
            return Sampling(logits.new_empty(0, dtype=torch.int64), list)
        step = _Step(rows, self._vocab_size, self._device)
        if not step.takes_turns:
            return step.start(logits, at)
        turns = [self.start([row], logits, [place]) for row, place in zip(rows, at, strict=True)]
        return Sampling(torch.cat([turn.tokens for turn in turns]), lambda: [turn.samples()[0] for turn in turns])

    def forget(self, completion: Completion) -> None:
        """Frees what is kept for one that has ended."""

    def run_costliest(self, logits: Tensor, num_drawn: int) -> None:
        """Takes the most working memory that these logits can, if so many rows choose a token."""
        arrays = {
            "banned_at": np.zeros(1, np.int64),
            "sorted_rows": np.arange(num_drawn),
            "sorted_settings": np.tile([1, 0, self._vocab_size, 0.5, 0.5], (num_drawn, 1)),
            "reported_rows": np.arange(len(logits)),
            "reported_tokens": np.full(len(logits), -1),
        }
        choose_tokens(logits, upload(arrays, self._device), most_ranked=self._vocab_size, most_reported=1)


class _Step:
    """The options of some rows, as arrays.

    An array whose name ends in `_at` has indices into the flattened logits.
    """

    def __init__(self, rows: Sequence[Row], vocab_size: int, device: torch.device) -> None:
        self._rows, self._vocab_size = rows, vocab_size
        self._lists: defaultdict[str, list[Any]] = defaultdict(list)
        self._most_ranked = self._most_reported = 0
        self._rules: list[Callable[[Tensor], None]] = []
        self._scored_rules: list[Callable[[Tensor], None]] = []
        self.takes_turns = False
        for index, row in enumerate(rows):
            if row.completion:
                self._note_adjustments(index, row.completion, row.context)
                self._note_draw(index, row.completion)
            if row.num_logprobs is not None:
                self._lists["reported_rows"].append(index)
                self._lists["reported_tokens"].append(row.token)
                count = vocab_size if row.num_logprobs < 0 else min(row.num_logprobs, vocab_size)
                self._most_reported = max(self._most_reported, count)
            # On a CPU a row alone stays in the caches, and none pays for another's options.
            if device.type == "cpu" and len(rows) > 1 and (self._lists or self._rules or self._scored_rules):
                self.takes_turns = True
                self._lists.clear()
                break
        self.arrays: Arrays = {
            name: np.array(values, _DTYPES.get(name, np.int64)) for name, values in self._lists.items()
        }

    def start(self, logits: Tensor, at: Sequence[int]) -> Sampling:
        has_gaps = at[-1] - at[0] >= len(at)
        arrays = self.arrays | ({"places": np.array(at)} if has_gaps else {})
        placed = upload(arrays, logits.device) if arrays else {}
        logits = logits.index_select(0, placed["places"]) if has_gaps else logits[at[0] : at[-1] + 1]
        for rule in self._scored_rules:
            rule(logits)
        results = choose_tokens(logits, placed, self._most_ranked, self._most_reported, self._rules)
        arrived = download(results)
        return Sampling(results["tokens"], lambda: self._samples(arrived()))

    def _samples(self, results: Arrays) -> list[Sample | Exception]:
        reports = {row: place for place, row in enumerate(self._lists.get("reported_rows", ()))}
        return [_read(results, index, row, reports.get(index)) for index, row in enumerate(self._rows)]

    def _note_adjustments(self, row: int, completion: Completion, context: Sequence[int]) -> None:
        params, lists, first = completion.params, self._lists, row * self._vocab_size
        if (forced := completion.forced_token) is not None:
            lists["restricted_rows"].append(row)
            lists["allowed_at"].append(first + forced)
            return
        if rule := completion.rule:
            prompt = context[: len(context) - len(completion.token_ids)]
            rules = self._scored_rules if completion.is_scored_under_rule else self._rules
            rules.append(lambda logits: rule.apply(logits[row], prompt, completion.token_ids))
        seen = dict.fromkeys(context, params.repetition_penalty) if params.repetition_penalty != 1 else None
        for name, values in ("bias", params.logit_bias), ("repetition", seen), ("penalty", penalties(completion)):
            if values:
                lists[f"{name}_at"] += [first + token for token in values]
                lists[name] += values.values()
        if params.allowed_token_ids:
            lists["restricted_rows"].append(row)
            lists["allowed_at"] += [first + token for token in params.allowed_token_ids]
        repeats = repeating_tokens(context, params.no_repeat_ngram_size)
        if (allowed := completion.grammar_mask()) is not None:
            lists["grammar_rows"].append(row)
            lists["grammar"].append(allowed)
            if repeats and allowed[repeats].sum() == allowed.sum():  # such as the form of a call, shown in the prompt
                repeats = []
        if banned := banned_tokens(completion) + repeats:
            lists["banned_at"] += [first + token for token in banned]

    def _note_draw(self, row: int, completion: Completion) -> None:
        params = completion.params
        if params.temperature < _GREEDY_BELOW:
            return
        top_k = params.top_k if 0 < params.top_k < self._vocab_size else self._vocab_size
        order = "sorted" if top_k < self._vocab_size or params.top_p < 1 else "plain"
        self._lists[f"{order}_rows"].append(row)
        self._lists[f"{order}_settings"].append(
            (params.temperature, params.min_p, top_k, params.top_p, completion.draw)
        )
        if order == "sorted":
            self._most_ranked = max(self._most_ranked, top_k)


def choose_tokens(
    logits: Tensor, placed: Mapping[str, Tensor], most_ranked: int, most_reported: int, rules: Rules = ()
) -> dict[str, Tensor]:
    largest, tokens = _likeliest(logits)
    results, adjusted = {"largest": largest}, logits
    if rules or "grammar" in placed or any(name.endswith("_at") for name in placed):
        adjusted = _adjusted(logits, placed, rules)
        largest, tokens = _likeliest(adjusted)
        results["largest_adjusted"] = largest
    if (rows := placed.get("grammar_rows")) is not None:
        adjusted[rows] = torch.where(placed["grammar"], adjusted.index_select(0, rows), -math.inf)
        largest, tokens = _likeliest(adjusted)
        results["largest_allowed"] = largest
    for order, ranked in ("plain", 0), ("sorted", most_ranked):
        if (rows := placed.get(f"{order}_rows")) is not None:
            below_largest = adjusted.index_select(0, rows).sub_(largest[rows, None])
            tokens[rows] = _draw(below_largest, placed[f"{order}_settings"], ranked)
    if (rows := placed.get("reported_rows")) is not None:
        logprobs, given = logits.index_select(0, rows).log_softmax(1), placed["reported_tokens"]
        own = logprobs.gather(1, torch.where(given < 0, tokens[rows], given)[:, None])
        results["logprobs"], results["ranks"] = own[:, 0], (logprobs > own).sum(1) + 1
        results["best_logprobs"], results["best_tokens"] = logprobs.topk(most_reported)
    return results | {"tokens": tokens}


def _likeliest(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's largest value and its token. A NaN counts as the largest."""
    if not logits.is_cpu:
        return logits.max(dim=1)
    rows = logits.numpy()  # NumPy's argmax is vectorised, and ten times as quick as PyTorch's
    tokens = rows.argmax(1)
    return torch.from_numpy(rows[np.arange(len(rows)), tokens]), torch.from_numpy(tokens)


def _adjusted(logits: Tensor, placed: Mapping[str, Tensor], rules: Rules) -> Tensor:
    logits = logits.clone(memory_format=torch.contiguous_format)
    for rule in rules:
        rule(logits)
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


def _read(results: Arrays, index: int, row: Row, report: int | None) -> Sample | Exception:
    for stage, (error, message) in _FAULTS.items():
        if row.completion and stage in results and not math.isfinite(results[stage][index]):
            return error(message)
    token = int(results["tokens"][index]) if row.completion else row.token
    if report is None:
        return Sample(token, None)
    best = slice(None if row.num_logprobs == -1 else row.num_logprobs)
    tokens, values = results["best_tokens"][report, best].astype(int), results["best_logprobs"][report, best]
    ranked = {token: (float(results["logprobs"][report]), int(results["ranks"][report]))}
    ranked.update(zip(tokens.tolist(), zip(values.tolist(), range(1, len(values) + 1), strict=True), strict=True))
    return Sample(token, ranked)
