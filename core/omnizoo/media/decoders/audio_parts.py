"""Decoding a long sound a part at a time, in whichever worker is free.

A seek is not exact to the sample, and would leave a seam in the decoder and the resampler. So a worker keeps its place
in a sound. One that has none, or has been replaced, gets there from the start.
"""

import io
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omnizoo.media.blobs import Blob
from omnizoo.media.decoders.audio import AudioTrack, Cursor, track_blocks

_MOST_CURSORS = 64
_BUFFER_BYTES = 1 << 16
_SKIPPED_SAMPLES = 1 << 18

_cursors: dict[bytes, Cursor] = {}
"""The one used longest ago comes first."""


def decode_part(blob: Blob, track: AudioTrack, rate: int, reader: bytes, start: int, stop: int) -> NDArray[np.float32]:
    """`reader` names a series of calls on one sound, which never goes back."""
    cursor = _cursors.pop(reader, None) or Cursor(track_blocks(_Unheld(blob), track, rate))
    while cursor.position < start:
        cursor.take(min(start - cursor.position, _SKIPPED_SAMPLES))
    samples = cursor.take(stop - start)
    if stop < track.length(rate):
        _cursors[reader] = cursor
        if len(_cursors) > _MOST_CURSORS:
            del _cursors[next(iter(_cursors))]
    return samples


class _Unheld(io.RawIOBase):
    """A file that is open only during a read, so that an abandoned cursor keeps no deleted upload on the disk."""

    def __init__(self, blob: Blob) -> None:
        self._blob, self._position = blob, 0

    def open(self) -> io.BufferedReader:
        return io.BufferedReader(_Unheld(self._blob), _BUFFER_BYTES)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max((0, self._position, self._blob.num_bytes)[whence] + offset, 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        with self._blob.open() as file:
            file.seek(self._position)
            count = file.readinto(buffer)
        self._position += count
        return count
