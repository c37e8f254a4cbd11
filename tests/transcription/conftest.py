import pytest

from engine.tiny_whisper import write_whisper
from omnizoo import LLM


@pytest.fixture(scope="package")
def checkpoint(tmp_path_factory):
    """Its window lasts 2 s."""
    folder = tmp_path_factory.mktemp("whisper")
    return folder, write_whisper(folder, seconds=2)


@pytest.fixture(scope="package")
def llm(checkpoint):
    with LLM(str(checkpoint[0]), dtype="float32") as llm:
        yield llm
