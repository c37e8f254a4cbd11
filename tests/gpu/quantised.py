"""Whole quantised models. Those that the real tools wrote are other people's files, so their tests may be skipped."""

import json

import pytest

from checkpoint.quantisers import awq, compressed, fp8, gptq, write_pair
from conformance import PUBLISHED, Case, pack
from engine.support import greedy
from gpu.bfloat16 import OPTIONS, errors, scores
from gpu.support import assert_all_same, engine, on_the_cpu

ROOT = PUBLISHED.parent / "quantised"
NAMES = sorted(path.parent.name for path in ROOT.glob("*/cases.json"))
WRITTEN = {
    "gptq": ("qwen3.5-moe", gptq(desc_act=True, sym=False)),
    "fp8": ("qwen3.5-moe", fp8()),
    "awq": ("qwen2-vl", awq()),
    "compressed": ("qwen2-vl", compressed(8, size=None)),
}


def check_cases(name, **options):
    folder = ROOT / name / "model"
    model = next((path for path in folder.glob("*.gguf") if not path.name.startswith("mmproj")), folder)
    cases = [Case(None, fields) for fields in json.loads((ROOT / name / "cases.json").read_text())]
    with engine(model, max_num_seqs=2, **options) as llm:
        for case in cases:
            case.check(case.run(llm))


def check_against_twin(family, folder, quantiser):
    """A shrinking batch, against the CPU on the float32 weights that the quantised ones stand for."""
    quantised, twin = write_pair(pack(family), folder, quantiser)
    prompts, params = [{"prompt_token_ids": list(range(n, 2 * n + 5))} for n in range(3)], [*map(greedy, (2, 3, 4))]
    small = {"max_num_seqs": 4, "limit_mm_per_prompt": {"image": 0, "video": 0}}
    wanted = on_the_cpu(twin, lambda llm: llm.generate(prompts, params, use_tqdm=False), **small)
    with engine(quantised, **small) as llm:
        assert_all_same(llm.generate(prompts, params, use_tqdm=False), wanted)


@pytest.mark.parametrize("name", NAMES)
def test_what_the_real_tools_wrote(name):
    check_cases(name)


@pytest.mark.parametrize(("family", "quantiser"), WRITTEN.values(), ids=[f"{f}-{n}" for n, (f, _) in WRITTEN.items()])
def test_each_format_equals_its_float32_twin(family, quantiser, tmp_path):
    check_against_twin(family, tmp_path, quantiser)


@pytest.mark.parametrize("quantization", ["int8", "int4"])
@pytest.mark.parametrize("name", ["qwen2-vl", "qwen3.5-moe"])
def test_rounding_at_load_errs_about_as_much_as_on_the_cpu(name, quantization):
    """Inputs are rounded too, so the two do not agree closely. Bfloat16 rounds more finely than either format."""
    model, prompts = pack(name).model, [pack(name).cases[case].prompt for case in ("one-image", "text-only")]
    wanted, rounded = (
        on_the_cpu(model, lambda llm: scores(llm, prompts), quantization=own, **OPTIONS) for own in (None, quantization)
    )
    with engine(model, quantization=quantization, dtype="bfloat16", **OPTIONS) as llm:
        print(ratios := errors(scores(llm, prompts), wanted) / errors(rounded, wanted))
    assert ratios.min() > 0.5 and ratios.max() < 2
