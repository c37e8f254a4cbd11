"""The published sizes, and what a picture costs."""

import json
import math
import random
import subprocess
import sys

import pytest

from conformance import pack
from conformance.families import checkpoint_in, modality_of
from omnizoo.model.loading.blueprint import Blueprint
from omnizoo.plugin import Budget, ImageSize, Limit
from omnizoo_glm4v import omnizoo_family

PACK = pack("glm-4v")
DECODER = {
    "hidden_size": 4096,
    "num_layers": 40,
    "ffn_hidden_size": 13696,
    "padded_vocab_size": 151552,
    "num_attention_heads": 32,
    "kv_channels": 128,
}
TOWER = {
    "hidden_size": 1792,
    "num_hidden_layers": 63,
    "num_heads": 16,
    "intermediate_size": 15360,
    "image_size": 1120,
    "num_positions": 6401,
}

# VmHWM is this process's own peak, whereas ru_maxrss starts at its parent's.
ANSWER_AND_PRINT_PEAK = """
import pathlib, re, sys
import PIL.Image
from omnizoo import LLM, SamplingParams

llm = LLM(sys.argv[1], load_format="dummy", device="cpu", max_model_len=2048, max_num_seqs=1)
prompt = {"prompt": "Well?", "multi_modal_data": {"image": PIL.Image.new("RGB", (64, 48))}}
(output,) = llm.generate(prompt, SamplingParams(max_tokens=1), use_tqdm=False)
print(len(output.prompt_token_ids), re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
"""


def resized(folder, decoder, tower):
    config = PACK.json("files/config.json") | decoder
    config["vision_config"] |= tower
    (PACK.copy(folder) / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors").unlink()
    return folder


def test_the_published_sizes_give_the_published_parameter_count(tmp_path):
    checkpoint = checkpoint_in(resized(tmp_path, DECODER, TOWER))
    shapes = Blueprint(omnizoo_family(checkpoint), checkpoint, dummy=True).shapes
    assert sum(map(math.prod, shapes.values())) == 13_906_320_896


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_a_published_tower_layer_builds_no_score_matrix(tmp_path):
    folder = resized(tmp_path, {}, TOWER | {"num_hidden_layers": 1})
    run = subprocess.run([sys.executable, "-c", ANSWER_AND_PRINT_PEAK, folder], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    tokens, peak_kib = map(int, run.stdout.split())
    print(f"peak: {peak_kib / 2**20:.2f} GiB")
    assert tokens > 1602
    # The whole process, PyTorch and weights included, takes less than the float32 scores alone would.
    assert peak_kib * 1024 < 16 * 6401 * 6401 * 4


def test_no_size_costs_more_than_the_dummy():
    rng, images = random.Random(0), modality_of(PACK.model, "image")
    for _ in range(50):
        limit = Limit(width=rng.randint(1, 5000), height=rng.randint(1, 5000))
        (dummy,) = images.dummy(limit, images.options)
        assert dummy.width <= limit.width
        assert dummy.height <= limit.height
        size = ImageSize(width=rng.randint(1, limit.width), height=rng.randint(1, limit.height))
        assert images.layout(size, images.options, Budget()) == images.layout(dummy, images.options, Budget())


def test_a_smaller_budget_cannot_be_met():
    images, size = modality_of(PACK.model, "image"), ImageSize(width=640, height=480)
    budgets = [Budget(max_rows=38, max_piece_cost=145), Budget(max_rows=37), Budget(max_piece_cost=144)]
    assert [budget.allows(images.layout(size, images.options, budget)) for budget in budgets] == [True, False, False]
