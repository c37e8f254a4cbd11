import json
from pathlib import Path

import pytest

PACKS = Path(__file__).parent.parent / "conformance"
QUICK = ["--load-format=dummy", "--repeats=1", "--new-tokens=3", "--batch-size=2", "--image-size=56", "--seconds=2"]


@pytest.mark.parametrize(("pack", "kinds"), [("qwen2-vl", {"image", "video"}), ("qwen2-audio", {"audio"})])
def test_it_measures_each_kind_that_the_family_takes(command, pack, kinds):
    done = command("bench", PACKS / pack / "files", *QUICK, "--json")
    assert done.status == 0, done.stderr
    report = json.loads(done.stdout)
    text = report["inputs"].pop("text")
    assert set(report["inputs"]) == kinds
    for figures in report["inputs"].values():
        assert figures["prompt_tokens"] > text["prompt_tokens"]
        assert min(figures.values()) > 0
    assert report["peak_bytes"] > 50 << 20


def test_engine_flags_apply(command):
    done = command("bench", PACKS / "qwen2-vl" / "files", *QUICK, "--language-model-only", "--kernels", "reference")
    assert "\ntext " in done.stdout and "\nimage " not in done.stdout
    assert "reference kernels" in done.stdout


def test_a_decode_rate_needs_two_tokens(command):
    done = command("bench", "anything", "--new-tokens", 1)
    assert (done.status, done.stderr) == (1, "error: --new-tokens must be at least 2.\n")
