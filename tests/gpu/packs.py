"""The tiny packs on the Triton back end. check.py runs this file; the ordinary test run does not collect it."""

import gc
from types import SimpleNamespace

import pytest
import torch

from checkpoint.quantisers import fp8, gptq
from conformance import pack
from engine.support import assert_same, greedy
from families.conftest import TINY_PACKS
from families.support import cheapest_with_each_kind
from gpu.quantised import NAMES, check_against_twin, check_cases
from omnizoo.engine import graphs, runner
from omnizoo.startup.graph_shapes import graph_shapes

ON_A_GPU = {"name": "triton", "device": torch.device("cuda")}
_running = {}


def engine(name, **options):
    """One at a time, so that they need not all fit."""
    if (key := (name, *options.items())) not in _running:
        while _running:
            _running.popitem()[1].shutdown()
        gc.collect()
        torch.cuda.empty_cache()
        _running[key] = pack(name).llm(kernels="triton", max_num_seqs=6, memory="4GiB", **options)
    return _running[key]


def cases():
    return [pytest.param(name, case, id=f"{name}/{case}") for name in TINY_PACKS for case in pack(name).cases.values()]


@pytest.mark.parametrize(("name", "case"), cases())
def test_a_case_in_graphs(name, case):
    case.check(case.run(engine(name)))


@pytest.mark.parametrize("name", TINY_PACKS)
def test_the_smallest_case_without_graphs(name):
    cheapest = cheapest_with_each_kind(pack(name))
    case = cheapest.get("image") or cheapest["audio"]
    case.check(case.run(engine(name, enforce_eager=True)))


@pytest.mark.parametrize("name", NAMES)
def test_a_quantised_checkpoint_in_graphs(name):
    check_cases(name, kernels="triton", memory="4GiB")


def take_the_path_of_graphs(patch):
    """For a rehearsal: the real kernels get padded batches, and only the recording is left out."""
    patch.setattr(graphs.Recorder, "__init__", lambda self: None)
    patch.setattr(graphs.Recorder, "capture", lambda self, function: function)
    patch.setattr(runner, "graph_shapes", lambda config, kernels: graph_shapes(config, SimpleNamespace(**ON_A_GPU)))


@pytest.mark.parametrize("name", ["qwen2-vl", "qwen3.5-moe"])
def test_a_shrinking_batch_samples_as_on_the_cpu(name, monkeypatch):
    prompts = [{"prompt_token_ids": list(range(n, 9 * n + 9))} for n in range(6)]
    params = [
        greedy(2 + n, temperature=n % 3, top_p=1 - n // 3 / 5, top_k=20 * (n % 2), seed=n, repetition_penalty=1.2)
        for n in range(6)
    ]
    wanted = pack(name).llm(device="cpu", kernels="reference").generate(prompts, params, use_tqdm=False)
    if not torch.cuda.is_available():
        take_the_path_of_graphs(monkeypatch)
    for got, expected in zip(
        engine(name, max_model_len=256).generate(prompts, params, use_tqdm=False), wanted, strict=True
    ):
        assert_same(got, expected)


@pytest.mark.parametrize("quantiser", [gptq(desc_act=True, sym=False), fp8()], ids=["gptq", "fp8"])
def test_quantised_experts_in_graphs(quantiser, tmp_path, monkeypatch):
    if not torch.cuda.is_available():
        take_the_path_of_graphs(monkeypatch)
    check_against_twin("qwen3.5-moe", tmp_path, quantiser, kernels="triton", memory="4GiB")
