"""Compiling for real chips needs no GPU. OMNIZOO_TEST_TRITON=all takes every kernel, at every published head size."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]
SHARED_BYTES = {80: 163 * 1024, 90: 227 * 1024}
HEAD_SIZES = "64 72 80 96 112 128 256 512"
JOBS = [(90, "bfloat16", "quick", "80")]
if os.environ.get("OMNIZOO_TEST_TRITON") == "all":
    JOBS = [(capability, "bfloat16", "all", HEAD_SIZES) for capability in SHARED_BYTES]
    JOBS += [(capability, "float32", "all", "128 256 512") for capability in SHARED_BYTES]


def run_uninterpreted(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(("capability", "dtype", "extent", "sizes"), JOBS)
def test_kernels_compile_once_and_fit(capability, dtype, extent, sizes):
    done = run_uninterpreted(Path(__file__).with_name("compile_for.py"), str(capability), dtype, extent, *sizes.split())
    assert done.returncode == 0, done.stderr
    variants = [json.loads(line) for line in done.stdout.splitlines()]
    names = {variant["name"] for variant in variants}
    assert {"_attend_in_windows", "_attend_to_cache", "_scan_chunks"} <= names
    assert {"_multiply", "_multiply_one", "_multiply_part", "_multiply_pairs"} <= names
    for variant in variants:
        assert variant["shared"] <= SHARED_BYTES[capability], variant
        assert not variant["uses_tf32"], variant
        assert not variant["is_for_a_new_length"], variant
