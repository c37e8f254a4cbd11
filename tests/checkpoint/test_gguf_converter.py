"""Each family's mapping, on files that llama.cpp's converter writes. OMNIZOO_TEST_LLAMA_CPP names its source."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from conformance import TOLERANCE, pack
from engine.support import ask, chosen_logprobs, greedy
from omnizoo import LLM

SOURCE = os.environ.get("OMNIZOO_TEST_LLAMA_CPP")
pytestmark = pytest.mark.skipif(not SOURCE, reason="OMNIZOO_TEST_LLAMA_CPP is not set.")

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


@pytest.mark.parametrize("name", PACKS.split())
def test_a_converted_pack_gives_the_authors_answers(name, tmp_path):
    original = pack(name)
    llm = original.llm(converted(original.model, tmp_path), hf_config_path=original.model)
    for case in original.cases.values():
        case.check(case.run(llm))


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
