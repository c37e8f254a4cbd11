"""The WAV file of `omnizoo chat --speak`."""

import os
import wave
from collections.abc import Iterable
from pathlib import Path

from omnizoo.types import Audio, InputError


class Recording:
    """Checked before a model is loaded for it. An existing file is replaced only when the first sound comes."""

    def __init__(self, name: str, inputs: Iterable[str]) -> None:
        self._path = path = Path(os.path.expanduser(name))
        self._writer: wave.Wave_write | None = None
        if path.suffix.lower() != ".wav":
            raise InputError(f"--speak writes WAV. Give it a name that ends in .wav, not {name!r}.")
        existed = os.path.exists(path)
        if existed and not path.is_file():
            raise InputError(f"--speak cannot write {name!r}, which is not a plain file. Name another.")
        if existed and any(os.path.exists(other) and path.samefile(other) for other in map(os.path.expanduser, inputs)):
            raise InputError(f"--speak would overwrite the attachment {name!r}. Name another file.")
        try:
            path.open("ab").close()
            if not existed:
                path.resolve().unlink()
        except OSError as error:
            raise self._unwritable(error) from None

    @property
    def is_empty(self) -> bool:
        return self._writer is None

    def add(self, audio: Audio) -> None:
        """As 16-bit samples, after those so far."""
        try:
            if self._writer is None:
                self._writer = wave.Wave_write(str(self._path))
                self._writer.setparams((1, 2, audio.sample_rate, 0, "NONE", ""))
            self._writer.writeframes((audio.samples.clip(-1, 1) * 32767).round().astype("int16").tobytes())
        except OSError as error:
            raise self._unwritable(error) from None

    def close(self) -> None:
        try:
            if self._writer is not None:
                self._writer.close()
        except OSError as error:
            raise self._unwritable(error) from None

    def _unwritable(self, error: OSError) -> InputError:
        return InputError(f"--speak cannot write {str(self._path)!r}: {error.strerror}. Name another file.")
