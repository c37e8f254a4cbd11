import json
import re
import runpy
import shutil
from pathlib import Path

import pytest
from PIL import Image

from conformance import ROOT, pack
from omnizoo import LLM, InputError
from omnizoo.cli import main

GIB = 2**30
write_published_size = runpy.run_path(Path(__file__).parents[2] / "benchmarks/published_sizes.py")[
    "write_published_size"
]


@pytest.fixture
def inspect(capsys):
    def run(*words):
        capsys.readouterr()
        assert main(["inspect", *map(str, words), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def published(name, folder):
    write_published_size(name, folder, {"max_position_embeddings": 128000, "tie_word_embeddings": True})
    processor = folder / "preprocessor_config.json"
    processor.write_text(json.dumps(json.loads(processor.read_text()) | {"max_pixels": 12845056}))
    return folder


def test_the_kv_cache_follows_the_limits_on_an_absent_gpu(inspect, tmp_path):
    model = published("qwen2.5-vl", tmp_path)

    def kv(*flags, steps=("--enforce-eager", "--max-num-seqs", 64, "--max-num-batched-tokens", 512)):
        return inspect(model, "--device", "cuda", "--memory", "35.5GiB", *steps, *flags)["kv_cache_bytes"] / GIB

    def images(count):
        limits = {"video": 0, "image": {"count": count, "width": 512, "height": 512}}
        return kv("--limit-mm-per-prompt", json.dumps(limits))

    assert 24 <= kv() <= kv("--limit-mm-per-prompt.video", 0) < images(1) < kv("--language-model-only") < 35.5
    assert images(1) > 27.82  # vLLM's
    assert images(100) >= 0.95 * images(1)
    assert kv("--limit-mm-per-prompt", "image=0,video=0") == kv("--language-model-only")
    assert kv("--max-model-len", 4096) > kv() + 1
    assert 0.9 * kv() < kv(steps=()) < kv()  # graphs, and the steps that suit this card


def test_little_memory_shortens_the_context_unless_it_was_asked_for(inspect, tmp_path):
    model = published("qwen2-vl", tmp_path)
    plan = inspect(model, "--device", "cpu", "--memory", "5GiB")
    assert 1000 < plan["max_model_len"] <= plan["kv_cache_tokens"]
    assert plan["session_bytes"] >= 1000 * 1536 * 4
    assert sum(size for key, size in plan.items() if key.endswith("_bytes") and key != "total_bytes") <= 5 * GIB
    with pytest.raises(InputError, match=r"lower max_model_len to (\d+);.*limit_mm_per_prompt") as refusal:
        LLM(model, load_format="dummy", device="cpu", memory="5GiB", max_model_len=100_000)
    longest = int(re.findall(r"max_model_len to (\d+)", str(refusal.value))[0])
    tight = inspect(model, "--device", "cpu", "--memory", "5GiB", "--max-model-len", longest)
    assert tight["max_model_len"] > plan["max_model_len"]  # what is asked for comes before the reserves
    assert tight["runtime_bytes"] < plan["runtime_bytes"]
    with pytest.raises(InputError, match=f"lower max_model_len to {longest};"):
        LLM(model, load_format="dummy", device="cpu", memory="5GiB", max_model_len=longest + 1)
    with pytest.raises(InputError, match=r"weights 4\.1\d GiB.*raise memory"):
        LLM(model, load_format="dummy", device="cpu", memory=4 * GIB)


@pytest.mark.parametrize(("text", "size"), [("1.5 gib", 3 << 29), ("2GB", 2 * 10**9), ("2G", 2 << 30), (10**9, 10**9)])
def test_spellings_of_memory(inspect, text, size):
    assert inspect(pack("qwen2-audio").model, "--memory", text)["total_bytes"] == size


@pytest.mark.parametrize("memory", ["plenty", "", 0, -1, float("nan"), True])
def test_bad_memory_is_named(memory):
    with pytest.raises(InputError, match="memory must"):
        LLM(pack("qwen2-vl").model, memory=memory)


def test_inspect_agrees_with_the_engine_and_manages_with_configs_alone(inspect, tmp_path):
    model, file = pack("qwen2-vl").model, tmp_path / "a picture.png"
    Image.new("RGB", (280, 140)).save(file)
    report, plan = inspect(model, "--memory", "1GiB", "--image", file), LLM(model, memory="1GiB").memory_plan
    assert vars(plan).items() <= report.items()
    assert (report["files"][0]["rows"], report["files"][0]["tokens"]) == (50, 52)
    for name in ("config.json", "preprocessor_config.json"):
        shutil.copy(f"{model}/{name}", tmp_path)
    (cost,) = inspect(tmp_path, "--image", file)["files"]
    assert (cost["rows"], cost["tokens"]) == (50, None)


@pytest.mark.parametrize("name", ["phi3.5-vision", "minicpm-o-2.6", "minicpm-v-2.0", "glm-4v", "qwen2-audio"])
def test_inspect_prints_every_family(name, capsys):
    assert main(["inspect", str(pack(name).model)]) == 0
    shown = capsys.readouterr().out
    assert ("interleaved" if name == "glm-4v" else "neox") in shown
    assert "KV cache" in shown


@pytest.mark.parametrize("name", ["minicpm-v-2.6", "minicpm-o-2.6", "qwen2-audio", "glm-4v"])
def test_int4_fits_large_families_into_what_a_16_gb_laptop_has_free(inspect, tmp_path, name):
    model = write_published_size(
        name, tmp_path, {"seq_length" if name == "glm-4v" else "max_position_embeddings": 8192}
    )
    with pytest.raises(InputError, match=r'pass quantization="int4" \(weights \d\.\d\d GiB\)'):
        LLM(model, load_format="dummy", device="cpu", memory="13GiB")
    plan = inspect(model, "--device", "cpu", "--memory", "13GiB", "-q", "int4", "--max-model-len", 2048)
    assert plan["quantization"] == "int4"
    assert plan["kv_cache_tokens"] >= 2048


def test_inspect_counts_a_sound_that_switches_the_template(inspect):
    (cost,) = inspect(pack("minicpm-o-2.6").model, "--audio", ROOT / "media/short.flac")["files"]
    markers, newline, speech_header = 2 * 3, 1, 4
    assert (cost["rows"], cost["tokens"]) == (67, 67 + markers + newline + speech_header)


@pytest.mark.parametrize("stored", ["float32", "bfloat16"])
def test_the_advice_has_bfloat16_where_that_would_help(tmp_path, stored):
    write_published_size("qwen2-vl", tmp_path, {"torch_dtype": stored})
    with pytest.raises(InputError, match="quantization") as refusal:
        LLM(tmp_path, load_format="dummy", memory="1GiB")
    assert ('dtype="bfloat16"' in str(refusal.value)) == (stored == "float32")
