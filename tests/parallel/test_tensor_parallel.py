"""Each engine here starts processes, so tests share one. OMNIZOO_TEST_ALL_RANKS=1 adds those that cannot."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import omnizoo
from conformance import TOLERANCE, image, pack
from omnizoo import AsyncLLM, EngineError, InputError, LoRARequest, SamplingParams
from omnizoo.plugin import register_plugin
from parallel import probe

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="looks at processes through /proc")
thorough = pytest.mark.skipif(not os.environ.get("OMNIZOO_TEST_ALL_RANKS"), reason="set OMNIZOO_TEST_ALL_RANKS=1")

QWEN = pack("qwen2-vl")
GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=1, repetition_penalty=1.0)
HARMLESS = {"prompt_token_ids": [3, 500, 41, 295, 296]}
FATAL = {"prompt_token_ids": list(range(100, 100 + probe.FATAL_LENGTH))}


@contextmanager
def probed(folder, size, **options):
    """An engine, and the probe's folder for each of its processes, this one first."""
    register_plugin("probe", probe)
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PROBE_FOLDER", str(folder))
            llm = QWEN.llm(tensor_parallel_size=size, kernels="probe", **options)
    finally:
        register_plugin("probe", None)
    with llm:
        yield llm, sorted(folder.iterdir(), key=lambda own: own.name != str(os.getpid()))


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    with probed(tmp_path_factory.mktemp("ranks"), 2) as (llm, ranks):
        loaded = [sum(map(int, (rank / "packed").read_text().split())) for rank in ranks]
        yield SimpleNamespace(llm=llm, ranks=ranks, loaded=loaded)


@pytest.fixture(scope="module")
def single():
    with QWEN.llm() as llm:
        yield llm


@contextmanager
def told_to(rank, what):
    (rank / what).touch()
    yield
    (rank / what).unlink()


def answer(llm, prompt=HARMLESS, **options):
    return llm.generate(prompt, GREEDY, use_tqdm=False, **options)[0]


def logprobs(output):
    answer = output.outputs[0]
    return [step[token].logprob for step, token in zip(answer.logprobs, answer.token_ids, strict=True)]


def assert_same(got, wanted):
    assert got.outputs[0].token_ids == wanted.outputs[0].token_ids
    np.testing.assert_allclose(logprobs(got), logprobs(wanted), rtol=0, atol=TOLERANCE)


def has_ended(pid):
    deadline = time.monotonic() + 20
    while time.monotonic() < deadline:
        try:
            if Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z"):
                return True
        except OSError:
            return True
        time.sleep(0.05)
    return False


def test_two_ranks_give_the_authors_outputs(pair):
    for name in ("text-only", "three-images-odd-shapes", "video-then-image", "lora", "lora-rslora-patterns"):
        QWEN.cases[name].check(QWEN.cases[name].run(pair.llm))


def test_each_rank_loads_its_shard_and_the_plan_counts_all(pair, single):
    with QWEN.llm(language_model_only=True) as text_only:
        decoder = text_only.memory_plan.weight_bytes
    whole = single.memory_plan.weight_bytes
    assert pair.loaded == pytest.approx([whole - decoder / 2] * 2, rel=0.02)
    assert pair.llm.memory_plan.weight_bytes == pytest.approx(sum(pair.loaded), rel=0.02)


def test_an_adapter_may_replace_whole_modules(pair, single, tmp_path):
    generator, layer = torch.Generator().manual_seed(0), "model.layers.1"
    shapes = {
        "lm_head.modules_to_save.default.weight": (592, 128),
        "model.embed_tokens.lora_embedding_A": (4, 592),
        "model.embed_tokens.lora_embedding_B": (128, 4),
        f"{layer}.mlp.down_proj.weight": (128, 224),
        f"{layer}.self_attn.k_proj.weight": (64, 128),
        f"{layer}.self_attn.k_proj.bias": (64,),
    }
    tensors = {f"base_model.model.{name}": torch.randn(s, generator=generator) / 8 for name, s in shapes.items()}
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 4}))
    adapters = [LoRARequest("whole", 9, str(tmp_path)), None, QWEN.cases["lora"].lora_request]
    got, wanted = (
        llm.generate([HARMLESS] * 3, GREEDY, use_tqdm=False, lora_request=adapters) for llm in (pair.llm, single)
    )
    assert logprobs(wanted[0]) != logprobs(wanted[1])
    for one, other in zip(got, wanted, strict=True):
        assert_same(one, other)


def test_pieces_are_shared_out_and_a_failure_among_them_stays_with_its_request(pair):
    frames = np.stack([np.asarray(image(f"frame{index}.png")) for index in range(6)])[:, ::-1].copy()
    prompt = QWEN.cases["video-even"].prompt | {"multi_modal_data": {"video": frames}}
    (pair.ranks[1] / "encoded").unlink(missing_ok=True)
    with told_to(pair.ranks[1], "fail"), pytest.raises(EngineError, match="no room for the picture"):
        answer(pair.llm, prompt)
    assert (pair.ranks[1] / "encoded").exists()
    assert len(logprobs(answer(pair.llm, prompt))) == GREEDY.max_tokens


@pytest.mark.parametrize("rank", [0, 1])
def test_a_request_that_fails_on_one_rank_fails_alone(pair, single, rank):
    with told_to(pair.ranks[rank], "fail"):
        good, bad = pair.llm.generate([HARMLESS, FATAL], GREEDY, use_tqdm=False, on_error="return")
    assert "no room for the step" in str(bad.error)
    assert_same(good, answer(single))
    assert_same(answer(pair.llm, FATAL), answer(single, FATAL))


def test_workers_listen_on_loopback_only_and_make_no_default_group(pair):
    assert not torch.distributed.is_initialized()
    process = Path("/proc", pair.ranks[1].name)
    sockets = {os.readlink(link) for link in (process / "fd").iterdir()}
    tables = [table for table in (process / "net/tcp", process / "net/tcp6") if table.exists()]
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    assert {row[1].partition(":")[0] for row in rows if f"socket:[{row[9]}]" in sockets} == {"0100007F"}


def test_a_killed_worker_stops_its_engine_and_no_other(pair, single, tmp_path):
    with probed(tmp_path, 2) as (llm, ranks):
        (ranks[1] / "die").touch()
        for prompt in (FATAL, HARMLESS):
            with pytest.raises(EngineError, match=r"worker of rank 1 .* killed by signal 9"):
                answer(llm, prompt)
    assert_same(answer(pair.llm), answer(single))


def test_an_idle_engine_reports_a_killed_worker():
    before = children()
    engine = AsyncLLM(QWEN.model, tensor_parallel_size=2, language_model_only=True)
    (worker,) = children() - before
    assert not engine.errored
    os.kill(int(worker), signal.SIGKILL)
    deadline = time.monotonic() + 60
    while not engine.errored and time.monotonic() < deadline:
        time.sleep(0.05)
    assert engine.errored
    engine.shutdown()


def test_a_size_that_does_not_divide_is_refused():
    with pytest.raises(InputError, match=r"tensor_parallel_size=3 .* The sizes that do: 1, 2, 4\."):
        QWEN.llm(tensor_parallel_size=3)


def test_biases_count_once_and_uneven_sizes_work():
    def change(config):
        config.update(attention_bias=True, mlp_bias=True, num_key_value_heads=1, intermediate_size=287, vocab_size=547)

    options = {"hf_overrides": change, "load_format": "dummy", "language_model_only": True}
    llama = pack("minicpm-v-2.5")
    with llama.llm(**options) as one, llama.llm(tensor_parallel_size=2, **options) as two:
        assert_same(answer(two), answer(one))
        workers = children()
    assert len(workers - children()) == 1


def children(parent=None):
    """The tensor-parallel workers of that process, or of this one."""
    found = set()
    for process in Path("/proc").glob("[0-9]*"):
        try:
            words = (process / "cmdline").read_text().split("\0")
        except OSError:
            continue
        if "omnizoo.parallel.worker" in words and str(parent or os.getpid()) in words:
            found.add(process.name)
    return found


@thorough
def test_four_ranks_share_two_kv_heads_and_outlive_a_failure(tmp_path):
    with probed(tmp_path, 4) as (llm, ranks):
        with told_to(ranks[2], "fail"), pytest.raises(EngineError, match="no room for the step"):
            answer(llm, FATAL)
        for case in QWEN.cases.values():
            case.check(case.run(llm))
        os.kill(int(ranks[2].name), 9)
        assert all(has_ended(rank.name) for rank in ranks[1:])
        with pytest.raises(EngineError, match="killed by signal 9"):
            answer(llm)


@thorough
@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_quantised_shards_are_as_near_to_the_exact_model_as_quantised_wholes(single, quantization):
    def scores(llm):
        params = SamplingParams(max_tokens=1, prompt_logprobs=0)
        tokens = list(range(5, 500, 3))
        [output] = llm.generate({"prompt_token_ids": tokens}, params, use_tqdm=False)
        return np.array([step[t].logprob for step, t in zip(output.prompt_logprobs[1:], tokens[1:], strict=True)])

    errors = []
    for size in (1, 2):
        with QWEN.llm(quantization=quantization, tensor_parallel_size=size) as llm:
            errors.append(np.abs(scores(llm) - scores(single)).mean())
    assert errors[0] / 2 < errors[1] < errors[0] * 1.5


@thorough
def test_a_script_needs_no_guard_keeps_its_own_group_and_leaves_no_orphan(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import os, sys, torch, torch.distributed as dist, omnizoo\n"
        "os.environ['GLOO_SOCKET_IFNAME'] = 'lo'\n"
        "dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)\n"
        "torch.set_num_threads(2)\n"
        "llm = omnizoo.LLM(sys.argv[1], tensor_parallel_size=2)\n"
        "llm.generate('a', use_tqdm=False)\n"
        "from concurrent.futures import ThreadPoolExecutor\n"
        "threads = ThreadPoolExecutor().submit(torch.get_num_threads).result()\n"
        "print(dist.get_world_size(), threads, open(f'/proc/self/task/{os.getpid()}/children').read(), flush=True)\n"
        "os.kill(os.getpid(), 9)\n"
    )
    run = subprocess.run([sys.executable, script, QWEN.model], stdout=subprocess.PIPE, text=True, timeout=120)
    world_size, threads, worker = run.stdout.split()
    assert (world_size, threads) == ("1", "2")
    assert has_ended(worker)


@thorough
def test_a_plugin_that_workers_cannot_import_is_named(tmp_path, monkeypatch):
    class Local:
        omnizoo_plugin = staticmethod(probe.omnizoo_plugin)
        omnizoo_kernels = staticmethod(probe.omnizoo_kernels)

    monkeypatch.setenv("PROBE_FOLDER", str(tmp_path))
    before = children()
    register_plugin("local", Local)
    try:
        with pytest.raises(InputError, match="cannot import the registered plugin local"):
            omnizoo.LLM(QWEN.model, tensor_parallel_size=2, kernels="probe")
    finally:
        register_plugin("local", None)
    assert children() == before
