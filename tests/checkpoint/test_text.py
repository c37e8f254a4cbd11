import pytest

from omnizoo import CheckpointError
from omnizoo.checkpoint import Files

TEMPLATE = "Grüß dich,\n{{ name }}"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_text_reads_alike_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "a.jinja").write_text(TEMPLATE, encoding=encoding, newline="\r\n")
    assert Files("model", tmp_path).text("a.jinja") == TEMPLATE


def test_a_code_page_is_not_guessed(tmp_path):
    (tmp_path / "a.jinja").write_text(TEMPLATE, encoding="cp1252")
    with pytest.raises(CheckpointError, match=r"a\.jinja of model is not UTF-8"):
        Files("model", tmp_path).text("a.jinja")
