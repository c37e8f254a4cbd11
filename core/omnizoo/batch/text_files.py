"""Text files, as editors and spreadsheets save them."""

import codecs
import json
import re
from pathlib import Path
from typing import TextIO

_MARK = "omnizoo.mark"
_STRAY = re.compile("[\udc80-\udcff]")
# U+07C0 to U+07FF prove nothing: they are also a German sharp s before a quotation mark, in Windows-1252.
_DECODED = re.compile("[^\x00-\x7f\u07c0-\u07ff\udc80-\udcff]")


def encoding_of(path: Path) -> str:
    """UTF-8, UTF-16 or UTF-32, with a byte order mark or without."""
    with path.open("rb") as file:
        return json.detect_encoding(file.read(4))


def open_lines(path: Path) -> TextIO:
    """Bytes that cannot be decoded become U+DC80 to U+DCFF, so that they spoil only their own line."""
    return path.open(encoding=encoding_of(path), errors=_MARK)


def open_sheet(path: Path) -> TextIO:
    """Excel's plain "CSV" is Windows-1252, some of which passes for UTF-8, so the majority of characters decides.

    charset-normalizer cannot do this: for one stray byte it reads all of a UTF-8 file in some code page.
    """
    encoding = encoding_of(path)
    if encoding == "utf-8":
        with open_lines(path) as lines:
            if sum(len(_STRAY.findall(line)) - len(_DECODED.findall(line)) for line in lines) > 0:
                encoding = "cp1252"
    return path.open(encoding=encoding, errors=_MARK, newline="")


def is_undecodable(line: str) -> bool:
    return _STRAY.search(line) is not None


def _mark(error: UnicodeError) -> tuple[str, int]:
    """Python's own surrogateescape gives up on half a character of UTF-16."""
    assert isinstance(error, UnicodeDecodeError)
    return "".join(chr(0xDC80 | byte) for byte in error.object[error.start : error.end]), error.end


codecs.register_error(_MARK, _mark)
