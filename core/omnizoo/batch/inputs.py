"""Jobs from a batch file, a folder or a glob. Each can be iterated over more than once."""

import glob
import itertools
import json
import os
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from omnizoo.batch.records import Job
from omnizoo.batch.scratch import DiskDict, JobList
from omnizoo.batch.text_files import is_undecodable, open_lines
from omnizoo.types import KINDS, InputError, Kind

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
    """OpenAI's format: a request on each line, of one file or several."""

    def __init__(self, *names: str) -> None:
        self._paths = list(dict.fromkeys(map(_batch_path, names)))

    def __iter__(self) -> Iterator[Job]:
        with closing(DiskDict()) as first_places:
            for place, job in self._jobs():
                while first := first_places.get(job.key):
                    error = job.error or f"Line {place} repeats the custom_id of line {first}. Give it its own."
                    job = replace(job, source=f"{job.source} (line {place})", error=error)
                first_places[job.key] = place
                yield job

    def _jobs(self) -> Iterator[tuple[str, Job]]:
        for index, path in enumerate(self._paths, 1):
            with open_lines(path) as lines:
                for number in itertools.count(1):
                    if not (line := lines.readline()):
                        break
                    place = f"{number} of input {index}" if index > 1 else str(number)
                    # Files that were joined have a byte order mark in the middle.
                    line = line.removeprefix("\ufeff").strip()
                    job = _read_line(line, place) if line else None
                    del line  # one emoji makes it four bytes for each character
                    if job:
                        yield place, job


def names_media(name: str) -> bool:
    path = Path(name).expanduser()
    return path.is_dir() or path.suffix.lower() in _KINDS or (_is_glob(name) and not path.exists())


def _batch_path(name: str) -> Path:
    path = Path(name).expanduser()
    if names_media(name):
        raise InputError(f"Say what to ask about {name!r} with --prompt.")
    if not path.is_file():
        raise InputError(f"There is no file {name!r}. The input is JSONL or CSV (not a pipe), a folder or a glob.")
    is_jsonl(path)
    return path


def is_jsonl(path: Path) -> bool:
    """Refuses a JSON array."""
    with open_lines(path) as lines:
        start = "".join(lines.read(1024).split())
    if start.startswith("[{"):
        raise InputError(f"{path} is a JSON array. Write each entry on a line of its own, without [ and ].")
    return start.startswith("{") or path.suffix.lower() == ".jsonl"


def _read_line(text: str, number: str) -> Job:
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
        return unnamed('needs a "custom_id" that is a string, beside its "url" and "body". A manifest has "file".')
    job = Job(source=name, custom_id=name, url=request.get("url"), body=request.get("body"), num_bytes=len(text))
    if request.get("method") not in (None, "POST", "post"):
        return replace(job, error=f'The "method" of line {number} must be "POST".', body=request)
    return job


class MediaFiles(JobList):
    """Folders with all that is below them, globs, or files. Sources are relative to the folder that holds them all.

    They are listed once, so a file that goes away during the job gets a row that says so.
    """

    def __init__(self, names: str | Sequence[str], leave_out: Collection[Path], kinds: Sequence[Kind] = KINDS) -> None:
        super().__init__()
        self._kinds = kinds
        places = {name: _media_place(name) for name in ([names] if isinstance(names, str) else names)}
        self._leave_out = {os.path.realpath(own) for own in leave_out}
        self._folder = Path(os.path.commonpath([folder for folder, _ in places.values()]))
        self._skipped: Counter[str] = Counter()
        self._skipped_names: list[str] = []
        for name, (folder, pattern) in places.items():
            found = sorted(glob.iglob(pattern, root_dir=folder, recursive=True)) if pattern else [""]
            is_empty = True
            for path in map(folder.joinpath, found):
                for job in self._walk(path) if path.is_dir() else self._file(path):
                    self.add(job)
                    is_empty = False
            if is_empty and "image" not in kinds:
                raise InputError(f"There is no recording in {name!r} to transcribe. Say what to ask with --prompt.")
            if is_empty and len(places) > 1:
                raise InputError(f"There is nothing to answer in {name!r}. Check it, or leave it out.")

    def describe_skipped(self) -> str | None:
        if not self._skipped:
            return None
        counts = ", ".join(f"{count:,} {what}" for what, count in self._skipped.most_common())
        names = itertools.chain(self._skipped_names, ["..."] * (self._skipped.total() > _MOST_NAMES_SHOWN))
        wanted = " or ".join(", ".join(self._kinds).replace("image", "images, PDFs").rsplit(", ", 1))
        return f"Skipped as not {wanted} ({counts}): {', '.join(names)}"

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
        elif (kind := kind_of(path)) in self._kinds:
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


def _media_place(name: str) -> tuple[Path, str | None]:
    """A folder, and the pattern within it unless all of it is meant."""
    path = Path(name).expanduser().absolute()
    if path.is_dir():
        return path.resolve(), None
    if path.suffix.lower() == ".jsonl" and path.exists():
        raise InputError(
            f"The requests in {name!r} hold their own prompts. Leave out --prompt, --per-page and --format. "
            'If it is meant as a manifest, give each line a "file".'
        )
    if path.exists():
        return path.parent.resolve(), glob.escape(path.name)
    if not _is_glob(name):
        raise InputError(f"There is no file or folder {name!r}.")
    folder = next(folder for folder in path.parents if folder.is_dir())
    return folder.resolve(), str(path.relative_to(folder))


def kind_of(path: Path) -> Kind | None:
    if kind := _KINDS.get(path.suffix.lower()):
        return kind
    if os.path.isfile(path):
        with suppress(OSError), path.open("rb") as file:
            return "image" if file.read(8).startswith(_IMAGE_STARTS) else None
    return None


def _is_glob(name: str) -> bool:
    return glob.escape(name) != name
