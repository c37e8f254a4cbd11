"""Outputs do not depend on batch-mates, chunk size, cache state or preemption, and nothing leaks."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from omnizoo import LoRARequest

from .support import (
    QWEN,
    about,
    ask,
    assert_holds_nothing,
    assert_same,
    greedy,
    kv_bytes,
    metrics,
    picture,
    running_ahead,
)

ADAPTERS = [None, *(LoRARequest(name, 1, QWEN.model / "adapters" / name) for name in QWEN.adapters)]
PICTURES = [picture(0), picture(1), picture(2, 168, 140)]

# Few choices, so that requests often share prefixes and images.
requests = st.tuples(
    st.builds(
        lambda images, words: about(*(PICTURES[index] for index in images), text=" ".join(words)),
        st.lists(st.integers(0, 2), max_size=2),
        st.lists(st.sampled_from(["one red door", "two", "the quick brown fox"]), max_size=4),
    ),
    st.builds(
        greedy,
        max_tokens=st.integers(1, 40),
        temperature=st.sampled_from([0, 0.9]),
        seed=st.integers(0, 3),
        n=st.integers(1, 3),
        prompt_logprobs=st.sampled_from([None, None, 0]),
    ),
    st.sampled_from(ADAPTERS),
    st.integers(0, 1),
)
engines = st.fixed_dictionaries(
    {
        "max_num_batched_tokens": st.sampled_from([3, 16, 37, 512]),
        "max_num_seqs": st.sampled_from([2, 64]),
        "kv_cache_memory_bytes": st.sampled_from([kv_bytes(13), kv_bytes(100)]),
        "enable_prefix_caching": st.booleans(),
        "mm_processor_cache_gb": st.sampled_from([0, 1e-5, 0.25]),
        "kernels": st.sampled_from(["cpu", "cpu", "reference"]),
    }
)


def prompt_scores(output):
    steps = zip(output.prompt_logprobs[1:], output.prompt_token_ids[1:], strict=True)
    return [step[token].logprob for step, token in steps]


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(options=engines, batch=st.lists(requests, min_size=2, max_size=6), ahead=st.booleans())
def test_any_engine_gives_what_a_plain_one_gives(plain, options, batch, ahead):
    expected = [ask(plain, prompt, params, lora_request=adapter) for prompt, params, adapter, _ in batch]
    prompts, params, adapters, priorities = map(list, zip(*batch, strict=True))
    with running_ahead(ahead), QWEN.llm(**options) as llm:
        for _cold_then_warm in range(2):
            outputs = llm.generate(prompts, params, lora_request=adapters, priority=priorities, use_tqdm=False)
            for got, wanted in zip(outputs, expected, strict=True):
                assert_same(got, wanted)
                if wanted.prompt_logprobs:
                    assert prompt_scores(got) == pytest.approx(prompt_scores(wanted), abs=2e-4)
            assert_holds_nothing(metrics(llm))


@pytest.mark.parametrize("caching", [True, False])
def test_preempted_requests_are_recomputed(plain, caching):
    prompts, params = [about(picture(seed), text="Well?") for seed in range(4)], greedy(60)
    llm = QWEN.llm(kv_cache_memory_bytes=kv_bytes(8), enable_prefix_caching=caching)
    for got, prompt in zip(llm.generate(prompts, params, use_tqdm=False), prompts, strict=True):
        assert_same(got, ask(plain, prompt, params))
    assert metrics(llm)["num_preemptions"] > 0
    assert_holds_nothing(metrics(llm))


def test_the_lowest_priority_number_is_served_first():
    outputs = QWEN.llm(max_num_seqs=1).generate(["a", "b", "c"], greedy(), priority=[2, 0, 1], use_tqdm=False)
    assert [output.prompt for output in sorted(outputs, key=lambda o: o.metrics.finished_time)] == ["b", "c", "a"]
