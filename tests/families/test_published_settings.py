"""Every family, with default options, at the sizes, pixel bounds, context and sampling that its authors publish.

The packs have those settings beside their tiny widths, and benchmarks/published_sizes.py has the widths.
"""

import json
import math
import re
import runpy

import pytest
import torch

from conformance import ROOT, download, image, media, published
from gpu.pretend import PretendedGpu
from omnizoo import LLM, EngineArgs
from omnizoo.cli import main
from omnizoo.media.settings import MediaLimits
from omnizoo.model.loading import store
from omnizoo.model.loading.store import RandomTensors
from omnizoo.startup.config import configure

from .conftest import RECOMBINED, THOROUGH, TINY_PACKS
from .support import warnings_about_the_prompt

sizes = runpy.run_path(ROOT.parents[1] / "benchmarks/published_sizes.py")
ON_THE_HUB = ["HuggingFaceTB/SmolVLM2-256M-Video-Instruct"]
# At these widths, the smaller of the two GLMs stands for both.
LEFT_OUT = ["glm-4.1v" if name == "glm-ocr" else name for name in RECOMBINED]
# Each takes up to a minute, and most have the widths of another.
SLOW_TWINS = () if THOROUGH else ("cogagent", "phi3-vision", "gemma4-e", *LEFT_OUT)
# The experts keep their width, and minicpm-v-4.6 has the whole vocabulary.
LIGHTER_MIXTURE = {"text_config.num_experts": 10, "text_config.vocab_size": 4096}
# To answer cheaply, the widest models lose their second layers, and most lose their vocabulary.
ONE_LAYER = (
    "glm-4v",
    "qwen2-audio",
    "phi3.5-vision",
    "minicpm-v-2.0",
    "minicpm-v-2.5",
    "minicpm-v-2.6",
    "minicpm-o-2.6",
)
WHOLE_VOCABULARY = ("qwen2-vl", "minicpm-v-4.6")
H100 = 80 << 30


def two_layers(name, folder, changes=None):
    if name in ON_THE_HUB:
        return download(name)
    lighter = LIGHTER_MIXTURE if name.endswith("-moe") else {}
    return sizes["write_published_size"](name, folder, sizes["two_layers"](name) | lighter | (changes or {}))


def cheaper_to_run(name):
    changes = {key: 1 for key in sizes["two_layers"](name) if name in ONE_LAYER and key.endswith("layers")}
    vocabularies = [key for key in sizes["SIZES"][name] if key.endswith("vocab_size") and name not in WHOLE_VOCABULARY]
    return {} if THOROUGH else changes | dict.fromkeys(vocabularies, 4096)


def inspect(capsys, model):
    is_mixture = "moe_intermediate_size" in (model / "config.json").read_text()
    assert main(["inspect", str(model), "--memory", "140GiB" if is_mixture else "70GiB", "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("name", TINY_PACKS)
def test_the_plan_holds_the_whole_context_and_no_absurd_picture(name, tmp_path, capsys):
    report = inspect(capsys, sizes["write_published_size"](name, tmp_path))
    config = json.loads((tmp_path / "config.json").read_text())
    text = config.get("text_config", config)
    if not name.startswith("phi"):  # whose 131,072 tokens take 48 GiB in 16 bits
        assert report["max_model_len"] == text.get("max_position_embeddings", text.get("seq_length"))
    # The plan's own part grows with the memory that is spare.
    costs = configure(EngineArgs(str(tmp_path), memory="140GiB"), needs_weights=False).sizing.media_costs
    assert max(cost.costliest_bytes(report["max_model_len"]) for cost in costs.values()) < 3 << 30
    for kind in report["worst_case"].keys() - {"audio"}:
        pixels = math.prod(map(int, re.search(r"(\d+)x(\d+)", report["worst_case"][kind]["size"]).groups()))
        assert pixels < MediaLimits().max_pixels / 8


@pytest.mark.parametrize("name", TINY_PACKS)
def test_those_settings_are_the_published_ones(name, tmp_path, capsys):
    folder = published(name)
    theirs, ours = inspect(capsys, folder), inspect(capsys, sizes["write_published_size"](name, tmp_path))
    for key in ("family", "options", "worst_case", "weight_bytes", "rotary"):
        assert ours[key] == theirs[key], key
    if name != "glm-4v":  # the copy at hand has a shortened context
        assert ours["max_model_len"] == theirs["max_model_len"]
    if (generation := folder / "generation_config.json").exists():
        paths = (generation, tmp_path / generation.name)
        wanted, own = ({"repetition_penalty": 1.0} | json.loads(path.read_text()) for path in paths)
        for key in ("do_sample", "temperature", "top_p", "top_k", "repetition_penalty"):
            assert own.get(key) == wanted.get(key), key


@pytest.mark.parametrize("name", [name for name in TINY_PACKS + ON_THE_HUB if name not in LEFT_OUT])
def test_the_profile_run_passes_on_a_gpu(name, tmp_path, monkeypatch):
    model, gpu = two_layers(name, tmp_path), PretendedGpu(is_hollow=True)
    gpu.memory, rows = H100, []
    gpu.before_product = lambda x: rows.append(x.shape[:-1].numel())
    # No weight's memory is ever touched.
    monkeypatch.setattr(RandomTensors, "read", lambda self, name, shape: torch.empty(shape, dtype=torch.bfloat16))
    monkeypatch.setattr(store, "_temporary", lambda *sizes: torch.empty(sizes[:2], dtype=sizes[2], device="meta"))
    with gpu.installed(monkeypatch), LLM(model, load_format="dummy") as llm:
        assert llm.memory_plan.kv_cache_tokens >= llm.memory_plan.max_model_len
        assert max(rows) >= max(worst.piece_cost for worst in llm._front.config.worst_cases.values())


@pytest.mark.parametrize("name", [name for name in TINY_PACKS if name not in SLOW_TWINS])
def test_it_answers_with_its_own_sampling(name, tmp_path):
    with LLM(two_layers(name, tmp_path, cheaper_to_run(name)), load_format="dummy") as llm:
        kind = "audio" if llm._front.config.family.name == "Qwen2-Audio" else "image"
        item = media(kind, "short.flac") if kind == "audio" else image("square.png")
        params = llm.get_default_sampling_params()
        params.max_tokens, params.ignore_eos, params.logprobs = 2, True, 0
        (output,) = llm.chat([{"role": "user", "content": [{"type": kind, kind: item}, "What is this?"]}], params)
    assert [item.kind for item in output.items] == [kind] and warnings_about_the_prompt(output) == []
    assert len(output.outputs[0].token_ids) == 2 and math.isfinite(output.outputs[0].cumulative_logprob)
