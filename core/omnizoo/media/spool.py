"""Where bytes go that the engine fetches or reads for a request, which may then wait long for its turn."""

import io
import os
import tempfile
import weakref
from contextlib import ExitStack
from pathlib import Path

from omnizoo.quota import Quota
from omnizoo.types import InputError


class Spool:
    """In memory while `room` has some, and otherwise in a temporary file. Both are given back when it is collected."""

    def __init__(self, room: Quota | None) -> None:
        self._room = room
        self._memory = io.BytesIO()
        self._path: Path | None = None
        self._held = ExitStack()
        weakref.finalize(self, _let_go, self._held, os.getpid())

    def write(self, chunk: bytes) -> None:
        if self._room is None or (not self._path and self._reserve(self._room, len(chunk))):
            self._memory.write(chunk)
            return
        try:
            with (self._path or self._move_to_disk()).open("ab") as file:
                file.write(chunk)
        except OSError as error:
            raise InputError(
                f"it fits neither request_memory_bytes nor the folder for temporary files ({error.strerror}). "
                "Pass its path, raise that setting, or set TMPDIR."
            ) from None

    def content(self) -> bytes | Path:
        return self._path or self._memory.getvalue()

    def _reserve(self, room: Quota, num_bytes: int) -> bool:
        return bool((claim := room.claim_now(num_bytes)) and self._held.enter_context(claim))

    def _move_to_disk(self) -> Path:
        descriptor, name = tempfile.mkstemp(prefix="omnizoo-")
        self._path, claims = Path(name), self._held.pop_all()
        self._held.callback(self._path.unlink, missing_ok=True)
        with claims, self._memory, os.fdopen(descriptor, "wb") as file:
            file.write(self._memory.getvalue())
        return self._path


def _let_go(held: ExitStack, owner: int) -> None:
    if os.getpid() == owner:  # not in a fork that exits
        held.close()
