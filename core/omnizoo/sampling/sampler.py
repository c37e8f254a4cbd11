"""Choosing tokens from logits, and reporting log-probabilities. A row's result depends on that row alone."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from omnizoo.kernels import Kernels
from omnizoo.model.device import Arrays, download, upload
from omnizoo.sampling.completion import Completion
from omnizoo.sampling.drawing import ROWS_AT_ONCE, choose_tokens, group_rows, likeliest
from omnizoo.sampling.penalties import Ngrams, Penalties, banned_tokens
from omnizoo.types import EngineError, InputError

_GREEDY_BELOW = 1e-5
_NO_CHOICE = (0, -1, 1, 0, 0, 0, 1)
"""The settings, after the place, that take the likeliest token as it is."""
_BAD_LOGITS = partial(
    EngineError, 'The model\'s logits hold NaN or infinity. Check the weights, or try dtype="float32".'
)
_NO_TOKEN = partial(InputError, "The sampling options leave no token to choose. Loosen them.")
_NO_CONTINUATION = partial(
    InputError, "No token can continue the structured answer. Remove bad_words or stop_token_ids."
)


class Row(NamedTuple):
    """What is wanted of one row of logits."""

    num_logprobs: int | None
    """How many of the likeliest tokens to report beside the row's own; -1 for all, and None for no report."""
    token: int = -1
    """The prompt's next token, which is only scored. Otherwise one is chosen for `completion`."""
    completion: Completion | None = None
    context: Sequence[int] = ()
    """The prompt and the completion so far. It only ever grows."""


class Sample(NamedTuple):
    token: int
    logprobs: dict[int, tuple[float, int]] | None
    """Each reported token's value and rank, the row's own first."""


_new_sample = partial(tuple.__new__, Sample)  # without a call in Python for each row


class Sampling(NamedTuple):
    tokens: Tensor
    """Each row's choice, on the logits' device. It lies in the vocabulary even if the row fails."""
    samples: Callable[[], list[Sample | Exception]]
    """Waits for these results alone."""


class _Options:
    """A completion's, in the form that each of its steps needs."""

    def __init__(self, completion: Completion, context: Sequence[int], vocab_size: int) -> None:
        params = completion.params
        top_k = params.top_k if 0 < params.top_k < vocab_size else vocab_size
        self.temperature = 0 if params.temperature < _GREEDY_BELOW or top_k == 1 else params.temperature
        self.settings = (*map(float, (params.repetition_penalty, self.temperature, params.min_p, top_k, params.top_p)),)
        self.is_penalized = bool(params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty)
        self.prompt = context[: len(context) - len(completion.token_ids)] if completion.rule else ()
        bias = params.logit_bias
        self.bias = (np.array([*bias]), np.array([*bias.values()], np.float32)) if bias else None
        self.allowed = np.array(params.allowed_token_ids) if params.allowed_token_ids else None
        self.ngrams = Ngrams(params.no_repeat_ngram_size) if params.no_repeat_ngram_size else None
        self.always_adjusts = any(
            (completion.rule, bias, params.allowed_token_ids, self.ngrams, completion.constraint, completion.bad_words)
        )
        self.may_adjust = self.always_adjusts or completion.may_think or not completion.may_stop


@dataclass
class _Step:
    """What some rows ask for. A part whose name ends in `_at` has indices into the flattened logits."""

    settings: list[float] = field(default_factory=list)
    parts: defaultdict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))
    """The pieces of each array that adjusts logits."""
    rules: list[Callable[[Tensor], None]] = field(default_factory=list)
    scored_rules: list[Callable[[Tensor], None]] = field(default_factory=list)
    """Those that log-probabilities are taken after."""
    reported: list[tuple[int, int, int]] = field(default_factory=list)
    """The index, place and given token of each row with log-probabilities."""
    most_reported: int = 0
    given: list[int] = field(default_factory=list)
    """The rows whose token is only scored."""


class Sampler:
    def __init__(self, vocab_size: int, kernels: Kernels, max_num_seqs: int) -> None:
        self._vocab_size, self._device, self._kernel = vocab_size, kernels.device, kernels._choose_tokens
        self._penalties = Penalties(max_num_seqs, vocab_size, kernels.device)
        self._options: dict[Completion, _Options] = {}

    def start(self, rows: Sequence[Row], logits: Tensor, at: Sequence[int]) -> Sampling:
        """`at` rises, and has each row's place in the float32 `logits`, where it is used up.

        It neither waits nor changes a completion.
        """
        if not rows:
            return Sampling(logits.new_empty(0, dtype=torch.int64), list)
        if logits.is_cpu and not self._kernel:
            # A row alone stays in the caches, and none pays for another's options.
            if len(rows) > 1 and (at[-1] - at[0] >= len(at) or not all(map(self._is_bare, rows))):
                turns = [self.start([row], logits, [place]) for row, place in zip(rows, at, strict=True)]
                return Sampling(torch.cat([one.tokens for one in turns]), lambda: [one.samples()[0] for one in turns])
            logits, at = logits[at[0] : at[-1] + 1], range(len(at))
        try:
            step = self._plan(rows, at)
            tokens, results = self._launch(step, logits.contiguous())
        except BaseException:
            self._penalties.forget_all()
            raise
        arrived = download(results)
        return Sampling(tokens, lambda: _read(arrived(), rows, at, step))

    def forget(self, completion: Completion) -> None:
        """Frees what is kept for one that has ended."""
        self._options.pop(completion, None)
        self._penalties.forget(completion)

    def run_costliest(self, logits: Tensor, num_drawn: int) -> None:
        """Takes the most working memory that these logits can, if so many rows choose a token."""
        size, rows = self._vocab_size, range(len(logits))
        settings = [(row, 0.5, 0, 1, 1, 0, size, 0.5) if row < num_drawn else (row, *_NO_CHOICE) for row in rows]
        step = _Step([value for row in settings for value in row], reported=[(row, row, -1) for row in rows])
        step.parts.update(grammar_places=[np.arange(num_drawn)], grammar=[np.ones((num_drawn, size), np.bool_)])
        self._penalties.table[0].zero_()
        self._launch(step, logits.contiguous())

    def _options_of(self, completion: Completion, context: Sequence[int]) -> _Options:
        if completion not in self._options:
            self._options[completion] = _Options(completion, context, self._vocab_size)
        return self._options[completion]

    def _is_bare(self, row: Row) -> bool:
        own = row.completion and self._options_of(row.completion, row.context)
        return row.num_logprobs is None and not (own and (own.temperature or own.is_penalized or own.always_adjusts))

    def _plan(self, rows: Sequence[Row], at: Sequence[int]) -> _Step:
        step, size = _Step(), self._vocab_size
        settings, known, note = step.settings, self._options.get, self._penalties.note
        for index, (num_logprobs, token, completion, context) in enumerate(rows):
            place = at[index]
            if num_logprobs is not None:
                step.reported.append((index, place, token))
                step.most_reported = max(step.most_reported, size if num_logprobs < 0 else min(num_logprobs, size))
            if completion is None:
                step.given.append(index)
                settings += (place, *_NO_CHOICE)
                continue
            own = known(completion) or self._options_of(completion, context)
            if own.may_adjust and (forced := completion.forced_token) is not None:
                settings += (place, *_NO_CHOICE)
                step.parts["restricted_places"].append([place])
                step.parts["allowed_at"].append([place * size + forced])
                continue
            settings += place, completion.draw, note(completion, context) if own.is_penalized else -1
            settings += own.settings
            if own.may_adjust and (own.always_adjusts or not completion.may_stop):
                self._plan_adjustments(step, place, completion, context)
        return step

    def _plan_adjustments(self, step: _Step, place: int, completion: Completion, context: Sequence[int]) -> None:
        own, parts, first = self._options[completion], step.parts, place * self._vocab_size
        if rule := completion.rule:
            rules = step.scored_rules if completion.is_scored_under_rule else step.rules
            rules.append(lambda logits: rule.apply(logits[place], own.prompt, completion.token_ids))
        if own.bias:
            parts["bias_at"].append(first + own.bias[0])
            parts["bias"].append(own.bias[1])
        if own.allowed is not None:
            parts["restricted_places"].append([place])
            parts["allowed_at"].append(first + own.allowed)
        repeats = own.ngrams.repeating_tokens(context) if own.ngrams else []
        if (allowed := completion.grammar_mask()) is not None:
            parts["grammar_places"].append([place])
            parts["grammar"].append(allowed[None])
            if repeats and allowed[repeats].sum() == allowed.sum():  # such as the form of a call, shown in the prompt
                repeats = []
        if banned := banned_tokens(completion) + repeats:
            parts["banned_at"].append([first + token for token in banned])

    def _launch(self, step: _Step, logits: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The tokens, and all that `_read` needs."""
        settings = np.fromiter(step.settings, np.float64, len(step.settings)).reshape(-1, 8)
        arrays, most_ranked = ({}, 0) if self._kernel else group_rows(settings, self._vocab_size)
        arrays |= {name: np.concatenate(pieces) for name, pieces in step.parts.items()}
        if step.reported:
            arrays["reported"] = np.array(step.reported)
        placed = upload({"settings": settings, **arrays, **self._penalties.take_news()}, self._device)
        self._penalties.write(placed)
        for rule in step.scored_rules:
            rule(logits)
        reported = placed["reported"].split(ROWS_AT_ONCE) if step.reported else ()
        logprobs = [logits.index_select(0, rows[:, 1]).log_softmax(1) for rows in reported]
        results = _adjust(logits, placed, step.rules) if step.parts or step.rules else {}
        if self._kernel:
            results["choices"] = self._kernel(logits, placed["settings"], self._penalties.table)
        else:
            results["choices"] = choose_tokens(logits, placed, self._penalties.table, most_ranked)
        tokens = results["choices"][0]
        if reports := [_report(*pair, tokens, step.most_reported) for pair in zip(logprobs, reported, strict=True)]:
            results |= {name: torch.cat([report[name] for report in reports]) for name in reports[0]}
        return tokens, results


def _adjust(
    logits: Tensor, placed: Mapping[str, Tensor], rules: Sequence[Callable[[Tensor], None]]
) -> dict[str, Tensor]:
    """In place. Returns each row's largest logit before that, and before the grammar, to tell who is at fault."""
    results, flat = {"largest": likeliest(logits)[0]}, logits.view(-1)
    for rule in rules:
        rule(logits)
    if (at := placed.get("bias_at")) is not None:
        flat[at] += placed["bias"]
    if (at := placed.get("allowed_at")) is not None:
        values = flat[at]
        logits.index_fill_(0, placed["restricted_places"], -math.inf)
        flat[at] = values
    if (at := placed.get("banned_at")) is not None:
        flat.index_fill_(0, at, -math.inf)
    if (places := placed.get("grammar_places")) is not None:
        results["largest_before_grammar"] = likeliest(logits)[0]
        for some, allowed in zip(places.split(ROWS_AT_ONCE), placed["grammar"].split(ROWS_AT_ONCE), strict=True):
            logits[some] = torch.where(allowed, logits.index_select(0, some), -math.inf)
    return results


def _report(logprobs: Tensor, reported: Tensor, tokens: Tensor, count: int) -> dict[str, Tensor]:
    rows, _, given = reported.unbind(1)
    own = logprobs.gather(1, torch.where(given < 0, tokens[rows], given)[:, None])
    best, best_tokens = logprobs.topk(count)
    return {"logprobs": own[:, 0], "ranks": (logprobs > own).sum(1) + 1, "best": best, "best_tokens": best_tokens}


def _read(results: Arrays, rows: Sequence[Row], at: Sequence[int], step: _Step) -> list[Sample | Exception]:
    tokens, faults = results["choices"].tolist()
    for index in step.given:
        tokens[index] = rows[index].token
    samples: list[Sample | Exception] = list(map(_new_sample, zip(tokens, repeat(None))))
    for report, (index, _, _) in enumerate(step.reported):
        best = report, slice(None if rows[index].num_logprobs == -1 else rows[index].num_logprobs)
        ranked = {tokens[index]: (float(results["logprobs"][report]), int(results["ranks"][report]))}
        values = results["best"][best].tolist()
        ranks = range(1, len(values) + 1)
        ranked.update(zip(results["best_tokens"][best].tolist(), zip(values, ranks, strict=True), strict=True))
        samples[index] = Sample(tokens[index], ranked)
    for index, fault in enumerate(faults) if any(faults) or "largest" in results else ():
        if rows[index].completion and (error := _blame(results, at[index], fault)):
            samples[index] = error
    return samples


def _blame(results: Arrays, place: int, fault: int) -> Exception | None:
    """The largest logit must be finite after each stage."""
    if not math.isfinite(results["largest"][place]) if "largest" in results else fault == 1:
        return _BAD_LOGITS()
    if fault == 1 and "largest_before_grammar" in results and math.isfinite(results["largest_before_grammar"][place]):
        return _NO_CONTINUATION()
    return _NO_TOKEN() if fault else None
