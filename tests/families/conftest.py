import pytest

from conformance import ROOT, pack

TINY_PACKS = sorted(path.parent.name for path in ROOT.glob("*/cases.json") if (path.parent / "tensors.json").exists())


@pytest.fixture(scope="module", params=TINY_PACKS)
def family(request):
    return pack(request.param)


@pytest.fixture(scope="module")
def llm(family):
    return family.llm(enable_lora=True, max_num_batched_tokens=512)
