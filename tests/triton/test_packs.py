"""Whole models on the Triton back end. OMNIZOO_TEST_TRITON=all takes every case of every tiny pack."""

import os

import pytest

from conformance import ROOT, pack
from engine.support import assert_same, greedy
from engine.tiny_whisper import TASK, hearing, sound, write_whisper
from gpu.quantised import NAMES, check_cases
from omnizoo import LLM

CASES, QUANTISED = {"qwen2-vl": ["one-image"]}, []
if os.environ.get("OMNIZOO_TEST_TRITON") == "all":
    CASES = {path.parent.name: list(pack(path.parent.name).cases) for path in sorted(ROOT.glob("*/tensors.json"))}
    QUANTISED = NAMES


@pytest.mark.parametrize("name", CASES)
def test_the_authors_answers(name):
    llm = pack(name).llm(kernels="triton", max_num_batched_tokens=512)
    assert llm.kernels == "triton"
    for case in (pack(name).cases[case_name] for case_name in CASES[name]):
        case.check(case.run(llm))


@pytest.mark.parametrize("name", QUANTISED)
def test_what_the_real_tools_quantised(name):
    check_cases(name, kernels="triton")


def test_cross_attention_in_the_fused_step(tmp_path):
    """One prompt has more tokens than its sound has rows."""
    write_whisper(tmp_path, seconds=1, decoder_layers=1)
    prompts, outputs = [hearing(sound(0)), hearing(sound(1), TASK + "a word " * 8)], {}
    for kernels in ("reference", "triton"):
        with LLM(str(tmp_path), kernels=kernels, dtype="float32") as llm:
            outputs[kernels] = llm.generate(prompts, greedy(3), use_tqdm=False)
    for got, wanted in zip(outputs["triton"], outputs["reference"], strict=True):
        assert_same(got, wanted)
