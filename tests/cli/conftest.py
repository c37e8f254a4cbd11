import io
from types import SimpleNamespace

import pytest

from omnizoo.cli import main


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs `omnizoo` in this process, which spares each test the import of torch."""

    def run(*words, stdin=b""):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        capsys.readouterr()
        try:
            status = main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
        stdout, stderr = capsys.readouterr()
        return SimpleNamespace(status=status, stdout=stdout, stderr=stderr)

    return run
