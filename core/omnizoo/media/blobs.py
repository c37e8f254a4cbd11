"""The bytes behind a path, a URL, a data URL or a file object."""

import base64
import binascii
import hashlib
import io
import os
import urllib.parse
import urllib.request
from pathlib import Path
from typing import Any

from omnizoo.types import InputError

_FETCH_SECONDS = 30


class Blob:
    """A file on disk, which is read only when needed, or bytes in memory."""

    def __init__(self, content: Path | bytes) -> None:
        self.content = content

    def open(self) -> io.BytesIO | io.BufferedReader:
        if isinstance(self.content, bytes):
            return io.BytesIO(self.content)
        try:
            return self.content.open("rb")
        except (OSError, ValueError) as error:
            raise InputError(
                f"the file cannot be opened: {getattr(error, 'strerror', error)}. Check the path."
            ) from None

    def digest(self) -> bytes:
        with self.open() as file:
            return hashlib.file_digest(file, "sha256").digest()


def is_blob(source: Any) -> bool:
    return isinstance(source, str | os.PathLike | bytes | bytearray | memoryview) or hasattr(source, "read")


def name_of(source: Any) -> str | None:
    """How an error can point to a source."""
    name = os.fspath(source) if isinstance(source, os.PathLike) else source
    if not isinstance(name, str):
        name = getattr(source, "filename", None) or getattr(source, "name", None)
    if not isinstance(name, str) or name.lstrip()[:5].lower() == "data:":
        return None
    return name if len(name) <= 300 else name[:40] + "..."


def open_blob(source: Any) -> Blob:
    if isinstance(source, bytes | bytearray | memoryview):
        return Blob(bytes(source))
    if not isinstance(source, str | os.PathLike):
        data = source.read()
        if not isinstance(data, bytes):
            raise InputError('the file object is open as text. Open it with "rb".')
        return Blob(data)
    text = os.fsdecode(source)
    scheme = text.partition(":")[0].lower() if isinstance(source, str) else ""
    if scheme == "data":
        return Blob(_decode_data_url(text))
    if scheme in ("http", "https"):
        return Blob(_fetch(text))
    if scheme == "file":
        text = urllib.request.url2pathname(urllib.parse.urlsplit(text).path)
    return Blob(Path(os.path.expanduser(text)).absolute())


def _decode_data_url(url: str) -> bytes:
    header, _, payload = url.partition(",")
    if not header.lower().endswith(";base64"):
        return urllib.parse.unquote_to_bytes(payload)
    try:
        return base64.b64decode(payload, validate=True)
    except (binascii.Error, ValueError) as error:
        raise InputError(f"the data URL is not valid base64: {error}.") from None


def _fetch(url: str) -> bytes:
    try:
        with urllib.request.urlopen(url, timeout=_FETCH_SECONDS) as response:
            return bytes(response.read())
    except (OSError, ValueError) as error:
        raise InputError(f"the URL cannot be fetched: {error}.") from None
