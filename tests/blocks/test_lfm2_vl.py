"""The LFM2-VL example, whose short convolution is a plugin's own block, against transformers."""

import copy
import os
import random
import re
import runpy
import shutil
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from conformance import BACK_ENDS
from engine.support import ask, assert_same, chosen_logprobs, greedy
from gpu.pretend import PretendedGpu
from omnizoo import LLM, InputError
from omnizoo.lora.request import LoRARequest
from omnizoo.testing import check_plugin, compare_with_transformers
from omnizoo.testing.processors import load_processor

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "lfm2_vl"
THOROUGH = os.environ.get("OMNIZOO_TEST_ALL_CASES") == "1"
OPTIONS = {"dtype": "float32", "max_model_len": 512}


def noise(width, height):
    return Image.fromarray(np.random.default_rng(width).integers(0, 256, (height, width, 3), np.uint8))


def request(*sizes, question="What is this?"):
    prompt = {"prompt": f"<|startoftext|>Look at {'<image>' * len(sizes)} and say: {question}"}
    return prompt | ({"multi_modal_data": {"image": [noise(*size) for size in sizes]}} if sizes else {})


REQUESTS = [request(), request((301, 190)), request((70, 100), (33, 21))]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With the example installed as a user would install it."""
    home = tmp_path_factory.mktemp("lfm2-vl")
    source = shutil.copytree(EXAMPLE, home / "source")  # a build leaves files beside its source
    install = ["install", "-q", "--no-deps", "--no-index", "--no-build-isolation", "--target", home / "site", source]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    with chdir(home):
        runpy.run_path(str(source / "make_tiny.py"))
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(home / "site")
        yield home / "tiny-lfm2-vl"


@pytest.fixture(scope="module")
def oracle(folder):
    from transformers import Lfm2VlForConditionalGeneration

    return Lfm2VlForConditionalGeneration.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


@pytest.fixture(scope="module")
def processor(folder, oracle):
    return load_processor(folder, oracle.config)


@pytest.fixture(scope="module")
def llm(folder):
    return LLM(folder, **OPTIONS, enable_lora=True)


def inputs_for(processor, prompt, **options):
    images = prompt.get("multi_modal_data", {}).get("image")
    return processor(text=[prompt["prompt"]], images=images and [images], return_tensors="pt", **options)


def largest_error(model, processor, prompt, output):
    inputs, answer = inputs_for(processor, prompt), output.outputs[0]
    assert output.prompt_token_ids == inputs["input_ids"][0].tolist()
    tokens = torch.tensor([[*output.prompt_token_ids, *answer.token_ids]])
    logits = model(**{**inputs, "input_ids": tokens, "attention_mask": None}).logits[0, -len(answer.token_ids) - 1 : -1]
    theirs = logits.log_softmax(-1)[range(len(logits)), list(answer.token_ids)]
    return (theirs - torch.tensor(chosen_logprobs(answer))).abs().max()


def answers(llm, prompts=REQUESTS, **options):
    # Random weights could choose <image>, which transformers would take for one more row.
    return llm.generate(prompts, greedy(6, logit_bias={396: -100}), use_tqdm=False, **options)


def test_it_keeps_the_contract(folder):
    check_plugin(folder, max_model_len=512)


def test_the_kit_finds_no_difference(folder):
    chat = [{"role": "user", "content": [{"type": "image", "image": noise(150, 320)}, "What is this?"]}]
    assert "agrees in token ids" in compare_with_transformers(folder, chat, max_model_len=512)


@pytest.mark.parametrize(
    "options", [*({"kernels": name} for name in BACK_ENDS), *[{"tensor_parallel_size": 2}] * THOROUGH], ids=str
)
def test_a_chunked_batch_matches_transformers(folder, oracle, processor, options):
    with LLM(folder, **OPTIONS, **options, max_num_batched_tokens=29) as llm:
        for prompt, output in zip(REQUESTS, answers(llm), strict=True):
            assert largest_error(oracle, processor, prompt, output) < 2e-4


def test_tiles_and_thumbnails_are_the_processors(folder, processor):
    llm = LLM(folder, **OPTIONS, mm_processor_kwargs={"max_tiles": 10, "max_image_tokens": 30})
    chance = random.Random(0)
    for _ in range(1000 if THOROUGH else 30):
        prompt = request([round(2 ** chance.uniform(2, 9.5)) for _ in "wh"])
        options = {"max_tiles": chance.randint(2, 10), "max_image_tokens": chance.randint(4, 30)}
        options |= {name: chance.random() < 0.8 for name in ("do_image_splitting", "use_thumbnail")}
        try:
            output = ask(llm, prompt | {"mm_processor_kwargs": options}, greedy(1))
        except InputError:  # a view that exceeds their padding, so that they cannot stack it with another
            with pytest.raises(RuntimeError, match=r"[Ss]ize"):
                inputs_for(processor, request(prompt["multi_modal_data"]["image"][0].size, (64, 64)), **options)
        else:
            assert output.prompt_token_ids == inputs_for(processor, prompt, **options)["input_ids"][0].tolist()


def test_a_second_question_goes_on_from_the_pictures_state(llm, oracle, processor):
    first, second = (request((400, 260), question=question) for question in ("Who?", "And where is it?"))
    answers(llm, [first])
    (output,) = answers(llm, [second])
    assert output.num_cached_tokens >= 64
    assert largest_error(oracle, processor, second, output) < 2e-4


def test_adapters_share_a_step(llm, oracle, processor, tmp_path):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    config = LoraConfig(r=2, target_modules=["in_proj", "out_proj", "w1", "linear_2"], modules_to_save=["0.conv.conv"])
    adapted = get_peft_model(copy.deepcopy(oracle), config)
    for parameter in filter(lambda parameter: parameter.requires_grad, adapted.parameters()):
        parameter.requires_grad_(False).normal_(0, 0.1)
    adapted.save_pretrained(tmp_path)
    prompts, adapter = [REQUESTS[1]] * 2, LoRARequest("own", 1, str(tmp_path))
    plain, tuned = answers(llm, prompts, lora_request=[None, adapter])
    assert largest_error(oracle, processor, prompts[0], plain) < 2e-4
    assert largest_error(adapted.eval(), processor, prompts[1], tuned) < 2e-4
    assert largest_error(oracle, processor, prompts[1], tuned) > 0.1


def test_int8_stays_close(folder, oracle, processor):
    (output,) = answers(LLM(folder, **OPTIONS, quantization="int8"), REQUESTS[1:2])
    assert 1e-3 < largest_error(oracle, processor, REQUESTS[1], output) < 0.15


def test_padded_graphs_neither_read_back_nor_spoil_a_state(folder, llm, monkeypatch):
    prompts = [{"prompt_token_ids": list(range(n, 2 * n + 5))} for n in range(5)]
    params = [greedy(2 + n) for n in range(5)]
    wanted = llm.generate(prompts, params, use_tqdm=False)
    with PretendedGpu().installed(monkeypatch) as gpu:
        on_gpu = LLM(folder, **OPTIONS, max_num_seqs=6, max_num_batched_tokens=48, language_model_only=True)
        for output, expected in zip(on_gpu.generate(prompts, params, use_tqdm=False), wanted, strict=True):
            assert_same(output, expected)
    assert gpu.replayed == [8, 4, 4, 2, 1]


def test_the_page_on_extensions_quotes_the_example():
    page = (ROOT / "docs" / "plugin-extensions.md").read_text(encoding="utf-8").partition("\n## Experts")[0]
    source = " ".join(word for path in EXAMPLE.glob("omnizoo_*/*.py") for word in path.read_text("utf-8").split())
    quotes = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert quotes
    assert [quote for quote in quotes if " ".join(quote.split()) not in source] == []
