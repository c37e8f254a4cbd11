"""Tiny checkpoints that the real tools quantised. They are other people's files, so their tests skip without them."""

import json

import pytest

from conformance import PUBLISHED, Case
from omnizoo import LLM

ROOT = PUBLISHED.parent / "quantised"
NAMES = sorted(path.parent.name for path in ROOT.glob("*/cases.json"))

every_checkpoint = pytest.mark.parametrize("name", NAMES)


def check_cases(name, only=None, **options):
    folder = ROOT / name / "model"
    model = next((path for path in folder.glob("*.gguf") if not path.name.startswith("mmproj")), folder)
    cases = [Case(None, fields) for fields in json.loads((ROOT / name / "cases.json").read_text())]
    with LLM(str(model), dtype="float32", max_model_len=256, max_num_seqs=2, **options) as llm:
        assert llm.kernels == "triton"
        for case in cases if only is None else [next(case for case in cases if case.name == only)]:
            case.check(case.run(llm))
