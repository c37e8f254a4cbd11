"""A GGUF file's metadata, and where its tensors lie."""

import mmap
import struct
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
from gguf import GGMLQuantizationType, GGUFReader, GGUFValueType

from omnizoo.checkpoint.tensors import Shape
from omnizoo.types import CheckpointError


class Entry(NamedTuple):
    path: Path
    offset: int
    num_bytes: int
    type: GGMLQuantizationType
    shape: Shape
    """Outermost first, as torch has it."""

    def mapped(self) -> np.ndarray:
        """Bytes along the last axis. They leave memory with the last view of them."""
        return np.asarray(np.memmap(self.path, np.uint8, "c", self.offset, self.num_bytes)).reshape(
            *self.shape[:-1], -1
        )

    def part(self, index: int) -> "Entry":
        """Along the first axis."""
        size = self.num_bytes // self.shape[0]
        return self._replace(offset=self.offset + index * size, num_bytes=size, shape=self.shape[1:])


class Header(NamedTuple):
    metadata: dict[str, Any]
    entries: dict[str, Entry]


class _Reader(GGUFReader):
    """Takes an array as one list. The base class maps each element, which costs seconds for a real vocabulary."""

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> tuple[int, list[Any], list[int], list[GGUFValueType]]:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        data, end = cast(mmap.mmap, self.data.base), orig_offs + 12
        item_type, count = struct.unpack_from("<IQ", data, orig_offs)
        items: list[Any] = []
        if item_type == GGUFValueType.STRING:
            length_at = struct.Struct("<Q").unpack_from
            for _ in range(count):
                end = (start := end + 8) + length_at(data, end)[0]
                items.append(data[start:end].decode("utf-8", "replace"))
        else:
            numbers = np.frombuffer(data, self.gguf_scalar_to_np[item_type], count, end)
            items, end = numbers.tolist(), end + numbers.nbytes
        return end - orig_offs, [items], [0], [GGUFValueType.ARRAY]


def read_header(path: Path) -> Header:
    try:
        reader = _Reader(path)
        metadata = {
            key: field.parts[-1] if field.types[0] == GGUFValueType.ARRAY else field.contents()
            for key, field in reader.fields.items()
        }
    except (OSError, ValueError, LookupError, OverflowError, struct.error) as error:
        raise CheckpointError(
            f"{path} cannot be read as a GGUF ({error}). Download or copy it again, or upgrade the gguf package."
        ) from None
    if reader.byte_order != "I":
        raise CheckpointError(f"{path} was written for machines of the other byte order. Take the ordinary file.")
    entries = {
        tensor.name: Entry(
            path, int(tensor.data_offset), int(tensor.n_bytes), tensor.tensor_type, tuple(tensor.shape[::-1].tolist())
        )
        for tensor in reader.tensors
    }
    return Header(metadata, entries)
