import os

import pytest

from conformance import ROOT, pack

TINY_PACKS = sorted(path.parent.name for path in ROOT.glob("*/cases.json") if (path.parent / "tensors.json").exists())
THOROUGH = os.environ.get("OMNIZOO_TEST_ALL_CASES") == "1"
# Each block and encoder of these is also in qwen3.5-moe, qwen3-vl, minicpm-v-4.6 or glm-4.1v.
RECOMBINED = () if THOROUGH else ("qwen3.5", "qwen3-vl-moe", "glm-ocr")
# Their plugin's own tests run these with adapters and sessions, and gemma4-e stands for them here.
RECOMBINED += () if THOROUGH else ("gemma3", "gemma4-moe")


@pytest.fixture(scope="module", params=[name for name in TINY_PACKS if name not in RECOMBINED])
def family(request):
    return pack(request.param)


@pytest.fixture(scope="module")
def llm(family):
    return family.llm(enable_lora=True, max_num_batched_tokens=512)
