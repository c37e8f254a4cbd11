"""Each sequence has the short rotary table or the long one, whatever the caches and its neighbours hold."""

import random

import numpy as np
import pytest

from conformance import BACK_ENDS, TOLERANCE, image, pack
from omnizoo import SamplingParams

PACK = pack("phi3.5-vision")
THRESHOLD = 384


def engine(**options):
    overrides = {"original_max_position_embeddings": THRESHOLD}
    return PACK.llm(hf_overrides=overrides, max_num_batched_tokens=150, mm_processor_kwargs={"num_crops": 1}, **options)


def text(length, seed=0):
    rng = random.Random(seed)
    return [rng.randrange(300, 500) for _ in range(length)]


def answer(llm, prompts, max_tokens, **options):
    sampling = SamplingParams(**{"temperature": 0, "logprobs": 0} | options, max_tokens=max_tokens, ignore_eos=True)
    return llm.generate(prompts, sampling, use_tqdm=False)


def logprobs_of(completion):
    return [step[token].logprob for step, token in zip(completion.logprobs, completion.token_ids, strict=True)]


def assert_equals_cache_free(llm, prompt, completion):
    """Each step against an engine that starts from nothing."""
    tokens = list(completion.token_ids)
    for step, logprob in enumerate(logprobs_of(completion)):
        longer = prompt | {"prompt_token_ids": prompt["prompt_token_ids"] + tokens[:step]}
        (fresh,) = answer(llm, longer, 1)[0].outputs
        assert list(fresh.token_ids) == [tokens[step]]
        np.testing.assert_allclose(logprobs_of(fresh), [logprob], atol=TOLERANCE)


@pytest.fixture(scope="module")
def cache_free():
    return engine(enable_prefix_caching=False)


@pytest.mark.parametrize("caching", [True, False])
@pytest.mark.parametrize("kernels", BACK_ENDS)
def test_crossing_while_decoding_beside_others_equals_a_cache_free_run(cache_free, kernels, caching):
    prompts = [{"prompt_token_ids": text(length)} for length in (20, THRESHOLD - 2, THRESHOLD, THRESHOLD + 1)]
    outputs = answer(engine(kernels=kernels, enable_prefix_caching=caching), prompts, 5)
    for prompt, output in zip(prompts, outputs, strict=True):
        assert_equals_cache_free(cache_free, prompt, output.outputs[0])


def test_crossing_with_a_picture_and_several_answers(cache_free):
    tag = cache_free.get_tokenizer().encode("<|image_1|>", add_special_tokens=False)
    prompt = {"prompt_token_ids": [1, *tag, *text(67)], "multi_modal_data": {"image": image("wide.png")}}
    (output,) = answer(engine(), prompt, 5, n=2, temperature=1, top_k=1)
    assert len(output.prompt_token_ids) == THRESHOLD - 2
    for completion in output.outputs:
        assert_equals_cache_free(cache_free, prompt, completion)


@pytest.mark.parametrize("lengths", [(THRESHOLD, THRESHOLD + 1), (THRESHOLD + 1, THRESHOLD)])
def test_a_prefix_is_reused_only_under_its_own_table(cache_free, lengths):
    llm, reused = engine(), []
    for length in lengths * 2:
        prompt = {"prompt_token_ids": text(length)}
        (output,) = answer(llm, prompt, 1)
        assert_equals_cache_free(cache_free, prompt, output.outputs[0])
        reused.append(output.num_cached_tokens > 0)
    assert reused == [False, False, True, True]
