"""Whole quantised models. Those that the real tools wrote are other people's files, so their tests may be skipped."""

import json

from checkpoint.quantisers import write_pair
from conformance import PUBLISHED, Case, pack
from engine.support import assert_same, greedy
from omnizoo import LLM

ROOT = PUBLISHED.parent / "quantised"
NAMES = sorted(path.parent.name for path in ROOT.glob("*/cases.json"))


def check_cases(name, **options):
    folder = ROOT / name / "model"
    model = next((path for path in folder.glob("*.gguf") if not path.name.startswith("mmproj")), folder)
    cases = [Case(None, fields) for fields in json.loads((ROOT / name / "cases.json").read_text())]
    with LLM(str(model), dtype="float32", max_model_len=256, max_num_seqs=2, **options) as llm:
        assert llm.kernels == "triton"
        for case in cases:
            case.check(case.run(llm))


def check_against_twin(family, folder, quantiser, **options):
    """A shrinking batch, against the CPU on the float32 weights that the quantised ones stand for."""
    quantised, twin = write_pair(pack(family), folder, quantiser)
    prompts, params = [{"prompt_token_ids": list(range(n, 2 * n + 5))} for n in range(3)], [*map(greedy, (2, 3, 4))]
    small = {"max_model_len": 256, "max_num_seqs": 4, "limit_mm_per_prompt": {"image": 0, "video": 0}}
    with pack(family).llm(twin, device="cpu", **small) as llm:
        wanted = llm.generate(prompts, params, use_tqdm=False)
    with pack(family).llm(quantised, **small, **options) as llm:
        assert llm.kernels == "triton"
        for got, expected in zip(llm.generate(prompts, params, use_tqdm=False), wanted, strict=True):
            assert_same(got, expected)
