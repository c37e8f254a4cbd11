"""The size of a step follows the GPU where it is not given. Plans for an absent one take `memory` for its size."""

import pickle
from dataclasses import replace

import pytest
from benchmarks.published_sizes import write_published_size

from conformance import pack
from omnizoo import LLM, EngineArgs, InputError
from omnizoo.cluster import Replicas
from omnizoo.startup import step_sizes
from omnizoo.startup.config import configure

QWEN = str(pack("qwen2-vl").folder / "files")
LEAST = {"max_num_seqs": 64, "max_num_batched_tokens": 512}


def planned(args=QWEN, **options):
    args = args if isinstance(args, EngineArgs) else EngineArgs(str(args))
    options = {"device": "cuda:99", "memory": "72GiB", "load_format": "dummy"} | options
    return configure(replace(args, **options), needs_weights=False).plan


def sizes(plan):
    return plan.max_num_seqs, plan.max_num_batched_tokens


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({}, (1024, 8192)),
        ({"memory": "36GiB"}, (512, 4096)),
        ({"memory": "20GiB"}, (256, 2048)),
        ({"memory": "7GiB"}, (64, 512)),
        ({"device": "cpu"}, (64, 512)),
        ({"max_num_seqs": None, "max_num_batched_tokens": None}, (1024, 8192)),
        ({"max_num_seqs": 64}, (64, 8192)),
        ({"max_num_batched_tokens": 512}, (512, 512)),
        ({"max_num_seqs": 4, "max_model_len": 300}, (4, 1200)),
        (LEAST, (64, 512)),
    ],
    ids=str,
)
def test_only_what_is_not_given_follows_the_card(options, wanted):
    assert sizes(plan := planned(**options)) == wanted
    assert f"{wanted[1]:,} tokens of {wanted[0]:,} sequences" in str(plan)


def test_a_default_is_told_from_the_same_value_wherever_the_options_go(monkeypatch):
    assert EngineArgs(QWEN) == EngineArgs(QWEN, **LEAST)
    started = []
    monkeypatch.setattr("omnizoo.base_llm.Frontend", started.append)
    for options in ({}, LEAST):
        LLM.from_engine_args(pickle.loads(pickle.dumps(EngineArgs(QWEN, **options))))
    assert [sizes(planned(args)) for args in started] == [(1024, 8192), (64, 512)]
    on_ray = [Replicas.fit(args, 1, [{"CPU": 4, "GPU": gpus}]).max_requests for args in started for gpus in (1, 0)]
    assert on_ray == [512, 128, 128, 128]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen2-vl", {}),
        ("qwen2-vl", {"tensor_parallel_size": 2}),
        ("gemma3", {"kv_cache_memory_bytes": 3 << 30}),
        ("qwen3.5", {}),
    ],
    ids=str,
)
def test_larger_steps_yield_to_the_context_and_the_caches(name, options, tmp_path, monkeypatch):
    monkeypatch.setattr(step_sizes, "_BY_CARD", {0: max(step_sizes._BY_CARD.values())})  # a fast card, mostly taken
    model, found = write_published_size(name, tmp_path), set()
    for gibibytes in (6, 12, 72):
        try:
            least = planned(model, memory=gibibytes << 30, **options, **LEAST)
        except InputError:
            continue
        plan = planned(model, memory=gibibytes << 30, **options)
        found.add(sizes(plan))
        whole = planned(model, memory=1 << 40, **options, **LEAST).max_model_len
        assert plan.max_model_len >= least.max_model_len * (1 if least.max_model_len == whole else 7 / 8)
        assert plan.kv_cache_bytes + plan.state_bytes >= (least.kv_cache_bytes + least.state_bytes) * 0.85
        assert not plan.state_slots or plan.max_num_seqs <= max(64, plan.state_slots // 2)
    assert (64, 512) in found
