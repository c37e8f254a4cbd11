"""The engine's GPU path, on a pretended GPU."""

import os
from importlib.util import find_spec

import pytest
import torch

from conformance import pack
from engine.support import QWEN, about, ask, assert_holds_nothing, assert_same, greedy, metrics, picture
from families.conftest import TINY_PACKS
from families.support import cheapest_with_each_kind
from gpu.pretend import DEVICE, PretendedGpu
from omnizoo import EngineError, InputError, SamplingParams, StructuredOutputsParams

SMALL = {"max_model_len": 256, "max_num_seqs": 6, "limit_mm_per_prompt": {"video": 0}}
THOROUGH = os.environ.get("OMNIZOO_TEST_ALL_CASES") == "1"


@pytest.fixture
def gpu(monkeypatch):
    with PretendedGpu().installed(monkeypatch) as gpu:
        yield gpu


def test_the_pretence_catches_a_tensor_left_on_the_host(gpu):
    there = torch.ones(3, device=DEVICE)
    for mistake in (lambda: there[None].T * torch.ones(3), there.numpy, lambda: torch.ones(3)[there.long()]):
        with pytest.raises(AssertionError):
            mistake()
    assert there.sum().item() == 3 and gpu.traffic == {"waits": 1}


@pytest.mark.parametrize("name", TINY_PACKS)
def test_every_family_keeps_its_tensors_on_the_device(name, gpu, monkeypatch):
    family = pack(name)
    if not THOROUGH:  # the largest inputs take long on a CPU
        monkeypatch.setattr("omnizoo.frontend.profile_run", lambda config, model: config.plan)
    llm = family.llm(max_num_seqs=2, max_num_batched_tokens=512, max_model_len=4096 if THOROUGH else None)
    for case in family.cases.values() if THOROUGH else dict.fromkeys(cheapest_with_each_kind(family).values()):
        case.check(case.run(llm))
    assert 1 in gpu.replayed


@pytest.mark.parametrize("enforce_eager", [False, True])
def test_a_step_uploads_for_decoder_and_sampler_and_waits_once_as_the_batch_shrinks(gpu, enforce_eager):
    prompts = [{"prompt_token_ids": list(range(n, 2 * n + 9))} for n in range(6)]
    params = [greedy(2 + n, temperature=n % 2, top_p=0.9, seed=n, repetition_penalty=1.2) for n in range(6)]
    wanted = QWEN.llm(device="cpu", **SMALL).generate(prompts, params, use_tqdm=False)
    llm = QWEN.llm(enforce_eager=enforce_eager, max_num_batched_tokens=128, **SMALL)
    gpu.traffic.clear()
    for got, expected in zip(llm.generate(prompts, params, use_tqdm=False), wanted, strict=True):
        assert_same(got, expected)
    assert gpu.traffic == {"uploads": 2 * 7, "waits": 7}
    assert gpu.replayed == ([] if enforce_eager else [(128, 16), 8, 8, 4, 4, 2, 1])


def test_a_mixed_batch_gets_the_tokens_and_logprobs_of_the_cpu_sampler(gpu):
    options = [
        {},
        {"temperature": 0, "presence_penalty": 1.5, "frequency_penalty": 0.7},
        {"temperature": 2, "top_k": 5, "n": 2},
        {"temperature": 2, "top_p": 0.8, "logprobs": -1},
        {"temperature": 2, "top_k": 40, "top_p": 0.5, "min_p": 0.05},
        {"temperature": 2, "min_p": 0.2, "prompt_logprobs": 2},
        {"logit_bias": {7: 9.0, 8: 9.0}, "repetition_penalty": 1.7, "logprobs": 3},
        {"allowed_token_ids": [3, 4, 5, 562], "min_tokens": 6, "ignore_eos": False},
        {"temperature": 0, "bad_words": ["a", "the"], "logprobs": None},
    ]
    if find_spec("llguidance"):
        options.append({"structured_outputs": StructuredOutputsParams(regex="[a-f]{30}"), "ignore_eos": False})
    common = {"max_tokens": 12, "ignore_eos": True, "logprobs": 1}
    params = [SamplingParams(seed=seed, **common | own) for seed, own in enumerate(options)]
    params.append(SamplingParams(allowed_token_ids=[5], stop_token_ids=[5], min_tokens=2))
    got, wanted = (
        QWEN.llm(device=device, max_logprobs=-1, **SMALL).generate(
            ["Once upon a time"] * len(params), params, use_tqdm=False, on_error="return"
        )
        for device in ("cuda", "cpu")
    )
    assert "no token to choose" in str(got.pop().error) and wanted.pop().error
    for output, expected in zip(got, wanted, strict=True):
        assert output.error is None
        assert [a.token_ids for a in output.outputs] == [a.token_ids for a in expected.outputs]
        for step, expected_step in zip(_reported(output), _reported(expected), strict=True):
            assert _values(step) == pytest.approx(_values(expected_step), abs=2e-4)
            assert next(iter(step.values())).rank == next(iter(expected_step.values())).rank


def _reported(output):
    return [*(output.prompt_logprobs or [])[1:], *(output.outputs[0].logprobs or [])]


def _values(step):
    return {token: entry.logprob for token, entry in step.items()}


@pytest.mark.parametrize("where", ["encoder", "decoder"])
def test_running_out_of_memory_fails_one_request_and_changes_no_other(gpu, where):
    llm = QWEN.llm(max_num_batched_tokens=256, enable_prefix_caching=False, **SMALL)
    small, params = about(picture(0, 56, 56)), greedy(temperature=2, seed=1)
    wanted = ask(llm, small, params)

    def run_out(x):
        if len(x) > 100:
            raise torch.OutOfMemoryError

    gpu.before_product = run_out
    large = about(picture(1, 224, 224)) if where == "encoder" else {"prompt_token_ids": [5] * 200}
    failed, served = llm.generate([large, small], params, use_tqdm=False, on_error="return")
    assert isinstance(failed.error, EngineError) and f"out of memory in the {where}" in str(failed.error)
    assert_same(served, wanted)
    assert_holds_nothing(metrics(llm))


def test_the_kv_cache_gives_way_to_the_measured_working_memory(gpu):
    options = {"memory": "256MiB", **SMALL}
    planned = QWEN.llm(**options).memory_plan
    gpu.peak_bytes = 80 << 20
    plan = QWEN.llm(**options).memory_plan
    assert plan.encoder_bytes == gpu.peak_bytes < plan.decoder_bytes
    assert plan.kv_cache_tokens < planned.kv_cache_tokens
    parts = plan.weight_bytes + plan.encoder_bytes + plan.encoder_cache_bytes + plan.decoder_bytes + plan.kv_cache_bytes
    assert 255 << 20 < parts + plan.adapter_bytes + plan.runtime_bytes <= 256 << 20
    gpu.peak_bytes = 128 << 20
    with pytest.raises(InputError, match="more than the plan has room for"):
        QWEN.llm(**options)
