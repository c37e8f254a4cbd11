"""A quantised model's matrices as the cpu kernels packed them, kept on disk for its next start.

A model has one safetensors file, named by a hash of all that decides its bytes. A matrix is one tensor of bytes, which
is mapped and not copied. Its fields and its checksum are in the file's metadata.
"""

import json
import math
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from omnizoo.kernels import Matrix, WeightScheme
from omnizoo.kernels.cpu.arguments import PanelMatrix, PrequantizedMatrix
from omnizoo.kernels.packed_weight import PackedWeight
from omnizoo.kernels.refined import RefinedMatrix
from omnizoo.layers.weights import MatrixSpec
from omnizoo.log import logger
from omnizoo.types import InputError

_RECORDS = {
    kind.__name__: kind for kind in (dict, PanelMatrix, PrequantizedMatrix, RefinedMatrix, PackedWeight, WeightScheme)
}
_DEFAULT_GIB = 20
_CACHE_LINE = 64
_PADDING = torch.zeros(_CACHE_LINE, dtype=torch.uint8, device="cpu")
_SUFFIX = ".packed"
_OWN_FILES = f"{'[0-9a-f]' * 32}*{_SUFFIX}"  # the folder may hold the user's files too


class DiskCache:
    """One model's file. It is only ever replaced or unlinked, which disturbs no process that has mapped it."""

    def __init__(self, key: str, is_current: Callable[[], bool]) -> None:
        """`is_current` says whether the key still holds, once the weights have been read."""
        self._path, self._is_current = _folder() / f"{key}{_SUFFIX}", is_current
        self._descriptions: dict[str, str] = {}
        self._is_complete = True
        with suppress(OSError, SafetensorError, RuntimeError):  # the last is PyTorch's, which opens the file again
            self._file = safe_open(self._path, "pt")
            self._descriptions = self._file.metadata() or {}
            weakref.finalize(self, os.close, lock := os.open(self._path, os.O_RDONLY))
            _lock(lock, is_shared=True)  # for `bytes_in_use`
            os.utime(lock)

    def get(self, spec: MatrixSpec) -> Matrix | None:
        """Checking the bytes also maps their pages, which the first request would otherwise wait for."""
        checksum, _, description = self._descriptions.get(name := repr(spec), "").partition(" ")
        with suppress(SafetensorError, RuntimeError):
            data = self._file.get_tensor(name).view(torch.uint8) if checksum else None
            if data is not None and checksum == self._checksum(name, description, [data]):
                matrix: Matrix = _restored(json.loads(description), data)
                return matrix
        self._is_complete = False
        return None

    def keep(self, matrices: Mapping[MatrixSpec, Matrix]) -> None:
        """Write the file anew if it lacked any of these."""
        try:
            if not self._is_complete and self._is_current():
                self._write(matrices)
        except OSError as error:
            logger.warning("The packed weights are not kept in %s for the next start: %s", self._path.parent, error)

    def _write(self, matrices: Mapping[MatrixSpec, Matrix]) -> None:
        """The library's own writer aligns nothing to cache lines, and would need each matrix copied into one piece."""
        header: dict[str, Any] = {"__metadata__": {}}
        pieces, size = [], 0
        for spec, matrix in matrices.items():
            own: list[Tensor] = []
            name, description = repr(spec), json.dumps(_described(matrix, own, {}))
            header["__metadata__"][name] = f"{self._checksum(name, description, own)} {description}"
            length = sum(map(len, own))
            header[name] = {"dtype": "U8", "shape": [length], "data_offsets": [size, size := size + length]}
            pieces += own
        text = json.dumps(header).encode()
        text += b" " * (-(8 + len(text)) % _CACHE_LINE)
        size += 8 + len(text)
        if self._path.parts[0] == "~":
            raise OSError("this user has no home folder. Set OMNIZOO_CACHE_DIR.")
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.unlink(missing_ok=True)
        _make_room(size)
        descriptor, draft = tempfile.mkstemp(_SUFFIX, f"{self._path.stem}.", self._path.parent)
        try:
            with open(descriptor, "wb") as file:
                _lock(descriptor, is_shared=True)  # or it passes for a killed writer's
                file.truncate(size)  # so that another writer counts all of it
                file.write(len(text).to_bytes(8, "little") + text)
                file.writelines(piece.numpy().data for piece in pieces)
                file.flush()
                os.replace(draft, self._path)
        finally:
            Path(draft).unlink(missing_ok=True)
        logger.info("Kept %.2f GiB of packed weights in %s for the next start.", size / 2**30, self._path.parent)

    def _checksum(self, name: str, description: str, pieces: Iterable[Tensor]) -> str:
        return digest([f"{self._path.name} {name} {description}".encode(), *(piece.numpy().data for piece in pieces)])


def digest(pieces: Iterable[bytes | memoryview]) -> str:
    from xxhash import xxh3_128  # a bare checkout runs without it

    whole = xxh3_128()
    for piece in pieces:
        whole.update(piece)
    return whole.hexdigest()


def allowed_bytes() -> int:
    with suppress(ValueError):
        if 0 <= (gib := float(os.environ.get("OMNIZOO_CACHE_GIB") or _DEFAULT_GIB)) < math.inf:
            return int(gib * 2**30)
    raise InputError(f"OMNIZOO_CACHE_GIB is {os.environ['OMNIZOO_CACHE_GIB']!r}. Give a number, or 0 for no cache.")


def bytes_in_use() -> int:
    """Of the files that running engines have mapped, whose pages the system reports as free."""
    return sum(stat.st_size for path, stat in _files() if not _is_draft(path) and _is_locked(path))


def _is_draft(path: Path) -> bool:
    return "." in path.stem


def _is_locked(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        try:
            _lock(file.fileno(), is_shared=False)
        except BlockingIOError:
            return True
    return False


def _lock(descriptor: int, *, is_shared: bool) -> None:
    import fcntl  # not at the top, since Windows lacks it

    fcntl.flock(descriptor, fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX | fcntl.LOCK_NB)


def _folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "omnizoo")
    return Path(os.path.expanduser(os.environ.get("OMNIZOO_CACHE_DIR") or default), "weights")


def _files() -> list[tuple[Path, os.stat_result]]:
    """The least recently used first. Among them are drafts."""
    found = []
    with suppress(OSError):
        for path in _folder().glob(_OWN_FILES):
            with suppress(OSError):
                found.append((path, path.stat()))
    return sorted(found, key=lambda each: each[1].st_mtime_ns)


def _make_room(size: int) -> None:
    for path, _ in _files():
        if _is_draft(path) and not _is_locked(path):  # its writer was killed
            path.unlink(missing_ok=True)
    files = _files()
    held = sum(stat.st_size for _, stat in files)
    room = min(allowed_bytes(), (shutil.disk_usage(_folder()).free + held) // 2)
    if size > room:
        raise OSError(f"they take {size / 2**30:.2f} GiB, over OMNIZOO_CACHE_GIB or half of the disk's free space.")
    for path, stat in files:
        if held + size > room:
            path.unlink(missing_ok=True)
            held -= stat.st_size


def _described(value: Any, pieces: list[Tensor], starts: dict[int, int]) -> Any:
    """As JSON. Tensors are contiguous. A storage joins `pieces` once, and `starts` says where, by its address."""
    if isinstance(value, Tensor):
        if (storage := value.untyped_storage()).data_ptr() not in starts:
            starts[storage.data_ptr()] = sum(map(len, pieces))
            pieces += value.new_empty(0, dtype=torch.uint8).set_(storage), _PADDING[: -len(storage) % _CACHE_LINE]
        start = starts[storage.data_ptr()] + value.data_ptr() - storage.data_ptr()
        return ["tensor", start, _described(value.dtype, pieces, starts), value.shape]
    if isinstance(value, torch.dtype):
        return ["dtype", str(value).removeprefix("torch.")]
    if isinstance(value, list):
        return ["list", *(_described(each, pieces, starts) for each in value)]
    if (kind := type(value).__name__) in _RECORDS:
        named = value if isinstance(value, dict) else vars(value)
        return [kind, {name: _described(each, pieces, starts) for name, each in named.items()}]
    return value


def _restored(value: Any, data: Tensor) -> Any:
    match value:
        case ["tensor", start, described, shape]:
            dtype = _restored(described, data)
            return data[start : start + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)
        case ["dtype", name]:
            return getattr(torch, name)
        case ["list", *items]:
            return [_restored(each, data) for each in items]
        case [kind, named]:
            return _RECORDS[kind](**{name: _restored(each, data) for name, each in named.items()})
    return value
