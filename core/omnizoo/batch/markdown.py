"""A folder with a Markdown file for each document. They are made from an ordinary job's rows, which it keeps too."""

import hashlib
import itertools
import json
import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import IO, Any

from omnizoo.batch.columns import Columns
from omnizoo.batch.output import Output
from omnizoo.batch.records import Job, Result
from omnizoo.batch.scratch import DiskDict
from omnizoo.types import InputError

_STORE = ".omnizoo"


@dataclass
class _Document:
    key: str
    source: str
    pages: list[str] = field(default_factory=list)
    """Their jobs' keys."""
    num_left: int = 0
    name: str = ""
    """Of its file, below the folder."""


class MarkdownFolder(Output):
    """A file is written once each of its pages has a row. One that this job did not write is never replaced."""

    where_errors_are = f"Missing pages are marked in their files, and {_STORE}/pages.jsonl has every error"
    where_cuts_are = "they are marked in their files"

    def __init__(self, folder: Path, columns: Columns, settings: dict[str, Any]) -> None:
        if folder.is_file() or (folder.suffix.lower() in (".md", ".csv", ".jsonl") and not folder.is_dir()):
            raise InputError(f"--format md writes a file for each document. Name a folder, not {str(folder)!r}.")
        super().__init__(folder / _STORE / "pages.jsonl", columns, settings)
        self._folder, self._ledger = folder, folder / _STORE / "files.jsonl"
        self._documents: dict[str, _Document] = {}
        self._waiting: dict[str, _Document] = {}
        """By the key of each page that is left."""
        self._written: dict[str, list[str]] = defaultdict(list)
        """The hashes of what this job has put under each name, in order."""

    def plan(self, jobs: Iterable[Job], *, retry_failed: bool, redo_changed: bool) -> None:
        super().plan(jobs, retry_failed=retry_failed, redo_changed=redo_changed)
        for job in jobs:
            key = replace(job, page=None).key
            self._documents.setdefault(key, _Document(key, job.source)).pages.append(job.key)
        for job in self.remaining(jobs):
            self._waiting[job.key] = document = self._documents[replace(job, page=None).key]
            document.num_left += 1
        self._choose_names(self._read_ledger())
        for document in self._documents.values():
            if document.num_left:
                self._require_ours(document)
        self._rows = self._stack.enter_context(closing(DiskDict()))
        for row in self._saved_rows():
            if row.fingerprint:
                self._rows[row.fingerprint["key"]] = json.dumps(json.loads(row.text))  # in ASCII

    def write(self, result: Result) -> None:
        super().write(result)
        key = result.fingerprint.partition("-")[0]
        self._rows[key] = json.dumps(self._columns.row(result))
        document = self._waiting.pop(key)
        document.num_left -= 1
        if not document.num_left:
            self._save(document)

    def finish(self, order: Iterable[Job] | None = None) -> None:
        """Also writes the files that were deleted, or that a crash kept from being written."""
        super().finish(order)
        for document in self._documents.values():
            self._save(document)
            self.notes += [f"{document.source}: {note}" for row in self._rows_of(document) for note in _notes(row)]

    def _rows_of(self, document: _Document) -> list[dict[str, Any]]:
        return [json.loads(self._rows.get(key) or "") for key in document.pages]

    def _save(self, document: _Document) -> None:
        rows = self._rows_of(document)
        if rows[0]["page"] is None:  # it could not be opened
            return
        parts = [part for row in rows for part in (row["answer"], *(f"> **omnizoo:** {n}" for n in _notes(row)))]
        content = ("\n\n".join(part.strip("\n") for part in parts if part) + "\n").encode(errors="backslashreplace")
        path, digest = self._folder / document.name, hashlib.sha256(content).hexdigest()
        is_news = self._written[document.name][-1:] != [digest]
        if not is_news and self._is_foreign(document):  # the user's edits of this very text
            return
        self._require_ours(document)
        if is_news:  # noted first, so that after a crash either version is known as ours
            self._written[document.name].append(digest)
            with self._ledger.open("a") as ledger:
                ledger.write(f"\n{json.dumps({'document': document.key, 'name': document.name, 'sha256': digest})}")
                _sync(ledger)
        if _hash_of(path) != digest:
            path.parent.mkdir(parents=True, exist_ok=True)
            with (partial := self._folder / _STORE / "partial.md").open("wb") as file:
                file.write(content)
                _sync(file)
            os.replace(partial, path)

    def _is_foreign(self, document: _Document) -> bool:
        path = self._folder / document.name
        return os.path.lexists(path) and _hash_of(path) not in self._written[document.name]

    def _require_ours(self, document: _Document) -> None:
        if self._is_foreign(document):
            why = "has been edited" if self._written[document.name] else "was not written by this job"
            raise InputError(
                f"{self._folder / document.name} {why}, and the Markdown of {document.source!r} would replace it. "
                "Move it away, or name another folder."
            )

    def _read_ledger(self) -> dict[str, str]:
        """The name that each document has been given."""
        names = {}
        for line in self._ledger.read_bytes().splitlines() if self._ledger.exists() else ():
            with suppress(ValueError):  # a torn entry, whose file was never written
                entry = json.loads(line)
                names[entry["document"]] = entry["name"]
                self._written[entry["name"]].append(entry["sha256"])
        return names

    def _choose_names(self, given: dict[str, str]) -> None:
        """A document keeps its name. Those that would share one keep their suffixes, and then get numbers."""
        taken = set(map(_folded, given.values()))
        wanted = Counter(_folded(next(_names(document.source))) for document in self._documents.values())
        for document in self._documents.values():
            is_shared = wanted[_folded(next(_names(document.source)))] > 1
            choices = itertools.islice(_names(document.source), is_shared, None)
            document.name = given.get(document.key) or next(name for name in choices if _folded(name) not in taken)
            taken.add(_folded(document.name))


def _names(source: str) -> Iterator[str]:
    """From the best on. A manifest's file that is not below its folder is known by its last part alone."""
    path = PurePosixPath(source.replace("\\", "/"))
    if path.is_absolute() or {"..", "~"} & {*path.parts}:
        path = PurePosixPath(path.name)
    yield f"{str(path).removesuffix(path.suffix)}.md"
    yield f"{path}.md"
    yield from (f"{path}.{number}.md" for number in itertools.count(2))


def _folded(name: str) -> str:
    """As macOS and Windows compare names."""
    return unicodedata.normalize("NFC", name).casefold()


def _notes(row: dict[str, Any]) -> list[str]:
    page = row["page"]
    notes = [f"Page {page}: {warning}" for warning in row["warnings"]]
    if row["error"]:
        notes.append(f"Page {page} is missing: {row['error']}" if page else row["error"])
    elif not row["answer"].strip():
        notes.append(f"Page {page} gave no text.")
    return [" ".join(note.split()) for note in notes]


def _hash_of(path: Path) -> str | None:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None


def _sync(file: IO[Any]) -> None:
    file.flush()
    os.fsync(file.fileno())
