"""What `omnizoo plugin new` writes today, and what it wrote when contract 1.0 was frozen."""

import hashlib
import os
import shutil
import subprocess
import sys
import tomllib
from glob import glob
from pathlib import Path

import pytest

from omnizoo.cli import main

ROOT = Path(__file__).parents[2]
FROZEN = Path(__file__).with_name("omnizoo-frozen")
FROZEN_SHA256 = "4df14d3533904ccb5b9782bf42d4812f7279b17617a83084842bba88e8a37471"
ODD_NAMES = ["my-model", "My_Model", "3d", "class", "x" * 40]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def python(*words, **variables):
    result = subprocess.run([sys.executable, *words], env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_a_new_plugin_and_the_frozen_one_install_are_listed_and_pass_their_tests(tmp_path, monkeypatch, capsys):
    assert main(["plugin", "new", "3D-model"]) == 0
    shutil.copytree(FROZEN, FROZEN.name)  # pip builds in place
    folders, site = ["./omnizoo-3D-model", "./omnizoo-frozen"], str(tmp_path / "site")
    python("-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index", "--target", site, *folders)

    monkeypatch.syspath_prepend(site)
    assert main(["plugins"]) == 0
    listing = capsys.readouterr().out
    for name, folder in zip(["3D-model", "frozen"], folders, strict=True):
        assert f"{name} (omnizoo-{name} 0.1.0)\n  {name}\n" in listing
        summary = python("-m", "pytest", "-q", folder, PYTHONPATH=site, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
        assert "5 passed" in summary


def test_the_frozen_plugin_is_unedited():
    digest = hashlib.sha256()
    for name in sorted(path.relative_to(FROZEN).as_posix() for path in FROZEN.rglob("*") if path.is_file()):
        if "cache" not in name:
            digest.update(f"{name}\0{(FROZEN / name).read_text(encoding='utf-8')}\0".encode())
    assert digest.hexdigest() == FROZEN_SHA256, "It stands for released plugins: restore it, and mend the core instead."


def test_odd_names_give_valid_and_tidy_plugins():
    for name in ODD_NAMES:
        assert main(["plugin", "new", name]) == 0
        folder = Path(f"omnizoo-{name}")
        project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        package = project["entry-points"]["omnizoo"][name]
        assert project["name"] == folder.name
        assert package.isidentifier() and (folder / package / "__init__.py").is_file()
    python("-m", "ruff", "check", "--no-cache")
    python("-m", "ruff", "format", "--no-cache", "--check")


@pytest.mark.parametrize("name", ["", "my model", "../up", "a.b", "a-", "_a", "é", "a\n", "x" * 41, "omnizoo-a"])
def test_an_unusable_name_is_refused_with_a_remedy(name, capsys):
    assert main(["plugin", "new", name]) == 1
    assert ("plugin new a" if name == "omnizoo-a" else "as in my-model") in capsys.readouterr().err
    assert os.listdir() == []


@pytest.mark.parametrize("occupy", [Path.mkdir, Path.touch, lambda path: path.symlink_to("nowhere")])
def test_nothing_is_overwritten(occupy, capsys):
    occupy(Path("omnizoo-taken"))
    assert main(["plugin", "new", "taken"]) == 1
    assert "omnizoo-taken exists already" in capsys.readouterr().err
    assert list(Path().rglob("*")) == [Path("omnizoo-taken")]


def test_taking_an_installed_plugins_name_is_pointed_out(capsys):
    assert main(["plugin", "new", "qwen2-vl"]) == 0
    assert "would replace it" in capsys.readouterr().err


def test_every_template_is_package_data():
    # setuptools matches with glob, which unlike pathlib passes over dot files.
    package = ROOT / "core" / "omnizoo"
    patterns = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-data"]["omnizoo"]
    shipped = {package / name for pattern in patterns for name in glob(pattern, root_dir=package, recursive=True)}
    templates = set((package / "cli" / "templates").rglob("*"))
    assert templates and templates <= shipped
