"""Weight files, read one tensor at a time so that loading never holds a second copy of the model."""

from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import TypeAlias

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from omnizoo.checkpoint.files import Files
from omnizoo.kernels import QuantizedWeight, WeightScheme
from omnizoo.types import CheckpointError

Shape: TypeAlias = tuple[int, ...]
Index: TypeAlias = tuple[int | slice, ...]
Weight: TypeAlias = Tensor | QuantizedWeight

_FLOAT_TYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_OTHER_TYPES = {"I64": torch.int64, "I32": torch.int32, "I8": torch.int8, "F8_E4M3": torch.float8_e4m3fn}
_TYPE_NAMES = {dtype: name for name, dtype in (_FLOAT_TYPES | _OTHER_TYPES).items()}

# Opening a file is too slow to repeat for every tensor, and unpickling is slower still.
_REMAP_BYTES = 16 << 20
_REMAP_PICKLED_BYTES = 256 << 20


def widened(weight: Weight) -> Tensor:
    """A quantised weight's exact values in float32. A plain tensor stays as it is."""
    return weight if isinstance(weight, Tensor) else weight.dequantize()


class TensorFiles:
    """The tensors in a set of safetensors or PyTorch files.

    A subclass for a quantised format shows the names and shapes that the original model had.
    """

    method: str | None = None
    """The quantised format, as `quantization` names it."""
    advice = "Check that the weights are complete and belong to this config.json."
    """For when the tensors do not fit the config."""

    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths
        self.shapes: dict[str, Shape] = {}
        self.dtypes: dict[str, torch.dtype | None] = {}
        """None for a type that is not a float of 16 bits or more."""
        self.type_names: dict[str, str] = {}
        """As safetensors spells them."""
        self.schemes: dict[str, WeightScheme] = {}
        """Of the weights that are quantised, whose `dtypes` are float32."""
        self._homes: dict[str, Path] = {}
        self._readers: dict[Path, Callable[[str], Tensor]] = {}
        self._mapped_bytes = 0
        for path in paths:
            for name, (shape, type_name) in _list_tensors(path).items():
                self.shapes[name], self.type_names[name], self._homes[name] = shape, type_name, path
                self.dtypes[name] = _FLOAT_TYPES.get(type_name)

    @classmethod
    def find(cls, files: Files, *candidates: str) -> "TensorFiles | None":
        """The first of these files that exists, whole or as shards with an index."""
        for name in candidates:
            if files.can_open(name):
                return cls([files.path(name)])
            if files.can_open(index := f"{name}.index.json"):
                shards = sorted(set(files.json(index).get("weight_map", {}).values()))
                if any(PurePosixPath(shard).name != shard for shard in shards):
                    raise CheckpointError(f"{index} of {files.name} names files outside its folder.")
                return cls([files.path(shard) for shard in shards])
        return None

    def reopened(self) -> "TensorFiles":
        """The same tensors, for another thread to read."""
        return TensorFiles(self.paths)

    def read_transposed(self, name: str, index: Index = ()) -> Weight:
        return widened(self.read(name, index)).T

    def read(self, name: str, index: Index = ()) -> Weight:
        """A view of the mapped file. Files are mapped anew, so that pages leave memory once their views are gone."""
        path = self._homes[name]
        pickled = path.suffix != ".safetensors"
        if path not in self._readers:
            self.close()
            self._readers[path] = _unpickle(path).__getitem__ if pickled else safe_open(path, "pt").get_tensor
        tensor = self._readers[path](name)
        tensor = tensor[index] if index else tensor
        self._mapped_bytes += tensor.nbytes
        if self._mapped_bytes > (_REMAP_PICKLED_BYTES if pickled else _REMAP_BYTES):
            self.close()
        return tensor

    def close(self) -> None:
        """Unmap what is mapped. Reading stays possible."""
        self._readers, self._mapped_bytes = {}, 0


def _list_tensors(path: Path) -> dict[str, tuple[Shape, str]]:
    if path.suffix != ".safetensors":
        return {name: (tuple(t.shape), _TYPE_NAMES.get(t.dtype, str(t.dtype))) for name, t in _unpickle(path).items()}
    try:
        with safe_open(path, "pt") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
            return {name: (tuple(s.get_shape()), s.get_dtype()) for name, s in slices.items()}
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"{path} cannot be read ({error}). Download or copy it again.") from None


def _unpickle(path: Path) -> dict[str, Tensor]:
    try:
        with path.open("rb") as file:
            mappable = file.read(2) == b"PK"  # files from before PyTorch 1.6 are not zip archives
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=mappable)
    except Exception as error:
        raise CheckpointError(
            f"{path} is damaged or holds more than tensors, and pickled code is never run "
            f"({type(error).__name__}). Download it again, or convert it to safetensors."
        ) from error
    if not isinstance(content, dict) or not all(isinstance(value, Tensor) for value in content.values()):
        raise CheckpointError(f"{path} must hold a dict of tensors.")
    return content
