"""Graphs for prompts, drafts and adapters, on a pretended GPU."""

import gc
import shutil
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from conformance import pack
from engine.support import QWEN, assert_same, greedy
from families.support import cheapest_with_each_kind
from gpu.pretend import PretendedGpu
from omnizoo import LoRARequest
from omnizoo.engine.graphs import Graphs, Recorder

SMALL = {"max_model_len": 256, "max_num_seqs": 4, "limit_mm_per_prompt": {"image": 0, "video": 0}}
PROMPTS = [{"prompt_token_ids": [*range(n, n + 4)] * 3} for n in range(3)]


@pytest.fixture
def gpu(monkeypatch):
    with PretendedGpu().installed(monkeypatch) as gpu:
        yield gpu


def check_against_the_cpu(family, llm, params, **options):
    wanted = family.llm(device="cpu", **SMALL).generate(PROMPTS, params, use_tqdm=False, **options)
    for got, expected in zip(llm.generate(PROMPTS, params, use_tqdm=False, **options), wanted, strict=True):
        assert_same(got, expected)


@pytest.mark.parametrize("name", ["qwen3-vl", "gemma3"], ids=["features-for-later-layers", "spans-that-see-ahead"])
def test_every_step_about_a_picture_is_replayed(name, gpu, monkeypatch):
    monkeypatch.setattr("omnizoo.frontend.profile_run", lambda config, model: config.plan)
    llm, case = pack(name).llm(max_num_seqs=2), cheapest_with_each_kind(pack(name))["image"]
    monkeypatch.setattr("omnizoo.engine.runner.upload", None)
    case.check(case.run(llm))
    assert (64, 16) in gpu.replayed or (32, 16) in gpu.replayed


@pytest.mark.parametrize(("name", "method"), [("qwen2-vl", "ngram"), ("qwen3.5-moe", "mtp")])
def test_drafts_are_replayed(name, method, gpu, monkeypatch):
    llm = pack(name).llm(speculative_config={"method": method}, **SMALL)
    check_against_the_cpu(pack(name), llm, greedy(12, logit_bias={7: 100}))
    figures = {metric.name: metric.value for metric in llm.get_metrics()}
    assert figures["vllm:spec_decode_num_drafts"] > 0 and (32, 16) in gpu.replayed[1:]


def test_adapters_get_graphs_once_their_steps_recur(gpu):
    llm = QWEN.llm(**SMALL)
    adapters = [None, *(LoRARequest(name, 1, QWEN.model / "adapters" / name) for name in QWEN.adapters[:2])]
    check_against_the_cpu(QWEN, llm, greedy(6), lora_request=adapters[1])
    assert gpu.replayed == [4] * 3
    check_against_the_cpu(QWEN, llm, greedy(6), lora_request=adapters)
    assert gpu.replayed == [4] * 6


def test_an_adapter_that_is_saved_anew_does_not_get_the_old_graphs(gpu, tmp_path):
    llm, adapter = QWEN.llm(**SMALL), LoRARequest("changing", 1, tmp_path / "adapter")
    for name in QWEN.adapters[:2]:
        shutil.rmtree(adapter.lora_path, ignore_errors=True)
        shutil.copytree(QWEN.model / "adapters" / name, adapter.lora_path)
        check_against_the_cpu(QWEN, llm, greedy(6), lora_request=adapter)
    assert gpu.replayed == [4] * 6


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, RuntimeError("CUDA error: out of memory")])
def test_an_adapters_step_that_cannot_be_captured_runs_without_a_graph(gpu, monkeypatch, error):
    def fail(*_):
        raise error

    llm, adapter = QWEN.llm(**SMALL), LoRARequest("one", 1, QWEN.model / "adapters" / QWEN.adapters[0])
    monkeypatch.setattr(Graphs, "_capture", fail)
    check_against_the_cpu(QWEN, llm, greedy(6), lora_request=adapter)
    assert not gpu.replayed


def test_only_the_recording_runs_on_its_stream_and_without_the_collector(monkeypatch):
    events = []

    @contextmanager
    def on_stream(stream):
        events.append(stream)
        yield
        events.append("back")

    graph = SimpleNamespace(
        capture_begin=lambda pool, **_: events.append(pool), capture_end=lambda: events.append("end"), replay=None
    )
    answers = {"graph_pool_handle": lambda: "pool", "Stream": lambda: "side", "CUDAGraph": lambda: graph}
    for name, answer in {**answers, "stream": on_stream}.items():
        monkeypatch.setattr(torch.cuda, name, answer)
    Recorder().capture(lambda: events.append(gc.isenabled()))
    assert events == [True, "side", "pool", False, "end", "back"] and gc.isenabled()
