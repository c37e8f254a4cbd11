"""Steps that are launched before the last one's tokens are known, as on a GPU."""

import itertools

import pytest

from omnizoo import SamplingParams, StructuredOutputsParams
from omnizoo.engine.runner import Runner
from omnizoo.sampling.sampler import Sampler

from .support import QWEN, about, ask, assert_holds_nothing, assert_same, greedy, metrics, picture, running_ahead


@pytest.fixture
def events(monkeypatch):
    """The tokens of each launch, and None for each wait."""
    launch, start, seen = Runner._run, Sampler.start, []

    def launching(self, batch, **options):
        seen.append(len(batch.arrays["token_ids"]))
        return launch(self, batch, **options)

    def starting(self, rows, *others):
        sampling = start(self, rows, *others)
        return sampling._replace(samples=lambda: seen.append(None) or sampling.samples())

    monkeypatch.setattr(Runner, "_run", launching)
    monkeypatch.setattr(Sampler, "start", starting)
    return seen


def tokens(count, first=0):
    return {"prompt_token_ids": list(range(first, first + count))}


def test_each_wait_has_the_next_step_behind_it_but_within_a_prompt_and_at_the_end(events):
    with running_ahead(), QWEN.llm(max_num_batched_tokens=20) as llm:
        ask(llm, tokens(25), greedy(3))
    assert events == [20, None, 5, 1, None, 1, None, None]


def test_a_waiting_prompt_joins_a_step_that_is_launched_ahead(events):
    with running_ahead(), QWEN.llm(max_num_seqs=2) as llm:
        params = [greedy(count, logprobs=None) for count in (5, 1, 1)]
        llm.generate([tokens(5), tokens(6), tokens(7)], params, use_tqdm=False)
    assert events == [11, 1, None, 8, None, 1, None, 1, None, None]


def test_whatever_depends_on_the_last_token_still_does(plain):
    free = ask(plain, "Once", greedy(12)).outputs[0]
    params = [
        greedy(12, stop_token_ids=[free.token_ids[4]]),
        greedy(12, repetition_penalty=3, frequency_penalty=1),
        greedy(12, no_repeat_ngram_size=1, temperature=1, seed=1),
        greedy(12, ignore_eos=False, structured_outputs=StructuredOutputsParams(regex="(ab|cd){3}")),
        SamplingParams(allowed_token_ids=[5], stop_token_ids=[5], min_tokens=2),
    ]
    with running_ahead(), QWEN.llm() as llm:
        *outputs, failed = llm.generate(["Once"] * len(params), params, use_tqdm=False, on_error="return")
        assert_holds_nothing(metrics(llm))
    assert "no token to choose" in str(failed.error) and len(outputs[0].outputs[0].token_ids) <= 5
    for got, own in zip(outputs, params, strict=False):
        assert_same(got, ask(plain, "Once", own))


def test_a_step_that_fails_once_the_next_is_launched_runs_again(plain, monkeypatch):
    prompts, params = [about(picture(seed)) for seed in range(3)], greedy(24)
    wanted, start, count = [ask(plain, prompt, params) for prompt in prompts], Sampler.start, itertools.count()

    def starting(self, rows, *others):
        sampling = start(self, rows, *others)
        return sampling._replace(samples=lambda: 1 / 0) if len(rows) > 1 and next(count) % 3 == 0 else sampling

    monkeypatch.setattr(Sampler, "start", starting)
    with running_ahead(), QWEN.llm() as llm:
        for got, expected in zip(llm.generate(prompts, params, use_tqdm=False), wanted, strict=True):
            assert_same(got, expected)
        assert_holds_nothing(metrics(llm))
    assert next(count) > 3
