"""Jobs from a manifest: a table that has a `file` in each row, perhaps a `prompt`, and columns that pass through."""

import csv
import itertools
import json
import os
import re
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from omnizoo.batch.inputs import is_jsonl, kind_of
from omnizoo.batch.records import Job
from omnizoo.batch.scratch import DiskDict, JobList
from omnizoo.batch.text_files import is_undecodable, open_lines, open_sheet
from omnizoo.types import InputError

_SHEETS, _WORKBOOKS = (".csv", ".tsv"), (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
_DELIMITERS = ",;\t|"
_MOST_OPENING_ROWS = 50


class _Row(NamedTuple):
    line: int
    cells: dict[str, Any]
    fault: str | None = None


class _Header(NamedTuple):
    lines_above: int
    delimiter: str
    width: int


def is_manifest(name: str) -> bool:
    path = Path(name).expanduser()
    if not path.is_file() or kind_of(path):
        return False
    if path.suffix.lower() in _WORKBOOKS:
        raise InputError(f"{name!r} is a workbook. Save its sheet as CSV.")
    if not is_jsonl(path):
        return path.suffix.lower() in _SHEETS or _find_header(path) is not None
    with closing(_json_rows(path)) as rows:
        first = next((row.cells for row in itertools.islice(rows, _MOST_OPENING_ROWS) if row.cells), {})
    return "file" in first and not ("custom_id" in first and isinstance(first.get("body"), dict))


class Manifest(JobList):
    """One or several, read once. A path is relative to its manifest."""

    def __init__(self, *names: str) -> None:
        super().__init__()
        self.columns: dict[str, None] = {}
        """Those that pass through, in their order."""
        with closing(DiskDict()) as counts:
            for path in dict.fromkeys(Path(name).expanduser().absolute() for name in names):
                for row in _json_rows(path) if is_jsonl(path) else _sheet_rows(path):
                    job = _job(row, path.parent)
                    self.columns |= dict.fromkeys(job.columns)
                    repeats = int(counts.get(job.key) or 0)
                    counts[job.key] = str(repeats + 1)
                    self.add(replace(job, repeats=repeats))


def _job(row: _Row, folder: Path) -> Job:
    columns, fault = dict(row.cells), row.fault
    name, prompt = columns.pop("file", None), columns.get("prompt")
    if not isinstance(name, str) or not (name := name.strip()):
        error: str | None = f"Line {row.line} {fault or 'names no file.'}"
        return Job(source=f"(line {row.line})", path="", columns=columns, error=error)
    path = folder / os.path.expanduser(name)
    if not os.path.exists(path):  # as Windows spells it
        path = folder / name.replace("\\", "/")
    kind = kind_of(path)
    if not isinstance(prompt, str | None):
        prompt, fault = None, "has a prompt that is not a string."
    elif re.match(r"\w\w+://", name):
        fault = fault or "names a URL. Download the file, or ask about it in a file of OpenAI requests."
    elif not os.path.isfile(path):
        fault = fault or f"names {name!r}, and there is no such file. Paths start from the manifest's folder, {folder}."
    elif not kind:
        fault = fault or f"names {name!r}, which is not an image, a PDF, a video or audio."
    prompt = (prompt or "").replace("\r\n", "\n").strip() or None
    error = fault and f"Line {row.line} {fault}"
    return Job(source=name, kind=kind, path=str(path), prompt=prompt, columns=columns, error=error)


def _heading(text: str) -> str:
    """Ours are known in any letter case, and the user's keep theirs."""
    text = text.replace("\ufeff", "").strip()
    return text.lower() if text.lower() in ("file", "prompt") else text


def _json_rows(path: Path) -> Generator[_Row, None, None]:
    with open_lines(path) as lines:
        for number, line in enumerate(lines, 1):
            if not (line := line.removeprefix("\ufeff").strip()):
                continue
            cells, fault = None, None
            with suppress(ValueError, RecursionError):
                cells = json.loads(line)
            if is_undecodable(line):
                fault = "is not Unicode text. Save the file as UTF-8."
            elif not isinstance(cells, dict):
                fault = "is not a JSON object. Write each row on one line."
            cells = cells if isinstance(cells, dict) else {}
            yield _Row(number, {_heading(key): value for key, value in cells.items()}, fault)


def _sheet_rows(path: Path) -> Iterator[_Row]:
    header = _find_header(path)
    with open_sheet(path) as file:
        if header is None:
            start = next((line.strip() for line in file if line.strip()), "")[:100]
            raise InputError(f"{path} has no column 'file', and begins {start!r}. Give the paths that heading.")
        records = _records(itertools.islice(file, header.lines_above, None), header, path)
        headings = [_heading(cell) for cell in next(records)[1]]
        if twice := [heading for heading in headings if heading and headings.count(heading) > 1]:
            raise InputError(f"{path} has two columns named {twice[0]!r}. Rename one.")
        for line, cells in records:
            if not "".join(cells).strip() or [_heading(cell) for cell in cells] == headings:  # as in joined files
                continue
            pairs = enumerate(itertools.zip_longest(headings, cells[: len(headings)], fillvalue=""), 1)
            named = {heading or f"column {number}": cell for number, (heading, cell) in pairs if heading or cell}
            fault = f"has more cells than there are headings. Put text that holds {header.delimiter!r} in quotes."
            yield _Row(line, named, fault if "".join(cells[len(headings) :]).strip() else None)


def _records(lines: Iterable[str], header: _Header, path: Path) -> Iterator[tuple[int, list[str]]]:
    """With the line that each starts on. Unless reading is strict, a stray quote swallows the rows after it."""
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    line = header.lines_above + 1
    try:
        for cells in reader:
            yield line, cells
            line = header.lines_above + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"Line {line} of {path} is not valid CSV ({error}). Check its quotation marks.") from None


def _find_header(path: Path) -> _Header | None:
    """The first row that has `file`, split at the delimiter that gives it the most cells."""
    found = []
    with open_sheet(path) as file:
        for delimiter in _DELIMITERS:
            file.seek(0)
            reader, lines_above = csv.reader(file, delimiter=delimiter, skipinitialspace=True), 0
            with suppress(csv.Error):
                for cells in itertools.islice(reader, _MOST_OPENING_ROWS):
                    if "file" in map(_heading, cells):
                        found.append(_Header(lines_above, delimiter, len(cells)))
                        break
                    lines_above = reader.line_num
    return min(found, key=lambda header: (header.lines_above, -header.width), default=None)
