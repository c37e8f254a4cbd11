"""For check.py's tests, which the ordinary run does not collect. Without a GPU they rehearse on the CPU's kernels."""

import torch

from engine.support import assert_holds_nothing, assert_same, metrics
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
    for got, expected in zip(outputs, wanted, strict=True):
        assert_same(got, expected)
        assert [a.finish_reason for a in got.outputs] == [a.finish_reason for a in expected.outputs]


def assert_as_on_the_cpu(model, run, common=(), **options):
    """`run` is repeated, as it may find its prompts cached or its steps captured. Returns the engine's metrics."""
    wanted = on_the_cpu(model, run, **dict(common))
    with engine(model, **dict(common) | options) as llm:
        for _ in range(3):
            assert_all_same(run(llm), wanted)
        assert_holds_nothing(figures := metrics(llm))
    return figures
