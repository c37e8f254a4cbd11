"""The Makefile, run on a skeleton of the project whose Python only records its arguments, and the lint settings."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
INSTALL_INPUTS = [
    "pyproject.toml",
    "setup.py",
    "constraints.txt",
    "plugins/toy/pyproject.toml",
    "core/omnizoo/kernels/cpu/csrc/tile.h",
]


@pytest.fixture
def make(tmp_path):
    shutil.copy(ROOT / "Makefile", tmp_path)
    for name in [*INSTALL_INPUTS, ".venv/bin/pip", ".venv/.installed"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (1000, 1000))
    python = tmp_path / ".venv/bin/python"
    python.write_text(
        f"#!/bin/sh\nexec '{sys.executable}' -c 'import json, sys; print(json.dumps(sys.argv[1:]))' \"$@\" >>calls\n"
    )
    python.chmod(0o755)

    def run(*words):
        (tmp_path / "calls").write_text("")
        subprocess.run(["make", *words], cwd=tmp_path, env={"PATH": os.environ["PATH"]}, check=True)
        return [json.loads(line) for line in (tmp_path / "calls").read_text().splitlines()]

    return run


@pytest.mark.parametrize(
    "text", ["""it's "$5" $(shell touch made) $$HOME `touch made`""", "a  b, #c; %d: \\n (é", "-x", "two\nlines"]
)
def test_the_demo_passes_on_image_and_prompt_as_typed(make, tmp_path, text):
    [words] = make("demo", f"IMAGE={text}", f"PROMPT={text}")
    assert f"--image={text}" in words and f"--prompt={text}" in words
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("changed", INSTALL_INPUTS)
def test_a_change_to_what_is_built_installs_again_once(make, tmp_path, changed):
    assert make("install") == []
    os.utime(tmp_path / changed, (2000, 2000))
    install, _bytecode, test = make("test")
    assert install[:3] == ["-m", "pip", "install"] and "./plugins/toy/" in install
    assert test[:2] == ["-m", "pytest"]
    assert make("install") == []


def test_the_import_contracts_cover_every_plugin():
    packages = {path.parent.name for path in ROOT.glob("plugins/*/omnizoo_*/__init__.py")}
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
    _, public_only, independent = settings["contracts"]
    assert set(settings["root_packages"]) == packages | {"omnizoo"}
    assert set(public_only["source_modules"]) == set(independent["layers"][0].split(" | ")) == packages
