"""Cross attention, on a tiny Whisper: outputs depend only on the request, and an item is worked on once."""

import copy
import json
import math
import os
import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model

from conformance import BACK_ENDS
from gpu.pretend import PretendedGpu
from omnizoo import LLM, EngineArgs, InputError, LoRARequest
from omnizoo.cli import main
from omnizoo.engine import encoding
from omnizoo.kernels.cpu import available_instruction_sets
from omnizoo.model import decoder
from omnizoo.startup import config
from omnizoo.testing import check_plugin

from .support import (
    ask,
    assert_holds_nothing,
    assert_same,
    chosen_logprobs,
    failing_every,
    greedy,
    metrics,
    running_ahead,
)
from .tiny_whisper import RATE, TASK, expected_logprobs, hearing, sound, write_whisper

THOROUGH = os.environ.get("OMNIZOO_TEST_ALL_CASES") == "1"
NUM_ROWS = 50
LONG = TASK + "More tokens than the sound has rows, and enough to fill a few pages."
TOKEN_BYTES = 2 * 2 * 48 * 4  # layers, keys and values, their width, float32


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("whisper")


@pytest.fixture(scope="module", autouse=True)
def oracle(folder):
    return write_whisper(folder, seconds=1)


@pytest.fixture(scope="module")
def plain(folder):
    with start(folder, max_num_seqs=1, enable_prefix_caching=False, mm_processor_cache_gb=0) as llm:
        yield llm


@pytest.fixture
def work(monkeypatch):
    """How often an item is encoded, and how often its keys and values are computed."""
    counts, encode, fill = Counter(), encoding.encode_pieces, decoder.Decoder._fill

    def encode_and_count(encoder, pieces, kernels):
        counts["encoded"] += len(pieces)
        return encode(encoder, pieces, kernels)

    monkeypatch.setattr(encoding, "encode_pieces", encode_and_count)
    monkeypatch.setattr(decoder.Decoder, "_fill", lambda *arguments: (counts.update(filled=1), fill(*arguments)))
    return counts


def start(folder, **options):
    return LLM(str(folder), **{"dtype": "float32"} | options)


def with_room_for(monkeypatch, num_items):
    def plan_memory(*arguments, usual=config.plan_memory):
        return [(replace(plan, **sizing.cross.fields(num_items)), sizing) for plan, sizing in usual(*arguments)]

    monkeypatch.setattr(config, "plan_memory", plan_memory)


def exactly(output):
    return [(answer.token_ids, chosen_logprobs(answer)) for answer in output.outputs], output.prompt_logprobs


def assert_right(oracle, samples, output, tolerance=5e-5):
    wanted = expected_logprobs(oracle, samples, output)
    np.testing.assert_allclose(chosen_logprobs(output.outputs[0]), wanted, atol=tolerance)


def assert_all_free(llm):
    assert_holds_nothing(figures := metrics(llm))
    assert figures["cross_cache_usage_perc"] == 0


@pytest.mark.parametrize("kernels", BACK_ENDS)
def test_outputs_are_those_of_transformers(folder, oracle, kernels):
    sounds, texts = [sound(0, 1), sound(1, 0.3), sound(2, 0.001)], [TASK, LONG, TASK]
    with start(folder, kernels=kernels) as llm:
        outputs = llm.generate([*map(hearing, sounds, texts)], greedy(12), use_tqdm=False)
    for samples, output in zip(sounds, outputs, strict=True):
        assert_right(oracle, samples, output)
        assert [(item.kind, item.tokens) for item in output.items] == [("audio", 0)]
    assert len(outputs[0].prompt_token_ids) == 4


def test_128_bins_and_a_head_of_its_own(tmp_path):
    oracle = write_whisper(tmp_path, seconds=1, num_mel_bins=128, tie_word_embeddings=False, scale_embedding=True)
    with start(tmp_path) as llm:
        assert_right(oracle, sound(0), ask(llm, hearing(sound(0))))


@pytest.mark.parametrize(("quantization", "tolerance"), [(None, 0.05), ("int8", 0.1), ("int4", 0.8)])
def test_the_fused_step_gives_the_bits_of_single_operations(folder, oracle, monkeypatch, quantization, tolerance):
    prompts, options = [hearing(sound(0)), hearing(sound(1), LONG)], {"dtype": "auto", "quantization": quantization}
    with start(folder, **options) as llm:
        assert llm._front.model.decoder._fused
        fused = llm.generate(prompts, greedy(), use_tqdm=False)
    monkeypatch.setattr(decoder, "fuse", lambda *arguments: None)
    with start(folder, **options) as llm:
        assert [exactly(ask(llm, prompt)) for prompt in prompts] == [*map(exactly, fused)]
    assert_right(oracle, sound(0), fused[0], tolerance)


@pytest.mark.skipif("avx2" not in available_instruction_sets(), reason="needs an instruction set to choose")
def test_auto_takes_the_fastest_16_bits_and_plans_for_them(folder, monkeypatch):
    def configured(**options):
        return config.configure(EngineArgs(str(folder), device="cpu", **options), needs_weights=False)

    has_bf16 = "avx512_bf16" in available_instruction_sets()
    assert configured().precision.matrices == (torch.bfloat16 if has_bf16 else torch.float16)
    assert configured().plan.weight_bytes < 0.7 * configured(dtype="float32").plan.weight_bytes
    assert configured(kernels="reference").precision.matrices is None
    monkeypatch.setenv("OMNIZOO_CPU_ISA", "avx2")
    precision = configured().precision
    assert (precision.matrices, precision.kv_cache, precision.is_approximate) == (torch.float16, torch.float16, False)


def random_request(rng):
    """Of few sounds and texts, so that requests often share one and differ in the other."""
    options = {"temperature": rng.choice([0, 0.9]), "seed": rng.randrange(3), "n": rng.choice([1, 1, 3])}
    params = greedy(rng.choice([1, 5, 40]), prompt_logprobs=rng.choice([None, None, 0]), **options)
    return hearing(sound(rng.randrange(4)), rng.choice([TASK, LONG])), params


@pytest.mark.parametrize("seed", range(200 if THOROUGH else 4))
def test_any_engine_gives_what_a_plain_one_gives_bit_for_bit(folder, plain, monkeypatch, seed):
    rng = random.Random(seed)
    prompts, params = map(list, zip(*(random_request(rng) for _ in range(rng.randint(3, 7))), strict=True))
    expected = [ask(plain, prompt, own) for prompt, own in zip(prompts, params, strict=True)]
    options = {"max_num_batched_tokens": rng.choice([3, 16, 37, 256]), "max_num_seqs": 5, "max_model_len": 128}
    options |= {"kv_cache_memory_bytes": rng.choice([128, 192, 4096]) * TOKEN_BYTES}
    options |= {"enable_prefix_caching": rng.random() < 0.8, "mm_processor_cache_gb": rng.choice([0, 1])}
    with_room_for(monkeypatch, rng.choice([1, 2, 9]))
    with running_ahead(seed % 2), failing_every(rng.choice([2, 5, 10**6])), start(folder, **options) as llm:
        for _cold_then_warm in range(2):
            outputs = llm.generate(prompts, params, priority=[rng.randrange(2) for _ in prompts], use_tqdm=False)
            assert [*map(exactly, outputs)] == [*map(exactly, expected)]
            assert_all_free(llm)


def test_answers_and_retries_share_one_encoding(folder, work):
    with start(folder) as llm:
        for temperature in (0.2, 0.4):
            ask(llm, hearing(sound(0)), greedy(n=3, temperature=temperature))
        assert work == {"encoded": 1, "filled": 1}
        llm.reset_mm_cache()
        ask(llm, hearing(sound(0)))
        assert work == {"encoded": 2, "filled": 2}


def test_preempted_requests_find_their_keys_and_values_again(folder, plain, work):
    prompts = [hearing(sound(seed)) for seed in range(3)]
    with start(folder, max_model_len=96, kv_cache_memory_bytes=96 * TOKEN_BYTES) as llm:
        outputs = llm.generate(prompts, greedy(90), use_tqdm=False)
        assert metrics(llm)["num_preemptions"]
    assert work == {"encoded": 3, "filled": 3}
    assert [*map(exactly, outputs)] == [exactly(ask(plain, prompt, greedy(90))) for prompt in prompts]


def test_a_prefix_serves_only_its_own_sound(folder):
    with start(folder) as llm:
        assert [ask(llm, hearing(sound(seed), LONG)).num_cached_tokens for seed in (0, 1, 0)] == [0, 0, 64]


def test_a_failed_step_leaves_nothing_for_a_retry(folder, oracle, monkeypatch):
    with start(folder) as llm:
        with monkeypatch.context() as patch:
            patch.setattr(decoder.Decoder, "_fill", lambda *arguments: 1 / 0)
            with pytest.raises(Exception, match="ZeroDivisionError"):
                ask(llm, hearing(sound(5)))
        assert_all_free(llm)
        assert_right(oracle, sound(5), ask(llm, hearing(sound(5))))


def test_embeddings_give_the_outputs_of_their_sound(plain):
    prompt = hearing(sound(0))
    data = plain.encode(prompt["multi_modal_data"])
    assert exactly(ask(plain, prompt | {"multi_modal_data": data})) == exactly(ask(plain, prompt))
    rows = data["audio"]["audio_embeds"][0]
    with pytest.raises(InputError, match=f"100 rows, and memory is planned for {NUM_ROWS}"):
        ask(plain, prompt | {"multi_modal_data": {"audio": {"audio_embeds": [rows.repeat(2, 1)]}}})


@pytest.mark.parametrize("ranks", [1, 2])
def test_each_adapter_has_its_own_keys_and_values(folder, oracle, tmp_path, ranks):
    torch.manual_seed(0)
    settings = LoraConfig(r=2, target_modules=r".*decoder.*\.(k_proj|v_proj|out_proj|fc1)", init_lora_weights=False)
    adapted = get_peft_model(copy.deepcopy(oracle), settings)
    adapted.save_pretrained(tmp_path)
    adapters = [None, LoRARequest("tuned", 1, str(tmp_path))]
    with start(folder, enable_lora=True, tensor_parallel_size=ranks) as llm:
        outputs = llm.generate([hearing(sound(0))] * 2, greedy(), lora_request=adapters, use_tqdm=False)
    assert_right(oracle, sound(0), outputs[0])
    assert_right(adapted.merge_and_unload(), sound(0), outputs[1])


def test_padded_graphs_give_the_tokens_of_the_cpu(folder, plain, monkeypatch):
    prompts, params = [hearing(sound(seed)) for seed in range(3)], [greedy(9 + n) for n in range(3)]
    wanted = plain.generate(prompts, params, use_tqdm=False)
    data = [plain.encode(prompt["multi_modal_data"]) for prompt in prompts]
    with PretendedGpu().installed(monkeypatch) as gpu, start(folder, max_num_seqs=4) as llm:
        assert_same(ask(llm, prompts[0], params[0]), wanted[0])
        gpu.replayed.clear()
        embedded = [prompt | {"multi_modal_data": own} for prompt, own in zip(prompts, data, strict=True)]
        for got, expected in zip(llm.generate(embedded, params, use_tqdm=False), wanted, strict=True):
            assert_same(got, expected)
    assert gpu.replayed == [4] * 8 + [2, 1]


def test_the_plan_counts_whole_pages_for_each_item(folder, capsys):
    plan = config.configure(EngineArgs(str(folder), dtype="float32", max_num_seqs=3), needs_weights=False).plan
    assert plan.cross_cache_bytes == plan.cross_cache_items * 64 * TOKEN_BYTES
    assert plan.cross_cache_items > 3
    assert main(["inspect", str(folder), "--json"]) == 0
    worst = json.loads(capsys.readouterr().out)["worst_case"]["audio"]
    assert (worst["rows"], worst["cross_attended"]) == (NUM_ROWS, True)


@pytest.mark.parametrize(("decoder_layers", "num_values"), [(32, 1_543_490_560), (4, 808_878_080), (2, 756_405_760)])
def test_large_v3_its_turbo_and_its_distilled_one_have_their_published_sizes(tmp_path, decoder_layers, num_values):
    sizes = {"d_model": 1280, "num_mel_bins": 128, "vocab_size": 51866, "encoder_layers": 32}
    for part in ("encoder", "decoder"):
        sizes |= {f"{part}_attention_heads": 20, f"{part}_ffn_dim": 5120}
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "whisper", "decoder_layers": decoder_layers} | sizes)
    )
    configured = config.configure(EngineArgs(str(tmp_path), memory="16GiB"), needs_weights=False)
    assert sum(map(math.prod, configured.blueprint.shapes.values())) == num_values
    assert configured.plan.max_model_len == 448


@pytest.mark.parametrize(
    "prompt",
    [TASK, hearing(sound(0, 1.01)), {"prompt": TASK, "multi_modal_data": {"audio": [(sound(0), RATE)] * 2}}],
    ids=["none", "too long", "two"],
)
def test_anything_but_one_short_sound_is_refused_with_the_remedy(plain, prompt):
    with pytest.raises(InputError, match=r"llm\.transcribe"):
        ask(plain, prompt)


def test_what_cannot_work_is_refused(folder, plain):
    with pytest.raises(InputError, match="cannot chat"):
        plain.chat([{"role": "user", "content": "Hello"}])
    with pytest.raises(InputError, match="no sessions"):
        plain.session()
    with pytest.raises(InputError, match="nothing without audio"):
        start(folder, language_model_only=True)


def test_the_plugin_keeps_the_contract(folder):
    check_plugin(folder)
