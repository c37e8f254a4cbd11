"""The output file, which is also the only record of what is done."""

import fcntl
import itertools
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, Self

from omnizoo.batch.columns import Columns
from omnizoo.batch.formats import SavedRow, format_for
from omnizoo.batch.records import Job, Result, is_incomplete
from omnizoo.batch.scratch import DiskDict
from omnizoo.batch.settings import read_settings, require_same, write_settings
from omnizoo.types import InputError

# What is known of a saved row, by its key: first `ok`, `incomplete` or `failed` with its digest, and then one of these.
_KEEP, _REDO = "keep", "redo"


@dataclass
class Progress:
    total: int = 0
    answered: int = 0
    incomplete: int = 0
    """Of the answers, those that were cut short or were looping."""
    failed: int = 0
    without_input: int = 0
    """Answers from earlier runs whose inputs have gone. They stay."""

    @property
    def left(self) -> int:
        return self.total - self.answered - self.failed


def own_files(path: Path) -> tuple[Path, Path, Path]:
    """The output, its settings, and where it is rewritten."""
    path = Path(os.path.realpath(path))
    return path, path.with_name(f"{path.name}.job"), path.with_name(f"{path.name}.partial")


class Output:
    """Enter it, `plan`, and then `write` a result for each of the `remaining` jobs. Until then nothing changes."""

    where_errors_are = "The error column says why"
    where_cuts_are = "the warnings column says which"

    def __init__(self, path: Path, columns: Columns, settings: dict[str, Any]) -> None:
        self._path, self._settings_path, self._partial_path = own_files(path)
        self._format = format_for(path, columns.names, columns.passed.values())
        self._columns, self._settings = columns, settings
        self._file: BinaryIO | None = None
        self._stack = ExitStack()
        self.progress = Progress()
        self.notes: list[str] = []
        """What the user should hear of a finished job, where no table shows it."""

    def __enter__(self) -> Self:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            self._lock(stack)
            self._saved = stack.enter_context(closing(DiskDict()))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._stack:
            if self._file:
                os.fsync(self._file.fileno())
            elif not self._settings_path.stat().st_size:
                self._settings_path.unlink()

    def plan(self, jobs: Iterable[Job], *, retry_failed: bool, redo_changed: bool) -> None:
        """Count the jobs, and decide which saved rows stand."""
        if self._exists():
            stored = read_settings(self._settings_path)
            # Where every row failed and is to be redone, there is nothing to mix with.
            if stored != self._settings and not (retry_failed and self._has_only_failures()):
                require_same(stored, self._settings, self._path)
        for row in self._saved_rows():
            if row.fingerprint:
                self.progress.without_input += not row.failed
                outcome = "failed" if row.failed else "incomplete" if row.incomplete else "ok"
                self._saved[row.fingerprint["key"]] = f"{outcome} {row.fingerprint['digest']}"
        for job, following in itertools.pairwise(itertools.chain(jobs, [None])):
            assert job is not None
            self.progress.total += 1
            if job.page and not (following and following.page and following.page > job.page):
                self._drop_pages_after(job)
            if saved := self._saved.get(job.key):
                self._saved[job.key] = self._decide(job, saved, retry_failed, redo_changed)

    def remaining(self, jobs: Iterable[Job]) -> Iterator[Job]:
        return (job for job in jobs if self._saved.get(job.key) != _KEEP)

    def write(self, result: Result) -> None:
        file = self._file or self._start()
        if not self._path.exists() or not os.path.samestat(os.fstat(file.fileno()), self._path.stat()):
            raise InputError(f"Another program replaced or removed {self._path}. Run the same command to carry on.")
        file.write(_encode(self._format.line(self._columns.row(result))))
        file.flush()
        self.progress.failed += bool(result.error)
        self.progress.answered += not result.error
        self.progress.incomplete += not result.error and is_incomplete(str(result.warnings))

    def finish(self, order: Iterable[Job] | None = None) -> None:
        """A run that wrote nothing may still have rows to drop, such as that of a bad line that was deleted."""
        if self.progress.left > 0:
            raise InputError(
                f"The input changed while the job ran, and {self.progress.left:,} of its requests have no row. "
                "Put it back, and run the same command."
            )
        if not self._file and any(not self._stays(row) for row in self._saved_rows()):
            self._start()
        if order is not None:
            self._rewrite(self._in_order(order))

    def _in_order(self, jobs: Iterable[Job]) -> Iterator[str]:
        """Rows that belong to no job come last, as they stood."""
        with closing(DiskDict()) as texts:
            for number, row in enumerate(self._saved_rows()):
                key = row.fingerprint["key"] if row.fingerprint else ""
                texts[key if key and not texts.get(key) else f"row {number}"] = json.dumps(row.text)
            for job in jobs:
                yield json.loads(texts.get(job.key) or '""')
                texts[job.key] = '""'
            yield from map(json.loads, texts.values())

    def _has_only_failures(self) -> bool:
        try:
            return all(row.failed for row in self._saved_rows())
        except InputError:  # another schema's columns
            return False

    def _decide(self, job: Job, saved: str, retry_failed: bool, redo_changed: bool) -> str:
        outcome, digest = saved.split()
        if outcome == "failed":
            if retry_failed or job.digest() not in (digest, None):
                return _REDO
            self.progress.failed += 1
            return _KEEP
        self.progress.without_input -= 1
        if job.digest() in (digest, None):
            self.progress.answered += 1
            self.progress.incomplete += outcome == "incomplete"
            return _KEEP
        if not redo_changed:
            raise InputError(
                f"The input {job.source!r} has changed since its row in {self._path} was written. "
                "Add --redo-changed to replace the rows of changed inputs, or name a new output."
            )
        return _REDO

    def _drop_pages_after(self, last: Job) -> None:
        """Of a document that has been replaced by a shorter one."""
        for page in itertools.count((last.page or 0) + 1):
            key = replace(last, page=page).key
            outcome, _, digest = (self._saved.get(key) or "").partition(" ")
            if not digest or last.digest() in (digest, None):
                return
            self._saved[key] = _REDO
            self.progress.without_input -= outcome != "failed"

    def _stays(self, row: SavedRow) -> bool:
        if row.fingerprint is None:
            return True
        decision = self._saved.get(row.fingerprint["key"])
        return decision == _KEEP or (decision != _REDO and not row.failed)

    def _start(self) -> BinaryIO:
        """Keep the rows that stay. That also rids the file of a torn last row."""
        self._rewrite(row.text for row in self._saved_rows() if self._stays(row))
        self._file = self._stack.enter_context(self._path.open("ab"))
        return self._file

    def _rewrite(self, rows: Iterable[str]) -> None:
        """Replace the file in one step."""
        with self._partial_path.open("wb") as partial:
            partial.write(_encode(self._format.header()))
            partial.writelines(text.encode(errors="surrogateescape") for text in rows)  # stray bytes stay as they are
            partial.flush()
            os.fsync(partial.fileno())
        if self._path.exists():
            shutil.copymode(self._path, self._partial_path)
        if not self._exists():
            self._store_settings()
        os.replace(self._partial_path, self._path)
        if read_settings(self._settings_path) != self._settings:  # no row was kept
            self._store_settings()

    def _store_settings(self) -> None:
        self._lock_file.truncate(0)
        self._lock_file.write(write_settings(self._settings).encode())
        self._lock_file.flush()
        os.fsync(self._lock_file.fileno())

    def _lock(self, stack: ExitStack) -> None:
        """On the settings, since the output gets replaced. The system lets go of it however the process ends."""
        self._lock_file = stack.enter_context(self._settings_path.open("ab"))
        try:
            fcntl.flock(self._lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"Another job is writing {self._path}. Wait for it, or name a new output.") from None

    def _exists(self) -> bool:
        return self._path.exists() and self._path.stat().st_size > 0

    def _saved_rows(self) -> Iterator[SavedRow]:
        return self._format.read(self._path) if self._exists() else iter(())


def _encode(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # a file's name need not be Unicode
