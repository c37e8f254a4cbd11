"""One quantised weight among a checkpoint's tensors, and the unpacking that the formats share."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from omnizoo.checkpoint.tensors import Index, Shape, TensorFiles, widened
from omnizoo.kernels import QuantizedWeight, WeightScheme
from omnizoo.types import CheckpointError

FLOATS = ("F16", "BF16", "F32", "F8_E8M0")


class Layer(ABC):
    """Made from the files' headers, and checked against them."""

    shape: Shape
    scheme: WeightScheme

    def __init__(self, files: TensorFiles, name: str) -> None:
        self.name = name
        """What the weight was called before it was quantised."""
        self.sources: list[str] = []
        """The stored tensors that stand for it."""
        self._files = files

    @abstractmethod
    def read(self) -> QuantizedWeight: ...

    def read_part(self, index: Index, *, transposed: bool) -> QuantizedWeight:
        """One expert's matrix, or some of its rows, where a layer's experts are one tensor."""
        raise self._fault("is one matrix, but the model reads it as fused experts")

    def _take(self, name: str, types: Iterable[str], *shapes: Shape, ndim: int | None = None) -> Shape:
        """The shape of a tensor that must be there, with one of these types, and one of the shapes if any is given."""
        if (shape := self._files.shapes.get(name)) is None:
            raise self._fault(f"lacks {name}")
        if (type_name := self._files.type_names[name]) not in types:
            raise self._fault(f"has {name} in {type_name}, expected {' or '.join(types)}")
        if (shapes and shape not in shapes) or ndim not in (None, len(shape)) or 0 in shape:
            expected = " or ".join(str(list(other)) for other in shapes) or "a matrix"
            raise self._fault(f"has {name} as {list(shape)}, expected {expected}")
        self.sources.append(name)
        return shape

    def _tensor(self, name: str, index: Index = ()) -> Tensor:
        return widened(self._files.read(name, index))

    def _scale_dtype(self, name: str) -> torch.dtype:
        return self._files.dtypes[name] or torch.float32

    def _span(self, length: int, count: int, sizes: Iterable[int | None]) -> int | None:
        """Which of the settings' sizes cuts `length` weights into `count` groups. None: they are one group."""
        if count == 1:
            return None
        fitting = {size for size in sizes if size and -(-length // size) == count}
        if len(fitting) != 1:
            raise self._fault(f"has {count} scales for {length} weights, which fits no one size in quantization_config")
        return fitting.pop()

    def _bits(self, length: int, num_words: int, usual: int) -> int:
        """Of `length` values that fill so many int32s."""
        for bits in (usual, 4, 8):
            if words_for(length, bits) == num_words:
                return bits
        raise self._fault(f"has {32 * num_words / length:.3g} bits for a weight, and only 4 or 8 can be read")

    def _in_group_order(self, weight: QuantizedWeight, groups: Tensor) -> QuantizedWeight:
        """`groups` has each input's group. Quantising in the order of the activations scatters them."""
        if (size := weight.scheme.group_size) is None:
            return weight
        ordered, order = groups.long().sort(stable=True)
        if not torch.equal(ordered, torch.arange(len(groups)) // size):
            raise self._fault(f"has a g_idx whose groups do not have {size} inputs each")
        if torch.equal(ordered, groups.long()):
            return weight
        levels = weight.levels.T.index_select(0, order).T
        return replace(weight, scheme=replace(weight.scheme, has_order=True), levels=levels, order=order)

    def _fault(self, what: str) -> CheckpointError:
        return CheckpointError(
            f"The quantised weight {self.name} in {self._files.paths[0].parent} {what}. "
            "Check that the files are complete and belong to this config.json, or choose another checkpoint."
        )


def words_for(length: int, bits: int) -> int:
    return -(-length * bits // 32)


def unpacked(words: Tensor, bits: int, length: int) -> Tensor:
    """Rows of int32s as rows of `length` uint8 levels, the lowest bits first."""
    octets = words.reshape(-1).contiguous().view(torch.uint8).view(len(words), -1)
    if bits == 4:
        pairs = octets.to(torch.int16)
        octets = pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(torch.uint8)
    return octets[:, :length]


def unpacked_down(words: Tensor, bits: int, length: int, places: Sequence[int] | None = None) -> Tensor:
    """Columns of int32s as columns of `length` uint8 levels. `places` says where in a word each in turn lies."""
    words, count = words.contiguous(), 32 // bits
    levels = torch.empty(len(words), count, words.shape[1], dtype=torch.uint8)
    for row, place in enumerate(places or range(count)):
        levels[:, row] = words >> place * bits
    return levels.bitwise_and_((1 << bits) - 1).flatten(0, 1)[:length]


def integer_weight(scheme: WeightScheme, levels: Tensor, scales: Tensor, zeros: Tensor | None) -> QuantizedWeight:
    """With its inputs in the stored order. Zeros that are all as the scheme expects take no memory."""
    if zeros is not None and scheme.zero is not None and bool((zeros == scheme.zero).all()):
        zeros = None
    scheme = replace(scheme, zero=scheme.zero if zeros is None else None, has_order=False)
    return QuantizedWeight(scheme=scheme, levels=levels, scales=scales.to(scheme.scale_dtype), zeros=zeros)
