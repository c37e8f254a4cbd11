"""Sampling, against transformers' logits processors and plain arithmetic on the reported distribution."""

import json
from collections import Counter

import pytest
import torch
from transformers import generation

from engine.support import QWEN, ask, chosen_logprobs, greedy
from omnizoo import InputError, SamplingParams

PROMPT = "The quick brown fox"


@pytest.fixture(scope="module")
def llm():
    return QWEN.llm(max_logprobs=-1)


def as_row(logprobs):
    return torch.tensor([[logprobs[token].logprob for token in range(len(logprobs))]])


@pytest.mark.parametrize(
    ("options", "warpers"),
    [
        ({}, []),
        ({"temperature": 0.5}, [generation.TemperatureLogitsWarper(0.5)]),
        ({"top_k": 3}, [generation.TopKLogitsWarper(3)]),
        ({"top_p": 0.6}, [generation.TopPLogitsWarper(0.6)]),
        ({"top_p": 0}, [generation.TopPLogitsWarper(0.0)]),
        ({"min_p": 0.3}, [generation.MinPLogitsWarper(0.3)]),
        (
            {"temperature": 2, "top_k": 20, "top_p": 0.5},
            [
                generation.TemperatureLogitsWarper(2.0),
                generation.TopKLogitsWarper(20),
                generation.TopPLogitsWarper(0.5),
            ],
        ),
        (
            {"temperature": 2, "top_p": 0.99},
            [generation.TemperatureLogitsWarper(2.0), generation.TopPLogitsWarper(0.99)],
        ),
    ],
)
def test_tokens_follow_the_truncated_distribution(llm, options, warpers):
    row = as_row(ask(llm, PROMPT, greedy(1, logprobs=-1)).outputs[0].logprobs[0])
    expected = generation.LogitsProcessorList(warpers)(None, row).softmax(1)[0]
    answers = ask(llm, PROMPT, SamplingParams(n=1000, max_tokens=1, seed=0, **options)).outputs
    seen = torch.bincount(torch.tensor([answer.token_ids[0] for answer in answers]), minlength=len(expected)) / 1000
    assert not seen[expected == 0].any()
    order = expected.argsort()
    assert (seen[order].cumsum(0) - expected[order].cumsum(0)).abs().max() < 0.06  # Kolmogorov's bound at p = 0.001


def test_a_seed_repeats_and_no_seed_varies(llm):
    def tokens(**options):
        return ask(llm, PROMPT, SamplingParams(max_tokens=12, ignore_eos=True, **options)).outputs[0].token_ids

    assert tokens(seed=5) == tokens(seed=5) != tokens(seed=6)
    assert tokens() != tokens()


@pytest.mark.parametrize(("presence", "frequency"), [(2, 0), (0, 1), (-2, 0), (-1, -0.5)])
def test_presence_and_frequency_penalties(llm, presence, frequency):
    answer = ask(llm, PROMPT, greedy(40, logprobs=-1, presence_penalty=presence, frequency_penalty=frequency)).outputs[
        0
    ]
    for index, step in enumerate(answer.logprobs):
        row = as_row(step)[0]
        for token, count in Counter(answer.token_ids[:index]).items():
            row[token] -= presence + frequency * count
        assert answer.token_ids[index] == row.argmax()
    assert answer.token_ids != ask(llm, PROMPT, greedy(40)).outputs[0].token_ids


def test_repetition_penalty_and_prompt_logprobs_match_transformers(llm):
    from transformers import Qwen2VLForConditionalGeneration

    model = Qwen2VLForConditionalGeneration.from_pretrained(QWEN.model, dtype=torch.float32)
    output = ask(llm, PROMPT * 12, greedy(30, repetition_penalty=1.5, prompt_logprobs=2))
    ids = torch.tensor([output.prompt_token_ids])
    wanted = model.generate(ids, do_sample=False, repetition_penalty=1.5, max_new_tokens=30, eos_token_id=None)
    assert output.outputs[0].token_ids == wanted[0, ids.shape[1] :].tolist()
    assert output.prompt_logprobs[0] is None
    rows = model(ids).logits[0, :-1].log_softmax(1).detach()
    for row, token, step in zip(rows, output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True):
        assert set(step) == {token, *row.topk(2).indices.tolist()}
        assert step[token].logprob == pytest.approx(float(row[token]), abs=1e-3)
        assert step[token].rank == (row > row[token]).sum() + 1


@pytest.mark.parametrize("size", [1, 2, 4])
def test_no_repeat_ngram_size_bans_what_transformers_bans(llm, size):
    bias = dict.fromkeys(llm.get_tokenizer().encode(PROMPT)[:3], 30)  # so that it would repeat itself
    output = ask(llm, PROMPT * 3, greedy(40, logprobs=-1, logit_bias=bias, no_repeat_ngram_size=size))
    answer, ban = output.outputs[0], generation.NoRepeatNGramLogitsProcessor(size)
    for index, step in enumerate(answer.logprobs):
        row = as_row(step)
        row[0, list(bias)] += 30
        assert (
            answer.token_ids[index]
            == ban(torch.tensor([output.prompt_token_ids + answer.token_ids[:index]]), row).argmax()
        )
    assert answer.token_ids != ask(llm, PROMPT * 3, greedy(40, logit_bias=bias)).outputs[0].token_ids


def test_bias_and_allowed_tokens_choose_but_leave_logprobs_raw(llm):
    raw = ask(llm, PROMPT, greedy(1, logprobs=-1)).outputs[0].logprobs[0]
    biased = ask(llm, PROMPT, greedy(3, logit_bias={"40": 100})).outputs[0]
    assert biased.token_ids == [40] * 3
    assert biased.logprobs[0][40].logprob == pytest.approx(raw[40].logprob)
    assert biased.cumulative_logprob == pytest.approx(sum(chosen_logprobs(biased)))
    allowed = ask(llm, PROMPT, greedy(30, temperature=2, allowed_token_ids=[7, 9])).outputs[0]
    assert set(allowed.token_ids) == {7, 9}


def test_bad_words_are_never_completed(llm):
    letters = llm.get_tokenizer().convert_tokens_to_ids(["q", "z"])
    params = {"max_tokens": 60, "temperature": 2, "allowed_token_ids": letters, "seed": 1}
    assert "qz" in ask(llm, PROMPT, SamplingParams(**params)).outputs[0].text
    assert "qz" not in ask(llm, PROMPT, SamplingParams(**params, bad_words=["qz"])).outputs[0].text
    with pytest.raises(InputError, match="leave no token"):
        ask(llm, PROMPT, SamplingParams(**params, bad_words=["q", "z"]))


def test_the_checkpoint_supplies_defaults_only_without_params(tmp_path):
    folder = QWEN.copy(tmp_path)
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": True, "top_k": 1, "max_new_tokens": 5}))
    llm = QWEN.llm(folder)
    assert llm.get_default_sampling_params() == SamplingParams(top_k=1, max_tokens=5)
    assert llm.generate(PROMPT)[0].outputs[0].token_ids == ask(llm, PROMPT, greedy(5)).outputs[0].token_ids
    assert QWEN.llm(folder, generation_config="vllm").get_default_sampling_params() == SamplingParams()
