"""Whole models in bfloat16 err no more than their roundings explain.

Rounding a product's inputs disturbs its outputs as much as rounding its weights does. So moving each weight by up to
half a step of bfloat16, in float32 on the CPU, shows what one rounding for each product does to this very model.
"""

import math
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from conformance import pack
from engine.support import greedy
from families.support import cheapest_with_each_kind
from gpu.support import engine, on_the_cpu

# Between them they have every block and every encoder of the packs.
PACKS = ["qwen2-vl", "qwen2.5-vl", "qwen2-audio", "qwen3-vl-moe", "qwen3.5-moe", "gemma3", "gemma4-e", "gemma4-moe"]
PACKS += ["phi3.5-vision", "minicpm-o-2.6", "minicpm-v-4.6", "glm-4v", "glm-4.1v"]
ROUNDINGS = 4
"""For each product: of its input, its output, the norm or rotation beside it, and the residual sum."""
MOST = 2 * math.sqrt(ROUNDINGS)
"""Independent errors add in squares. Twice that allows for chance, and is a bit of precision."""
OPTIONS = {"max_model_len": 4096, "max_logprobs": -1, "max_num_batched_tokens": 256}


def scores(llm, prompts):
    """All centred logprobs, for each prompt and step. The answers are dictated, so that every engine sees the same."""
    params = [greedy(6, logprobs=-1, allowed_token_ids=[token], repetition_penalty=1.0) for token in (30, 70, 110)]
    outputs = llm.generate([prompt for prompt in prompts for _ in params], params * len(prompts), use_tqdm=False)
    steps = [step for output in outputs for step in output.outputs[0].logprobs]
    rows = np.array([[entry.logprob for _, entry in sorted(step.items())] for step in steps])
    return (rows - rows.mean(1, keepdims=True)).reshape(len(prompts), -1, rows.shape[1])


def errors(got, wanted):
    """For each prompt, the median over its steps: a router's near tie may tip a few of them either way."""
    assert np.isfinite(got).all()
    return np.median(np.linalg.norm(got - wanted, axis=2), axis=1)


def jittered(model, folder, seed):
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for name, tensor in load_file(model / "model.safetensors").items():
        step = 2.0 ** (tensor.float().abs().log2().floor() - 7) * ("inv_freq" not in name)
        tensors[name] = tensor + step.nan_to_num(posinf=0) * (torch.rand(tensor.shape, generator=generator) - 0.5)
    save_file(tensors, shutil.copytree(model, folder, dirs_exist_ok=True) / "model.safetensors")
    return folder


def in_roundings(name, folder, **options):
    """The worst prompt's error, in units of what one rounding does."""
    cases = cheapest_with_each_kind(pack(name)).values()
    model, prompts = pack(name).model, [case.prompt for case in dict.fromkeys(cases)]

    def exact(weights):
        return on_the_cpu(weights, lambda llm: scores(llm, prompts), **OPTIONS)

    wanted = exact(model)
    unit = np.mean([errors(exact(jittered(model, folder, seed)), wanted) for seed in range(2)], axis=0)
    with engine(model, dtype="bfloat16", **OPTIONS, **options) as llm:
        print(ratios := errors(scores(llm, prompts), wanted) / unit)
    return ratios.max()


@pytest.mark.parametrize("name", PACKS)
def test_the_error_is_that_of_rounding(name, tmp_path):
    assert in_roundings(name, tmp_path) < MOST


def test_coarser_weights_would_be_noticed(tmp_path):
    assert in_roundings("qwen2-vl", tmp_path, quantization="int4") > MOST
