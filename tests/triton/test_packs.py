"""Whole models on the Triton back end. OMNIZOO_TEST_TRITON=all takes every case of every tiny pack."""

import os

import pytest

from conformance import ROOT, pack

CASES = {"qwen2-vl": ["one-image"]}
if os.environ.get("OMNIZOO_TEST_TRITON") == "all":
    CASES = {path.parent.name: list(pack(path.parent.name).cases) for path in sorted(ROOT.glob("*/tensors.json"))}


@pytest.mark.parametrize("name", CASES)
def test_the_authors_answers(name):
    llm = pack(name).llm(kernels="triton", max_num_batched_tokens=512)
    assert llm.kernels == "triton"
    for case in (pack(name).cases[case_name] for case_name in CASES[name]):
        case.check(case.run(llm))
