"""The Makefile, run on a skeleton of the project whose Python only records its arguments, and the lint settings."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from itertools import pairwise
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
REQUIREMENTS = ["pyproject.toml", "constraints.txt", "plugins/plain/pyproject.toml", "plugins/toy/pyproject.toml"]
KERNEL_SOURCES = ["setup.py", "core/omnizoo/kernels/cpu/csrc/tile.h"]
STEPS = [".venv/.build-tools", ".venv/.kernels", ".venv/.runnable", ".venv/.installed"]
EXTRAS = '[project.optional-dependencies]\na = ["x>=1"]\nb-c = [\n    "y==2",\n]\n\n[tool.setuptools]\npackages = []\n'


@pytest.fixture
def make(tmp_path):
    shutil.copy(ROOT / "Makefile", tmp_path)
    for name in [*REQUIREMENTS, *KERNEL_SOURCES, *STEPS]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(EXTRAS if "toy" in name else "")
        os.utime(tmp_path / name, (1000, 1000))
    (tmp_path / ".venv/bin").mkdir()
    python = tmp_path / ".venv/bin/python"
    python.write_text(
        f"#!/bin/sh\nexec '{sys.executable}' -Sc 'import json, sys; print(json.dumps(sys.argv[1:]))' \"$@\" >>calls\n"
    )
    python.chmod(0o755)

    def run(*words, **environment):
        (tmp_path / "calls").write_text("")
        subprocess.run(["make", *words], cwd=tmp_path, env={"PATH": os.environ["PATH"], **environment}, check=True)
        return [json.loads(line) for line in (tmp_path / "calls").read_text().splitlines()]

    return run


@pytest.mark.parametrize(
    "text", ["""it's "$5" $(shell touch made) $$HOME `touch made`""", "a  b, #c; %d: \\n (é", "-x", "two\nlines"]
)
def test_the_demo_passes_on_image_and_prompt_as_typed(make, tmp_path, text):
    [words] = make("demo", f"IMAGE={text}", f"PROMPT={text}")
    assert f"--image={text}" in words and f"--prompt={text}" in words
    assert not (tmp_path / "made").exists()


def projects(words):
    assert words[:3] == ["-m", "pip", "install"]
    return [project for flag, project in pairwise(words) if flag == "-e"]


@pytest.mark.parametrize("changed", REQUIREMENTS + KERNEL_SOURCES)
def test_a_change_to_what_is_built_repeats_its_step_once(make, tmp_path, changed):
    assert make("install") == []
    os.utime(tmp_path / changed, (2000, 2000))
    step, test = make("test")
    assert ("pip" if changed in REQUIREMENTS else "build_ext") in step
    assert test[:2] == ["-m", "pytest"]
    assert make("install") == [] and len(make("demo", "IMAGE=a.png")) == 1


def test_the_demo_installs_what_running_needs_and_the_tests_add_the_rest(make, tmp_path):
    for name in STEPS[1:]:
        (tmp_path / name).unlink()
    *steps, _chat = make("demo", "IMAGE=a.png")
    install, build = sorted(steps)
    assert projects(install) == [".[serve]", "./plugins/plain", "./plugins/toy"] and "build_ext" in build
    install, _test = make("test")
    assert projects(install) == [".[dev]", "./plugins/plain", "./plugins/toy[a,b-c]"]


def test_bytecode_is_written_beforehand_where_python_will_not(make, tmp_path):
    (tmp_path / STEPS[-1]).unlink()
    assert [words[1] for words in make("install", PYTHONDONTWRITEBYTECODE="1")] == ["pip", "compileall"]


def test_the_import_contracts_cover_every_plugin():
    packages = {path.parent.name for path in ROOT.glob("plugins/*/omnizoo_*/__init__.py")}
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
    _, public_only, independent = settings["contracts"]
    assert set(settings["root_packages"]) == packages | {"omnizoo"}
    assert set(public_only["source_modules"]) == set(independent["layers"][0].split(" | ")) == packages
