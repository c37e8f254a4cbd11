"""Telling a sound file that was cut short, or joined to others, by its bytes. Decoders read part of it in silence."""

import io
import re
import struct
from typing import IO

# By a file's first four bytes: the header's fields that add up to its length, and the bytes that they leave out.
_LENGTH_FIELDS = {
    b"RIFF": ("<4xI", 8),
    b"RIFX": (">4xI", 8),
    b"FORM": (">4xI", 8),
    b"RF64": ("<20xQ", 8),
    b"riff": ("<16xQ", 0),
    b".snd": (">4xII", 0),
}
# What recorders write while they do not know the length: about 2 or 4 GiB, or more than any file has.
_UNKNOWN_LENGTHS = (range(0x7F00_0000, 0x8001_0000), range(0xFFFF_0000, 0x1_0001_0000), range(1 << 62, 1 << 65))
_MISCOUNTED_BYTES = 64  # some writers count their header twice
_STREAM_STARTS = {b"fLaC": re.compile(rb"fLaC[\0\x80]\0\0\x22"), b"OggS": re.compile(rb"OggS\0\x02")}
_OGG_HEADER_BYTES, _OGG_PAGE_BYTES, _OGG_LAST_PAGE = 27, 1 << 16, 0b100
_CHUNK_BYTES = 1 << 20


def is_cut_short(file: IO[bytes]) -> bool:
    start, size = _read(file, 0, 32), file.seek(0, io.SEEK_END)
    if not start.startswith(b"OggS"):
        return _stated_length(start) > size + _MISCOUNTED_BYTES
    tail = _read(file, max(size - _OGG_PAGE_BYTES, 0), _OGG_PAGE_BYTES)
    page = tail[tail.rfind(b"OggS\0") :]
    if len(page) < _OGG_HEADER_BYTES or not page[5] & _OGG_LAST_PAGE:
        return True
    body = _OGG_HEADER_BYTES + page[26]  # after the table of its segments' lengths
    return len(page) < body + sum(page[_OGG_HEADER_BYTES:body])


def is_joined(file: IO[bytes]) -> bool:
    start, size = _read(file, 0, 32), file.seek(0, io.SEEK_END)
    if pattern := _STREAM_STARTS.get(start[:4]):
        return any(pattern.search(_read(file, at, _CHUNK_BYTES + 8)) for at in range(1, size, _CHUNK_BYTES))
    end = _stated_length(start)
    return 0 < end < size and start[:4] in _read(file, end, 5)  # perhaps after a byte of padding


def _stated_length(start: bytes) -> int:
    """0 if the header does not tell. A long AVI is several RIFF chunks by design."""
    if start[:4] not in _LENGTH_FIELDS or start[8:12] == b"AVI ":
        return 0
    fields, uncounted = _LENGTH_FIELDS[start[:4]]
    length: int = sum(struct.unpack_from(fields, start.ljust(32))) + uncounted
    return 0 if any(length in unknown for unknown in _UNKNOWN_LENGTHS) else length


def _read(file: IO[bytes], offset: int, count: int) -> bytes:
    file.seek(offset)
    return file.read(count)
