"""Each family's mapping, on files that llama.cpp's converter writes. OMNIZOO_TEST_LLAMA_CPP names its source.

Without it, only the names and shapes that it wrote are checked. Delete a file of `converted/` to record it again.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers

from conformance import TOLERANCE, pack
from engine.support import ask, chosen_logprobs, greedy
from omnizoo import LLM, EngineArgs
from omnizoo.startup.config import configure

SOURCE = os.environ.get("OMNIZOO_TEST_LLAMA_CPP")
needs_converter = pytest.mark.skipif(not SOURCE, reason="OMNIZOO_TEST_LLAMA_CPP is not set.")

LISTINGS = Path(__file__).with_name("converted")
PACKS = "qwen2-vl qwen2.5-vl qwen3-vl qwen3-vl-moe qwen3.5 qwen3.5-moe gemma3 gemma4-e gemma4-moe smolvlm-256m"
TEXT_MODELS = {
    "Llama": {"attention_bias": True, "tie_word_embeddings": True},
    "Mistral": {"head_dim": 32},
    "Qwen2": {},
    "Qwen3": {"head_dim": 32},
    "Qwen3Moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
}


def converted(model, folder, *options):
    command = [sys.executable, Path(__file__).with_name("convert.py"), SOURCE, model, folder, "--outtype", "f32"]
    run = subprocess.run([*command, *options], capture_output=True, text=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert run.returncode == 0, run.stderr[-3000:]
    return folder / "tiny.gguf"


def listing(folder):
    """Lines of a file, its architecture, a tensor's shape and name, and the layers that have it."""
    layers = {}
    for path in sorted(folder.glob("*.gguf")):
        reader = gguf.GGUFReader(path)
        for tensor in reader.tensors:
            match = re.fullmatch(r"(.*blk\.)(\d+)(\..*)", tensor.name)
            name = f"{match[1]}{{}}{match[3]}" if match else tensor.name
            shape = "x".join(map(str, tensor.data.shape))
            key = f"{path.stem} {reader.fields['general.architecture'].contents()} {shape} {name}"
            layers.setdefault(key, []).append(match[2] if match else "-")
    return "".join(f"{key} {','.join(sorted(numbers))}\n" for key, numbers in layers.items())


@pytest.mark.parametrize("name", PACKS.split()[:-1])
def test_the_converters_names_and_shapes_are_those_that_the_family_asks_for(name, tmp_path):
    writers = {}
    for file, architecture, shape, tensor, layers in map(
        str.split, (LISTINGS / f"{name}.txt").read_text().splitlines()
    ):
        writer = writers.setdefault(file, gguf.GGUFWriter(tmp_path / f"{file}.gguf", architecture))
        for layer in layers.split(","):
            writer.add_tensor(tensor.format(layer), np.zeros([*map(int, shape.split("x"))], np.float32))
    for writer in writers.values():
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
    config = configure(EngineArgs(model=tmp_path, hf_config_path=pack(name).folder / "files"))
    assert "image" in config.blueprint.encoders
    assert config.blueprint.shapes.items() <= config.checkpoint.tensor_shapes.items()


@needs_converter
@pytest.mark.parametrize("name", PACKS.split())
def test_a_converted_pack_gives_the_authors_answers(name, tmp_path):
    original = pack(name)
    llm = original.llm(converted(original.model, tmp_path), hf_config_path=original.model)
    for case in original.cases.values():
        case.check(case.run(llm))
    if name != "smolvlm-256m" and not (recorded := LISTINGS / f"{name}.txt").exists():
        recorded.write_text(listing(tmp_path))


@needs_converter
@pytest.mark.parametrize("name", TEXT_MODELS)
def test_a_converted_text_model_gives_transformers_answers(name, tmp_path):
    source = pack("qwen2-vl").model
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"num_key_value_heads": 2, "vocab_size": json.loads((source / "config.json").read_text())["vocab_size"]}
    torch.manual_seed(0)
    config = getattr(transformers, f"{name}Config")(**sizes, **TEXT_MODELS[name], max_position_embeddings=64)
    model = getattr(transformers, f"{name}ForCausalLM")(config).eval().requires_grad_(False)
    for key, parameter in model.named_parameters():
        parameter.normal_(float(key.endswith("norm.weight")), 0.2)
    model.save_pretrained(tmp_path)
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(source / file, tmp_path)
    output = ask(LLM(converted(tmp_path, tmp_path), dtype="float32"), "Say what you see", greedy())
    answer = output.outputs[0]
    logits = model(torch.tensor([[*output.prompt_token_ids, *answer.token_ids[:-1]]])).logits[0, -8:]
    wanted = logits.log_softmax(-1).max(-1)
    assert list(answer.token_ids) == wanted.indices.tolist()
    np.testing.assert_allclose(chosen_logprobs(answer), wanted.values, atol=TOLERANCE)
