"""Where `omnizoo transcribe` writes."""

import os
import shutil
import sys
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit
from urllib.request import url2pathname

from omnizoo.batch.inputs import names_media
from omnizoo.cli import console
from omnizoo.types import InputError


class TranscriptFile:
    """Without a name, stdout. A file grows beside its place, which it takes only once it is whole."""

    def __init__(self, name: str | None, source: str) -> None:
        self._name, self.is_terminal = name, name is None and sys.stdout.isatty()
        if name is None:
            return
        self._path = path = Path(os.path.realpath(os.path.expanduser(name)))
        self._partial_path = path.with_name(f"{path.name}.{os.getpid()}.partial")
        source = (
            url2pathname(urlsplit(source).path) if source.lower().startswith("file:") else os.path.expanduser(source)
        )
        if os.path.exists(path) and not path.is_file():
            raise InputError(f"-o cannot write {name!r}, which is not a plain file. Name one, or leave -o out.")
        if os.path.exists(path) and os.path.exists(source) and path.samefile(source):
            raise InputError(f"-o would overwrite the recording {name!r}. Name another file.")
        if os.path.exists(path) and names_media(str(path)):
            raise InputError(f"-o would overwrite {name!r}, which is named as a media file. Name another file.")

    def __enter__(self) -> Self:
        try:
            self._file = sys.stdout if self._name is None else self._partial_path.open("x", encoding="utf-8")
        except OSError as error:
            raise InputError(f"-o cannot write {self._name!r}: {error.strerror}. Name another file.") from None
        return self

    def write(self, text: str) -> None:
        self._file.write(text)
        self._file.flush()

    def __exit__(self, error_type: object, *_: object) -> None:
        if self._name is None:
            return
        self._file.close()
        if error_type is None:
            if self._path.exists():
                shutil.copymode(self._path, self._partial_path)
            os.replace(self._partial_path, self._path)
        elif self._partial_path.stat().st_size:
            console.note(f"What was heard so far is in {self._partial_path}.")
        else:
            self._partial_path.unlink()
