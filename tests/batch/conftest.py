import shutil
from types import SimpleNamespace

import pytest

from conformance import MEDIA, pack
from omnizoo.cli import main


@pytest.fixture(scope="session")
def words():
    """The start of a command line that gives short, repeatable answers."""
    greedy = ["--temperature", "0", "--max-tokens", "4", "--repetition-penalty", "1"]
    return ["batch", str(pack("qwen2-vl").model), *greedy]


@pytest.fixture
def batch(words, capsys, tmp_path, monkeypatch):
    """Runs `omnizoo batch` in this process, in a folder of its own."""
    monkeypatch.chdir(tmp_path)

    def run(*more):
        capsys.readouterr()
        return SimpleNamespace(status=main([*words, *map(str, more)]), stderr=capsys.readouterr().err)

    return run


@pytest.fixture
def scans(tmp_path):
    folder = tmp_path / "scans"
    folder.mkdir()
    for name in ("a.png", "=1+1.png", "two\nlines é.png"):
        shutil.copy(MEDIA / "tiny.png", folder / name)
    return folder
