"""The bytes behind a path, a URL, a data URL or a file object."""

import functools
import hashlib
import io
import os
import re
import stat
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

from omnizoo.media.decoders.channel import Borrowed
from omnizoo.media.decoders.worker import ResultT, run_in_worker
from omnizoo.media.settings import MediaLimits
from omnizoo.media.spool import Spool
from omnizoo.media.urls import Write, copy_within, fetch, write_data_url
from omnizoo.quota import Quota
from omnizoo.types import InputError
from omnizoo.work import current_work

_SMALL_BYTES = 1 << 20
_SETTLED_NS = 3 * 10**9  # longer than the coarsest file system's clock tick
_rewinding = threading.Lock()  # requests may share a file object


class _Version(NamedTuple):
    """Changes whenever a file is written or replaced. Programs can set `modified_ns` back, but not `changed_ns`."""

    device: int
    inode: int
    num_bytes: int
    modified_ns: int
    changed_ns: int


class Blob:
    """A file on disk, which is read only when needed, or bytes in memory."""

    def __init__(self, content: Path | bytes | Spool, limits: MediaLimits) -> None:
        self._spool = content if isinstance(content, Spool) else None
        self.content: Path | bytes | Borrowed = content.content() if isinstance(content, Spool) else content
        self.limits = limits
        self._digest = b""
        self._version = _version_of(self.content) if isinstance(self.content, Path) else None
        self.num_bytes = self._version.num_bytes if self._version else len(cast(bytes, self.content))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_spool": None}

    @property
    def is_users_file(self) -> bool:
        return isinstance(self.content, Path) and self._spool is None

    def open(self) -> io.BytesIO | io.BufferedReader:
        if not isinstance(self.content, Path):
            return io.BytesIO(self.content) if isinstance(self.content, bytes) else self.content.open()
        self.require_unchanged()
        with _opening(self.content):
            return self.content.open("rb")

    def decode(self, decoder: Callable[..., ResultT], *arguments: Any) -> ResultT:
        """`decoder(self, *arguments)`, in a worker process."""
        return self.in_worker(decoder, self, *arguments)

    def in_worker(self, function: Callable[..., ResultT], *arguments: Any) -> ResultT:
        """For a function that reads this file."""
        seconds, small = self.limits.max_decode_seconds, self.num_bytes <= _SMALL_BYTES
        result = run_in_worker(function, *arguments, seconds=seconds, small=small)
        self.require_unchanged()
        return result

    def require_unchanged(self) -> None:
        """Otherwise one file's features could be cached under another's digest."""
        if isinstance(self.content, Path):
            _require_version(self.content, self._version)

    def digest(self) -> bytes:
        if not self.is_users_file:
            self._digest = self._digest or self._hash()  # a document's pages all ask
            return self._digest
        assert isinstance(self.content, Path) and self._version is not None
        self.require_unchanged()
        # A second write within one tick of the file system's clock leaves the version as it was.
        settled = time.time_ns() - max(self._version.changed_ns, self._version.modified_ns) > _SETTLED_NS
        return (_remembered_digest if settled else _digest_file)(self.content, self._version)

    def _hash(self) -> bytes:
        with self.open() as file:
            return _digest_of(file)


def is_blob(source: Any) -> bool:
    return isinstance(source, str | os.PathLike | bytes | bytearray | memoryview) or hasattr(source, "read")


def name_of(source: Any) -> str | None:
    """How an error can point to a source."""
    name = os.fspath(source) if isinstance(source, os.PathLike) else source
    if not isinstance(name, str):
        name = getattr(source, "filename", None) or getattr(source, "name", None)
    if not isinstance(name, str) or name.lstrip()[:5].lower() == "data:":
        return None
    name = re.sub(r"(?<=://)[^/]*@", "", name, count=1)  # keep passwords out of logs
    return name if len(name) <= 300 else name[:40] + "..."


def open_blob(source: Any, limits: MediaLimits, room: Quota | None = None, bytes_limit: str = "max_clip_bytes") -> Blob:
    """`bytes_limit` names the limit for this kind of file. All but a path must also meet the download limit."""
    current_work().check()
    unless_path = min(bytes_limit, "max_download_bytes", key=lambda name: getattr(limits, name))
    blob = Blob(_content(source, limits, room, unless_path), limits)
    limits.require(bytes_limit if blob.is_users_file else unless_path, blob.num_bytes, f"it has {blob.num_bytes} bytes")
    if blob.num_bytes == 0:
        raise InputError("it is empty (0 bytes).")
    return blob


def _content(source: Any, limits: MediaLimits, room: Quota | None, bytes_limit: str) -> Path | bytes | Spool:
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if not isinstance(source, str | os.PathLike):
        _copy_file_object(source, limits, bytes_limit, (spool := Spool(room)).write)
        return spool
    text = os.fsdecode(source)
    start = re.match(r"\s*(data(?=:)|file(?=:/)|[a-z][a-z0-9+.-]+(?=://))", text, re.I)
    match start[1].lower() if start and isinstance(source, str) else None:
        case "data":
            write_data_url(text, (spool := Spool(room)).write)
            return spool
        case "http" | "https":
            fetch(text.strip(), limits, bytes_limit, (spool := Spool(room)).write)
            return spool
        case "file":
            text = urllib.request.url2pathname(re.sub(r"(?i)^file:(//(localhost(?=/))?)?", "", text.strip()))
        case str(scheme):
            raise InputError(f"{scheme}:// URLs are not read. Pass a path, bytes, or an http, https or data URL.")
    return Path(os.path.expanduser(text)).absolute()


def _copy_file_object(file: Any, limits: MediaLimits, bytes_limit: str, write: Write) -> None:
    """From its start if it can seek, so that a buffer just written, or used twice, is read whole."""
    if isinstance(file, io.TextIOBase):
        raise InputError('the file object is open as text. Open it with "rb".')

    def admit(num_bytes: int) -> None:
        limits.require(bytes_limit, num_bytes, f"it has {num_bytes} bytes or more")

    try:
        if not (hasattr(file, "seekable") and file.seekable()):
            copy_within(file.read, admit, write)
            return
        with _rewinding:
            position = file.tell()
            file.seek(0)
            try:
                copy_within(file.read, admit, write)
            finally:
                file.seek(position)
    except InputError:
        raise
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f'the file object cannot be read: {error}. Keep it open, with "rb".') from None


@contextmanager
def _opening(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        is_base64 = re.search(r"[A-Za-z0-9+/]{200}", str(path))
        remedy = "If this is base64, put data:;base64, before it." if is_base64 else "Check the path."
        raise InputError(f"the file cannot be opened: {getattr(error, 'strerror', error)}. {remedy}") from None


def _version_of(path: Path) -> _Version:
    with _opening(path):
        status = path.stat()
    if stat.S_ISDIR(status.st_mode):
        raise InputError("it is a directory. Name a file in it.")
    if not stat.S_ISREG(status.st_mode):
        raise InputError("it is a pipe or a device, not a file. Save it first, or pass its bytes.")
    return _Version(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _require_version(path: Path, version: _Version | None) -> None:
    if _version_of(path) != version:
        raise InputError("the file changed while the request was using it. Send it again, or pass its bytes.")


def _digest_file(path: Path, version: _Version) -> bytes:
    with _opening(path), path.open("rb") as file:
        digest = _digest_of(file)
    _require_version(path, version)
    return digest


def _digest_of(file: IO[bytes]) -> bytes:
    digest, work = hashlib.sha256(), current_work()
    copy_within(file.read, lambda _: work.check(), digest.update)
    return digest.digest()


_remembered_digest = functools.lru_cache(maxsize=4096)(_digest_file)
