"""Rows as JSONL or CSV: writing them, and reading them back after a crash, an editor or a spreadsheet."""

import csv
import io
import itertools
import json
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from omnizoo.batch.records import FINGERPRINT, is_incomplete
from omnizoo.batch.text_files import open_lines, open_sheet
from omnizoo.types import InputError

_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NEGATIVE_NUMBER = re.compile(r"-\d[\d.,]*([eE][-+]?\d+)?")
_LONGEST_CELL = 2**31 - 1


class SavedRow(NamedTuple):
    fingerprint: re.Match[str] | None
    """None in a row that the user added."""
    failed: bool
    incomplete: bool
    text: str
    """As this format would write it."""


def format_for(path: Path, columns: Sequence[str], passed: Collection[str]) -> "Csv | Jsonl":
    match path.suffix.lower():
        case ".csv":
            return Csv(columns, passed)
        case ".jsonl":
            return Jsonl()
    raise InputError(
        f"The output's name must end in .jsonl or .csv, and {path.name!r} does not. A folder needs --format md."
    )


class Jsonl:
    def header(self) -> str:
        return ""

    def line(self, row: dict[str, Any]) -> str:
        # Some readers end a line at these three, which JSON leaves as they are.
        text = json.dumps(row, ensure_ascii=False)
        return re.sub("[\x85\u2028\u2029]", lambda found: f"\\u{ord(found[0]):04x}", text) + "\n"

    def read(self, path: Path) -> Iterator[SavedRow]:
        """All but a torn last row."""
        with open_lines(path) as lines:
            for number, line in enumerate(lines, 1):
                if not line.strip():
                    continue
                try:
                    row = json.loads(line)
                    fingerprint = FINGERPRINT.fullmatch(row["fingerprint"])
                except (ValueError, LookupError, TypeError):
                    if line.endswith("\n"):
                        raise InputError(f"Line {number} of {path} is not a result. Mend it or delete it.") from None
                else:
                    incomplete = is_incomplete(str(row.get("warnings")))
                    yield SavedRow(fingerprint, bool(row.get("error")), incomplete, line.strip() + "\n")


class Csv:
    def __init__(self, columns: Sequence[str], passed: Collection[str]) -> None:
        """`passed` are a manifest's, whose numbers came as text."""
        self._passed = passed
        self._ours = self._headings = [_as_text(name) for name in columns]
        self._delimiter = ","

    def header(self) -> str:
        return "\ufeff" + self._join(self._headings)  # without the mark, Excel takes UTF-8 for another encoding

    def line(self, row: dict[str, Any]) -> str:
        cells = {_as_text(name): _cell(value, name in self._passed) for name, value in row.items()}
        cells["warnings"] = _cell("\n".join(row["warnings"]))
        return self._join([cells.get(heading, "") for heading in self._headings])

    def read(self, path: Path) -> Iterator[SavedRow]:
        """All but a torn last row. From then on, `header` and `line` fit what was found in the file."""
        csv.field_size_limit(_LONGEST_CELL)
        found = self._find_headings(path)
        # The user's columns stay, in the user's order, but for the fingerprint.
        order = sorted(range(len(found)), key=lambda index: found[index] == "fingerprint")
        self._headings = [found[index] for index in order]
        guarded = [index for index, heading in enumerate(found) if heading in self._ours]
        with open_sheet(path) as file:
            records = itertools.islice(csv.reader(file, delimiter=self._delimiter), 1, None)
            for cells, following in itertools.pairwise(itertools.chain(records, [None])):
                assert cells is not None
                named = dict(zip(found, cells, strict=False))
                fingerprint = FINGERPRINT.fullmatch(named.get("fingerprint", "").strip())
                # Only whole rows of a spreadsheet's have every cell, the last of them empty, and a line's end.
                if following is None and not fingerprint and (len(cells) < len(found) or not _ends_line(path)):
                    return
                if any(cells):
                    padded = cells + [""] * (len(found) - len(cells))
                    for index in guarded if fingerprint else ():  # a spreadsheet may have dropped our apostrophes
                        padded[index] = _cell(padded[index], may_be_number=True)
                    text = self._join([*(padded[index] for index in order), *cells[len(found) :]])
                    failed, warnings = bool(named.get("error", "").strip()), named.get("warnings", "")
                    yield SavedRow(fingerprint, failed, is_incomplete(warnings), text)

    def _find_headings(self, path: Path) -> list[str]:
        missing = self._ours
        for delimiter in ",;\t":
            with open_sheet(path) as file:
                found = [_as_text(name) for name in next(csv.reader(file, delimiter=delimiter), [])]
            missing = min(missing, [name for name in self._ours if name not in found], key=len)
            if not missing:
                self._delimiter = delimiter
                return found
        raise InputError(f"The first row of {path} lacks the column {missing[0]!r}. Put it back, or name a new output.")

    def _join(self, cells: Sequence[str]) -> str:
        text = io.StringIO()
        # A spreadsheet that splits at semicolons would find the start of a cell in the middle of a bare one.
        quoting = csv.QUOTE_ALL if any(";" in cell or "\t" in cell for cell in cells) else csv.QUOTE_MINIMAL
        csv.writer(text, delimiter=self._delimiter, quoting=quoting).writerow(cells)  # type: ignore[arg-type]
        return text.getvalue()


def _cell(value: Any, may_be_number: bool = False) -> str:
    if isinstance(value, str):
        return value if may_be_number and _NEGATIVE_NUMBER.fullmatch(value) else _as_text(value)
    return "" if value is None else json.dumps(value, ensure_ascii=False)


def _as_text(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) else text


def _ends_line(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 2))
        return file.read().rstrip(b"\0").endswith((b"\n", b"\r"))
