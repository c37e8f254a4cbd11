"""Text files, as editors and spreadsheets save them."""

import codecs
import json
import re
from pathlib import Path
from typing import TextIO


def encoding_of(path: Path) -> str:
    """UTF-8, UTF-16 or UTF-32, with a byte order mark or without."""
    with path.open("rb") as file:
        return json.detect_encoding(file.read(4))


def open_lines(path: Path) -> TextIO:
    """Bytes that cannot be decoded become U+DC80 to U+DCFF, so that they spoil only their own line."""
    return path.open(encoding=encoding_of(path), errors=_MARK)


def open_sheet(path: Path) -> TextIO:
    """Excel's plain "CSV" is Windows-1252. A file with any UTF-8 in it is not that, whatever stray bytes it has."""
    encoding = encoding_of(path)
    if encoding == "utf-8":
        with open_lines(path) as lines:
            if not any(_DECODED.search(line) for line in lines):
                encoding = "cp1252"
    return path.open(encoding=encoding, errors=_MARK, newline="")


def is_undecodable(line: str) -> bool:
    try:
        line.encode()
    except UnicodeEncodeError:
        return True
    return False


def _mark(error: UnicodeError) -> tuple[str, int]:
    """Python's own surrogateescape gives up on half a character of UTF-16."""
    assert isinstance(error, UnicodeDecodeError)
    return "".join(chr(0xDC80 | byte) for byte in error.object[error.start : error.end]), error.end


_DECODED = re.compile("[^\x00-\x7f\udc80-\udcff]")
_MARK = "omnizoo.mark"
codecs.register_error(_MARK, _mark)
