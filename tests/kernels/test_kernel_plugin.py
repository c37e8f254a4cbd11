"""The example back end, installed as a user would install it."""

import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest

from checkpoint.quantisers import awq, write_pair
from conformance import pack
from omnizoo import InputError

EXAMPLE = Path(__file__).parents[2] / "examples" / "kernel_plugin"
QWEN = pack("qwen2-vl")


def test_the_installed_back_end_gives_the_authors_outputs(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="addmm"):
        QWEN.llm(kernels="addmm")
    source = shutil.copytree(EXAMPLE, tmp_path / "source")  # a build leaves files beside its source
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--no-cache-dir", "--target", tmp_path / "site", source], check=True)
    monkeypatch.syspath_prepend(tmp_path / "site")
    llm = QWEN.llm(kernels="addmm")
    kernels = sys.modules.pop("omnizoo_addmm").AddmmKernels
    with patch.object(kernels, "linear", autospec=True, side_effect=kernels.linear) as linear:
        for name in ("one-image", "lora"):
            QWEN.cases[name].check(QWEN.cases[name].run(llm))
    assert linear.called
    # It knows only the matrices that `pack` makes, so it is given a checkpoint's quantised weights widened.
    answers = []
    for folder in write_pair(QWEN, tmp_path, awq()):
        with QWEN.llm(folder, kernels="addmm") as own:
            answers.append(QWEN.cases["one-image"].run(own).outputs[0].cumulative_logprob)
    assert answers[0] == pytest.approx(answers[1], abs=1e-3)
