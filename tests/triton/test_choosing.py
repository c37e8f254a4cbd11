"""The sampler with its kernel and without, against NumPy in float64."""

import os
import random
from collections import Counter
from itertools import cycle, islice

import numpy as np
import pytest
import torch

from omnizoo import EngineError, InputError
from omnizoo.kernels.triton import sampling
from omnizoo.sampling.sampler import Row, Sampler
from sampling.rows import commit, new_row

OPTIONS = [
    {"temperature": 0, "repetition_penalty": 1.5},
    {"temperature": 0.01, "top_k": 1, "top_p": 0.001},
    {"temperature": 0.7, "top_k": 5, "top_p": 0.8, "presence_penalty": 1.5},
    {"top_p": 0.9},
    {},
    {"temperature": 2, "top_k": 600, "top_p": 0.95, "repetition_penalty": 0.7, "frequency_penalty": -0.3},
    {"min_p": 0.05, "frequency_penalty": 0.5},
    {"top_k": 20, "allowed_token_ids": [1, 2, 3], "repetition_penalty": 1.2, "logit_bias": {2: -4.0}},
    {"top_p": 0},
    {"temperature": 0.001, "top_k": 50},
    {"top_k": 100, "min_p": 0.01, "no_repeat_ngram_size": 2},
]
_ROUNDING = 1e-6


@pytest.fixture(params=["kernel", "pytorch"])
def kernels(request, exact):
    if request.param == "pytorch":
        exact.kernels._choose_tokens = None
    return exact.kernels


def adjusted(logits, row):
    params, context, logits = row.completion.params, row.context, logits.numpy().copy()
    for token, bias in (params.logit_bias or {}).items():
        logits[token] += bias
    for token in set(context):
        penalty = params.repetition_penalty
        logits[token] = logits[token] / penalty if logits[token] > 0 else logits[token] * penalty
    for token, count in Counter(row.completion.token_ids).items():
        logits[token] -= params.presence_penalty + count * params.frequency_penalty
    if params.allowed_token_ids:
        logits[~np.isin(np.arange(len(logits)), params.allowed_token_ids)] = -np.inf
    if params.no_repeat_ngram_size == 2:
        logits[[context[i + 1] for i in range(len(context) - 1) if context[i] == context[-1]]] = -np.inf
    return logits.astype(np.float64)


def wanted_tokens(logits, row):
    """More than one only where a sum lies within rounding of its target. Of equal logits the lower id comes first."""
    params = row.completion.params
    if not params.temperature:
        return {logits.argmax()}
    weights = np.exp((logits - logits.max()) / params.temperature)
    weights[weights < params.min_p] = 0
    is_ranked = 0 < params.top_k < len(logits) or params.top_p < 1
    order = np.argsort(-logits, kind="stable")[: params.top_k or None] if is_ranked else np.arange(len(logits))
    sums, errors, found = weights[order].cumsum(), np.array([1 - _ROUNDING, 1 + _ROUNDING]), set()
    for total in sums[np.searchsorted(sums, sums[-1] * np.minimum(params.top_p * errors, 1))]:
        first, last = np.searchsorted(sums, total * row.completion.draw * errors, "right")
        found.update(order[first : last + 1])
    return found


def check_steps(kernels, size, num_rows, num_steps, draw_logits):
    """Completions outnumber the slots, their rows lie among others, and some steps run twice or end one."""
    sampler, draw = Sampler(size, kernels, num_rows), random.Random(size)
    kinds = enumerate(cycle(OPTIONS))

    def new_rows(count):
        return [new_row(draw.choices(range(size), k=40), seed, **options) for seed, options in islice(kinds, count)]

    live = new_rows(3 * num_rows)
    for step in range(num_steps):
        rows, at = draw.sample(live, num_rows), sorted(draw.sample(range(num_rows + 2), num_rows))
        logits = draw_logits(num_rows + 2, size)
        for row, place in zip(rows, at, strict=True):
            logits[place, row.context[-8:]] += 3  # so that penalties decide
        started = sampler.start(rows, logits.to(kernels.device, copy=True), at)
        tokens = [sample.token for sample in started.samples()]
        assert started.tokens.tolist() == tokens
        for row, place, token in zip(rows, at, tokens, strict=True):
            own = adjusted(logits[place], row)
            wanted = wanted_tokens(own, row)
            if not kernels._choose_tokens:  # PyTorch has its own order for logits whose float32 weights tie
                wanted = np.flatnonzero(np.isclose(own[:, None], own[list(wanted)], rtol=0, atol=_ROUNDING).any(1))
            assert token in wanted, row.completion.params
            if step % 4 != 2:
                commit(row, token)
        sampler.forget(live.pop(draw.randrange(len(live))).completion)
        live += new_rows(1)


LOGITS = {
    "peaked": lambda *shape: 4 * torch.randn(shape),
    "flat": lambda *shape: 0.3 * torch.randn(shape) - 1,
    "tied": lambda *shape: torch.randn(shape).round(),
}


@pytest.mark.parametrize("kind", LOGITS)
def test_tokens_are_numpys(kernels, kind, monkeypatch):
    torch.manual_seed(0)
    if kernels.device.type == "cuda":
        for size in 151_936, 262_144, 700:
            check_steps(kernels, size, 11, 6, LOGITS[kind])
        return
    monkeypatch.setattr(sampling, "_LANES", 512)
    monkeypatch.setattr(sampling, "_MOST_RANKED", 32)
    check_steps(kernels, 700, 3, 40 if os.environ.get("OMNIZOO_TEST_ALL_CASES") else 2, LOGITS[kind])


def test_penalties_follow_completions_that_share_slots(kernels, monkeypatch):
    torch.manual_seed(0)
    penalties = [{"repetition_penalty": 3}, {"presence_penalty": 2}, {"frequency_penalty": 1, "repetition_penalty": 2}]
    monkeypatch.setitem(globals(), "OPTIONS", [{"temperature": 0, **options} for options in penalties])
    check_steps(kernels, 100, 2, 16, LOGITS["flat"])


def test_a_row_without_a_choice_fails_alone_and_has_a_valid_token(kernels):
    logits = torch.arange(700.0).repeat(6, 1)
    logits[0, 5], logits[1, 7], logits[2], logits[5] = torch.nan, torch.inf, -torch.inf, torch.nan
    rows = [new_row([1], top_k=3), new_row([1]), new_row([1], top_p=0.5), new_row([9], repetition_penalty=1e-38)]
    rows += [new_row([1], temperature=0), Row(None, token=4)]
    started = Sampler(700, kernels, 6).start(rows, logits.to(kernels.device), range(6))
    *failed, served, scored = started.samples()
    assert [type(error) for error in failed] == [EngineError] * 3 + [InputError]
    assert (served.token, scored.token) == (699, 4)
    assert all(0 <= token < 700 for token in started.tokens.tolist())
