"""Jobs from a batch file, a folder or a glob. Each is read anew whenever it is iterated over."""

import glob
import itertools
import json
import os
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from omnizoo.batch.records import Job
from omnizoo.batch.scratch import DiskDict
from omnizoo.batch.text_files import is_undecodable, open_lines
from omnizoo.types import InputError, Kind

_SUFFIXES: dict[Kind, str] = {
    "image": "jpg jpeg jpe jfif png apng webp gif bmp tif tiff avif heic heif jp2 ppm pgm pbm pnm ico pdf",
    "video": "mp4 m4v mov mkv webm avi mpg mpeg ts mts m2ts flv wmv 3gp ogv",
    "audio": "wav w64 flac mp3 ogg oga opus m4a m4b mka weba aac aif aiff caf au amr ac3 wma",
}
_KINDS = {f".{suffix}": kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
# Scanners and downloads leave files with no suffix, or with a page number for one.
_IMAGE_STARTS = (b"\xff\xd8\xff", b"\x89PNG", b"%PDF-", b"II*\0", b"MM\0*")
_MOST_NAMES_SHOWN = 10


class BatchFile:
    """OpenAI's format: a request on each line."""

    def __init__(self, name: str) -> None:
        self._path = Path(name).expanduser()
        if self._path.is_dir() or self._path.suffix.lower() in _KINDS or (_is_glob(name) and not self._path.exists()):
            raise InputError(f"Say what to ask about {name!r} with --prompt.")
        if not self._path.is_file():
            raise InputError(f"There is no file {name!r}. The input is a JSONL file (not a pipe), a folder or a glob.")
        with open_lines(self._path) as lines:
            if "".join(lines.read(1024).split()).startswith("[{"):
                raise InputError(f"{name!r} is a JSON array. Write each request on a line of its own, without [ and ].")

    def __iter__(self) -> Iterator[Job]:
        with open_lines(self._path) as lines, closing(DiskDict()) as first_lines:
            for number, line in enumerate(lines, 1):
                # Files that were joined have a byte order mark in the middle.
                if text := line.removeprefix("\ufeff").strip():
                    job = _read_line(text, number)
                    while first := first_lines.get(job.key):
                        error = job.error or f"Line {number} repeats the custom_id of line {first}. Give it its own."
                        job = replace(job, source=f"{job.source} (line {number})", error=error)
                    first_lines[job.key] = str(number)
                    yield job

    def describe_skipped(self) -> str | None:
        return None


def _read_line(text: str, number: int) -> Job:
    def unnamed(fault: str) -> Job:
        return Job(source=f"(line {number})", body=text, error=f"Line {number} {fault}")

    if is_undecodable(text):
        return unnamed("is not Unicode text. Save the file as UTF-8.")
    try:
        request = json.loads(text)
    except (ValueError, RecursionError) as error:
        return unnamed(f"is not valid JSON ({error}). Write each request on one line.")
    name = request.get("custom_id") if isinstance(request, dict) else None
    if not isinstance(name, str) or not name:
        return unnamed('needs a "custom_id" that is a string, beside its "url" and "body".')
    job = Job(source=name, custom_id=name, url=request.get("url"), body=request.get("body"))
    if request.get("method") not in (None, "POST", "post"):
        return replace(job, error=f'The "method" of line {number} must be "POST".', body=request)
    return job


class MediaFiles:
    """A folder with all that is below it, a glob, or one file. Sources are relative to the folder."""

    def __init__(self, name: str, leave_out: Collection[Path]) -> None:
        path = Path(name).expanduser().absolute()
        self._leave_out = {os.path.realpath(own) for own in leave_out}
        self._pattern: str | None = None
        if path.is_dir():
            self._folder = path
        elif path.suffix.lower() == ".jsonl":
            raise InputError(f"The requests in {name!r} hold their own prompts. Leave out --prompt.")
        elif path.exists():
            self._folder, self._pattern = path.parent, glob.escape(path.name)
        elif _is_glob(name):
            self._folder = next(folder for folder in path.parents if folder.is_dir())
            self._pattern = str(path.relative_to(self._folder))
        else:
            raise InputError(f"There is no file or folder {name!r}.")
        self._skipped: Counter[str] = Counter()
        self._skipped_names: list[str] = []

    def __iter__(self) -> Iterator[Job]:
        self._skipped, self._skipped_names = Counter(), []
        if self._pattern is None:
            yield from self._walk(self._folder)
            return
        with closing(DiskDict()) as seen:  # a pattern may reach a file twice
            for name in glob.iglob(self._pattern, root_dir=self._folder, recursive=True):
                path = self._folder / name
                for job in self._walk(path) if path.is_dir() else self._file(path):
                    if not seen.get(job.key):
                        seen[job.key] = "seen"
                        yield job

    def describe_skipped(self) -> str | None:
        """What the last iteration passed over."""
        if not self._skipped:
            return None
        counts = ", ".join(f"{count:,} {what}" for what, count in self._skipped.most_common())
        names = itertools.chain(self._skipped_names, ["..."] * (self._skipped.total() > _MOST_NAMES_SHOWN))
        return f"Skipped as not images, PDFs, video or audio ({counts}): {', '.join(names)}"

    def _walk(self, folder: Path) -> Iterator[Job]:
        try:
            names = sorted(os.listdir(folder))
        except OSError as error:
            yield Job(source=self._source(folder), path=str(folder), error=f"The folder cannot be read: {error}")
            return
        for name in names:
            path = folder / name
            if not os.path.isdir(path):
                yield from self._file(path)
            elif name.startswith("."):
                self._skip(path, "hidden")
            elif path.is_symlink() and any(path.samefile(above) for above in path.parents):
                self._skip(path, "looping link")
            else:
                yield from self._walk(path)

    def _file(self, path: Path) -> Iterator[Job]:
        if os.path.realpath(path) in self._leave_out:
            return
        if path.name.startswith("."):
            self._skip(path, "hidden")
        elif kind := _kind_of(path):
            error = None if os.path.isfile(path) else "It is a broken link, or not an ordinary file."
            yield Job(source=self._source(path), kind=kind, path=str(path), error=error)
        else:
            self._skip(path, path.suffix.lower() or "without a suffix")

    def _skip(self, path: Path, what: str) -> None:
        self._skipped[what] += 1
        if len(self._skipped_names) < _MOST_NAMES_SHOWN:
            self._skipped_names.append(self._source(path))

    def _source(self, path: Path) -> str:
        return path.relative_to(self._folder).as_posix()


def _kind_of(path: Path) -> Kind | None:
    if kind := _KINDS.get(path.suffix.lower()):
        return kind
    if os.path.isfile(path):
        with suppress(OSError), path.open("rb") as file:
            return "image" if file.read(8).startswith(_IMAGE_STARTS) else None
    return None


def _is_glob(name: str) -> bool:
    return glob.escape(name) != name
