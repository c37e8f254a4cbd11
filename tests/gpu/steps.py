"""What the engine does only on a GPU, against the CPU: it pads steps into graphs, and launches them ahead."""

import asyncio
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from conformance import image, pack
from engine.support import QWEN, about, assert_holds_nothing, greedy, kv_bytes, picture
from gpu.support import assert_all_same, assert_as_on_the_cpu, engine, on_the_cpu
from omnizoo import AsyncLLM, LoRARequest
from omnizoo.engine import graphs, runner
from omnizoo.startup.graph_shapes import graph_shapes

# Pages alone, recurrent states, and sliding windows.
CACHES = ["qwen2-vl", "qwen3.5-moe", "gemma4-e"]
# The profile run of a model that hears needs librosa, without which its tests would be skipped.
TEXT = {"language_model_only": True}
# Draws are among few tokens, or else some would fall within rounding of a border between two.
OPTIONS = [
    {},
    {"temperature": 1.5, "top_k": 6, "top_p": 0.8, "min_p": 0.01},
    {"presence_penalty": 1.0, "frequency_penalty": 0.5, "repetition_penalty": 1.3},
    {"temperature": 1, "top_k": 4, "stop_token_ids": list(range(0, 500, 5)), "min_tokens": 3},
    {"temperature": 2, "top_k": 3, "n": 3, "repetition_penalty": 1.2},
    {"temperature": 1, "top_k": 4, "stop": ["e", "t"]},
    {"no_repeat_ngram_size": 2, "bad_words": ["the"], "logit_bias": {7: 4.0}, "prompt_logprobs": 1},
    {"temperature": 1, "allowed_token_ids": [30, 40, 50], "stop_token_ids": [50], "min_tokens": 5},
]


@pytest.fixture
def replays(monkeypatch):
    """A list that grows with each graph that runs."""
    seen, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: seen.append(replay(graph)))
    return seen


def assert_grows(replays, run, by):
    before, _ = len(replays), run()
    assert len(replays) - before >= by or not torch.cuda.is_available()


def tokens(seed, length):
    return {"prompt_token_ids": [20 + (7 * seed + index * (1 + seed % 11)) % 400 for index in range(length)]}


def mixed_batch(options=OPTIONS):
    """Its sequences end one by one, some for reasons that a step launched ahead cannot know."""
    prompts = [tokens(n, 5 + 9 * n) for n in range(len(options))]
    params = [greedy(24 + 3 * n, seed=n, **own) for n, own in enumerate(options)]
    return lambda llm: llm.generate(prompts, params, use_tqdm=False)


@pytest.mark.parametrize("name", CACHES)
def test_a_batch_with_every_sampling_option(name):
    assert_as_on_the_cpu(pack(name).model, mixed_batch(), TEXT)


def test_grammars():
    pytest.importorskip("llguidance")
    rules = [{"regex": "[a-d ]{9}, and so on: [0-9]{4}"}, {"choice": ["yes", "not at all"]}, {"json_object": True}]
    options = [{}, *({"structured_outputs": rule, "temperature": 1, "top_k": 3, "ignore_eos": False} for rule in rules)]
    for drafts in (False, True):
        assert_as_on_the_cpu(QWEN.model, mixed_batch(options), speculative_config=drafts)


def test_preemption():
    figures = assert_as_on_the_cpu(QWEN.model, mixed_batch(), kv_cache_memory_bytes=kv_bytes(12), max_model_len=128)
    assert figures["num_preemptions"]


def test_more_sequences_and_tokens_than_any_graph_holds():
    prompts = [tokens(n, 2 + n % 3) for n in range(600)]
    params = [greedy(4 + n % 2 + (n < 9), seed=n, **OPTIONS[(n % 20 == 0) + (n % 40 == 0)]) for n in range(600)]
    common = {"max_num_seqs": 600, "max_num_batched_tokens": 2048}
    assert_as_on_the_cpu(QWEN.model, lambda llm: llm.generate(prompts, params, use_tqdm=False), common)


def test_prompts_run_in_graphs(replays):
    prompts = [tokens(0, 3), tokens(1, 70), tokens(2, 250), about(picture(0))]
    wanted = on_the_cpu(QWEN.model, lambda llm: llm.generate(prompts, greedy(1), use_tqdm=False))
    with engine(QWEN.model, max_num_batched_tokens=512, enable_prefix_caching=False) as llm:

        def run():
            assert_all_same([llm.generate(prompt, greedy(1), use_tqdm=False)[0] for prompt in prompts], wanted)
            assert_all_same(llm.generate(prompts, greedy(1), use_tqdm=False), wanted)

        assert_grows(replays, run, by=len(prompts) + 1)


@pytest.mark.parametrize("chosen", [[1], [1, 1, 1], [0, 1, 2, 1, 0]], ids=["alone", "shared", "mixed"])
def test_adapters_run_in_graphs(chosen, replays):
    known = [None, *(LoRARequest(name, n, QWEN.model / "adapters" / name) for n, name in enumerate(QWEN.adapters, 1))]
    prompts, adapters = [tokens(n, 4 + n) for n in range(len(chosen))], [known[index] for index in chosen]

    def run(llm):
        return llm.generate(prompts, [greedy(20 + n) for n in chosen], lora_request=adapters, use_tqdm=False)

    wanted = on_the_cpu(QWEN.model, run, enable_lora=True)
    with engine(QWEN.model, enable_lora=True, enable_prefix_caching=False) as llm:
        for _ in range(4):  # by when the prompts' step has recurred too
            assert_grows(replays, lambda: assert_all_same(run(llm), wanted), by=10)


@pytest.mark.parametrize("name", CACHES)
def test_drafts_from_lookups(name, replays):
    """With two tokens to choose from, some are right and some are wrong."""
    biases = [{30: 50.0 + lead, 40: 50.0} for lead in (0, 3, 30)]
    run = mixed_batch([{"logit_bias": bias, "temperature": 1} for bias in biases])
    figures = assert_as_on_the_cpu(pack(name).model, run, TEXT, speculative_config=True)
    assert 0 < figures["spec_decode_num_accepted_tokens"] < figures["spec_decode_num_draft_tokens"]
    assert replays or not torch.cuda.is_available()


def test_drafts_from_a_head(tmp_path, replays, caplog):
    """The layers add little and each token names the next, so a head that passes on the embedding is mostly right."""
    tensors = load_file(pack("qwen3.5").copy(tmp_path) / "model.safetensors")
    outputs = ("o_proj.weight", "out_proj.weight", "down_proj.weight")
    tensors = {name: tensor * (0.01 if name.endswith(outputs) else 1) for name, tensor in tensors.items()}
    embedding, joining = tensors["model.language_model.embed_tokens.weight"], tensors["mtp.fc.weight"]
    tensors["lm_head.weight"] = embedding.roll(1, 0) * (0.15 / embedding.std())
    tensors["mtp.fc.weight"] = torch.eye(*joining.shape) + 0.1 * joining
    tensors["mtp.norm.weight"] = tensors["model.language_model.norm.weight"].clone()
    save_file(tensors, tmp_path / "model.safetensors")
    run, head = mixed_batch([{}, {"temperature": 1.5, "top_k": 3}]), {"method": "mtp", "num_speculative_tokens": 3}
    figures = assert_as_on_the_cpu(tmp_path, run, speculative_config=head)
    assert figures["spec_decode_num_accepted_tokens"] >= 10 and "failed" not in caplog.text
    assert replays or not torch.cuda.is_available()


@pytest.mark.parametrize("name", CACHES[:2])
def test_aborts_and_arrivals_change_no_other_answer(name):
    params = greedy(60, temperature=1, top_k=3, seed=0, repetition_penalty=1.2)
    wanted = on_the_cpu(pack(name).model, lambda llm: llm.generate(tokens(0, 9), params, use_tqdm=False))

    async def last(stream):
        return [output async for output in stream][-1]

    async def main(llm):
        kept = asyncio.create_task(last(llm.generate(tokens(0, 9), params)))
        for n in range(1, 9):
            stream = llm.generate(tokens(n, 5 * n), greedy(None), "dropped")
            for _ in range(n):
                await anext(stream)
            await llm.abort("dropped")
            assert (await last(stream)).outputs[0].finish_reason == "abort"
        assert_all_same([await kept], wanted)
        assert_holds_nothing({each.name.removeprefix("vllm:"): each.value for each in await llm.get_metrics()})

    llm = engine(pack(name).model, AsyncLLM, max_model_len=2048)
    try:
        asyncio.run(main(llm))
    finally:
        llm.shutdown()


@pytest.mark.parametrize("name", CACHES[:2])
def test_a_session(name):
    def run(llm):
        with llm.session() as session:
            for file in ("frame0.png", "frame1.png"):
                session.append({"role": "user", "content": [{"type": "image", "image": image(file)}, "And this?"]})
                yield session.generate(greedy())

    figures = assert_as_on_the_cpu(pack(name).model, lambda llm: list(run(llm)), {"max_model_len": 1024})
    assert figures["prefix_cache_hits"]


@pytest.mark.skipif("torch.cuda.is_available()", reason="on a GPU every test takes this path")
@pytest.mark.parametrize("name", CACHES[:2])
def test_the_interpreted_kernels_take_padded_steps_that_are_launched_ahead(name, monkeypatch):
    """Only the recording is left out."""
    as_on_a_gpu = SimpleNamespace(name="triton", device=torch.device("cuda"))
    prompts, params = [tokens(n, 3 + 7 * n) for n in range(3)], [greedy(2 + n, seed=n, **OPTIONS[n]) for n in range(3)]
    wanted = on_the_cpu(pack(name).model, lambda llm: llm.generate(prompts, params, use_tqdm=False))
    monkeypatch.setattr(graphs, "Recorder", lambda: SimpleNamespace(capture=lambda function: function))
    monkeypatch.setattr(runner, "graph_shapes", lambda config, _: graph_shapes(config, as_on_a_gpu))
    monkeypatch.setattr(runner.Runner, "never_waits", True)
    with engine(pack(name).model, kernels="triton") as llm:
        assert_all_same(llm.generate(prompts, params, use_tqdm=False), wanted)
