"""For check.py's tests, which the ordinary run does not collect. Without a GPU they rehearse on the CPU's kernels."""

import numpy as np
import torch

from engine.support import assert_holds_nothing, chosen_logprobs, metrics, num_shared
from omnizoo import LLM

# So that many fit on one card, and the profile run's inputs are small.
_SMALL = {"memory": "2GiB", "kv_cache_memory_bytes": 64 << 20, "max_model_len": 256, "max_num_seqs": 8}
_EXACT = {"dtype": "float32", "max_num_batched_tokens": 61, "speculative_config": False}


def engine(model, front=LLM, **options):
    llm = front(str(model), **_SMALL | _EXACT | options)
    if torch.cuda.is_available() and not options.keys() & {"device", "kernels"}:
        assert llm.kernels == "triton"
    return llm


def on_the_cpu(model, run, **options):
    with engine(model, device="cpu", **options) as llm:
        return run(llm)


def assert_all_same(outputs, wanted):
    """Among thousands of tokens some tie to within rounding. There two answers may part, with equal logprobs."""
    for got, expected in zip(outputs, wanted, strict=True):
        assert got.prompt_token_ids == expected.prompt_token_ids
        for ours, theirs in zip(got.outputs, expected.outputs, strict=True):
            count = num_shared(ours.token_ids, theirs.token_ids)
            logprobs = (chosen_logprobs(answer)[: count + 1] for answer in (ours, theirs))
            np.testing.assert_allclose(*logprobs, atol=2e-4, err_msg=f"{ours.token_ids} for {theirs.token_ids}")
            if count == len(theirs.token_ids):
                assert (ours.text, ours.finish_reason) == (theirs.text, theirs.finish_reason)


def assert_as_on_the_cpu(model, run, common=(), **options):
    """`run` is repeated, as it may find its prompts cached or its steps captured. Returns the engine's metrics."""
    wanted = on_the_cpu(model, run, **dict(common))
    with engine(model, **dict(common) | options) as llm:
        for _ in range(3):
            assert_all_same(run(llm), wanted)
        assert_holds_nothing(figures := metrics(llm))
    return figures
