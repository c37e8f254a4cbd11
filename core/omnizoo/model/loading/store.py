"""The sources behind `Weights`: a checkpoint's tensors, random ones, or zeros that only note shapes."""

import fnmatch
import math
import mmap
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial, reduce

import torch
from torch import Tensor

from omnizoo.blocks.stacked_experts import ExpertsRecorder, StackedExperts
from omnizoo.checkpoint import Shape, TensorFiles
from omnizoo.checkpoint.tensors import Weight, widened
from omnizoo.kernels import Kernels, Matrix, Quantization, QuantizedWeight, WeightScheme
from omnizoo.kernels.reference import ReferenceKernels
from omnizoo.kernels.refined import FINER, pack_refined
from omnizoo.layers.weights import BlockRecorder, BlockSize, MatrixSpec
from omnizoo.model.loading.disk_cache import DiskCache
from omnizoo.model.loading.formats import Formats, stays_quantized
from omnizoo.model.loading.fused_experts import FusedLayout, Part
from omnizoo.model.loading.shard import Shard
from omnizoo.types import CheckpointError

_MOST_NAMES_SHOWN = 8
_LEAST_MAPPED_BYTES = 1 << 16


def canonical_name(name: str, aliases: Mapping[str, str]) -> str:
    prefix = max((prefix for prefix in aliases if name.startswith(prefix)), key=len, default=None)
    return name if prefix is None else aliases[prefix] + name.removeprefix(prefix)


def without_matches(names: Iterable[str], patterns: Iterable[str]) -> list[str]:
    patterns = list(patterns)
    return sorted(name for name in names if not any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns))


def list_names(names: list[str]) -> str:
    hidden = len(names) - _MOST_NAMES_SHOWN
    return ", ".join(names[:_MOST_NAMES_SHOWN]) + (f" and {hidden} more" if hidden > 0 else "")


def _assemble(spec: MatrixSpec, stored: Sequence[Weight], dtype: torch.dtype | None) -> Tensor:
    parts = [widened(part).flatten(1) for part in stored]
    if spec.transposed or spec.rows:
        weight = parts[0] if len(parts) == 1 else torch.cat(parts)
        weight = weight.T if spec.transposed else weight
        parts = [weight[slice(*spec.rows)] if spec.rows else weight]
    dtype = dtype or reduce(torch.promote_types, (part.dtype for part in parts))
    if len(parts) == 1 and parts[0].is_contiguous() and parts[0].dtype == dtype:
        return parts[0]
    heights = [len(part) for part in parts]
    weight = _temporary(sum(heights), parts[0].shape[1], dtype)
    for place, part in zip(weight.split(heights), parts, strict=True):
        place.copy_(part)
    return weight


def _kept_rows(spec: MatrixSpec, parts: Sequence[Weight], dtype: torch.dtype | None) -> Iterator[Weight]:
    """Of a stack in which some parts are quantised."""
    start, stop = spec.rows or (0, sum(part.shape[0] for part in parts))
    for part in parts:
        if max(start, 0) < min(stop, part.shape[0]):
            rows = slice(max(start, 0), stop)
            yield part[rows].flatten(1).to(dtype or part.dtype) if isinstance(part, Tensor) else part.take_rows(rows)
        start, stop = start - part.shape[0], stop - part.shape[0]


def _temporary(rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    """Outside the heap. There the holes between thousands of experts would stay resident, and add up to half again."""
    if (size := rows * columns * dtype.itemsize) < _LEAST_MAPPED_BYTES:
        return torch.empty(rows, columns, dtype=dtype)
    pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):  # faulting in small pages would take longer than filling them
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype).view(rows, columns)


def _untied(spec: MatrixSpec, ties: Mapping[str, str]) -> MatrixSpec:
    if not any(name in ties for name, _ in spec.shapes):
        return spec
    return replace(spec, shapes=tuple((ties.get(name, name), shape) for name, shape in spec.shapes))


@lru_cache(maxsize=16)  # a mixture has tens of thousands of matrices, in two shapes
def _zeros(*shape: int) -> Tensor:
    return torch.zeros(()).expand(shape)


class Tensors(ABC):
    """Tensors on the CPU, by canonical name."""

    experts: Sequence[FusedLayout] = ()

    def separate(self, experts: Sequence[FusedLayout]) -> None:
        """From now on these can be read one by one, however they are stored."""
        self.experts = experts

    @abstractmethod
    def has(self, name: str) -> bool: ...

    @abstractmethod
    def dtype(self, name: str) -> torch.dtype: ...

    def scheme(self, name: str) -> WeightScheme | None:
        """None unless it is quantised."""
        return None

    @abstractmethod
    def read(self, name: str, shape: Shape) -> Weight: ...

    @abstractmethod
    def close(self) -> None:
        """Let go of mapped files. Reading stays possible."""


class StoredTensors(Tensors):
    def __init__(self, files: TensorFiles, aliases: Mapping[str, str]) -> None:
        self._files = files
        self._stored_names = {canonical_name(name, aliases): name for name in files.shapes}
        self._fused: dict[str, Shape] = {}
        """The shapes that fused experts should have, in the layers that store theirs so."""
        self._parts: dict[str, Part] = {}

    def separate(self, experts: Sequence[FusedLayout]) -> None:
        super().separate(experts)
        for layout in experts:
            names = layout.shapes(False).keys() & self._stored_names.keys()
            if stored := {name: self._files.shapes[self._stored_names[name]] for name in names}:
                transposed = layout.is_transposed(stored)
                self._fused |= layout.shapes(transposed)
                self._parts.update(layout.weights(transposed))

    def has(self, name: str) -> bool:
        return name in self._stored_names or name in self._parts

    def dtype(self, name: str) -> torch.dtype:
        dtype = self._files.dtypes[self._stored_name(name)]
        return dtype if dtype in (torch.float16, torch.bfloat16) else torch.float32

    def scheme(self, name: str) -> WeightScheme | None:
        return self._files.schemes.get(self._stored_name(name))

    def read(self, name: str, shape: Shape) -> Weight:
        stored, part = self._stored_name(name), self._parts.get(name)
        weight = part.read(self._files, stored) if part else self._files.read(stored)
        return weight.to(self.dtype(name)) if isinstance(weight, Tensor) else weight

    def close(self) -> None:
        self._files.close()

    def check(self, wanted: Mapping[str, Shape], unused: Iterable[str], model: str) -> None:
        """Raise one error that names the missing, unexpected and misshapen tensors."""
        wanted = {name: shape for name, shape in wanted.items() if name not in self._parts} | self._fused
        present = {name: self._stored_names[name] for name in wanted if self.has(name)}
        shapes, dtypes = self._files.shapes, self._files.dtypes
        unread = [self._stored_names[name] for name in without_matches(set(self._stored_names) - set(wanted), unused)]
        faults = {
            "missing": sorted(set(wanted) - set(present)),
            "unexpected": [stored for stored in unread if not self._is_idle_bias(stored)],
            "stored twice under different names": sorted(set(shapes) - set(self._stored_names.values())),
            "of the wrong shape": [
                f"{stored} is {list(shapes[stored])}, expected {list(wanted[name])}"
                for name, stored in present.items()
                if shapes[stored] != wanted[name]
            ],
            "not 16-bit or 32-bit floats": [stored for stored in present.values() if dtypes[stored] is None],
        }
        if lines := [f"  {fault}: {list_names(names)}" for fault, names in faults.items() if names]:
            lead = f"The tensors of {model} do not fit its config."
            raise CheckpointError("\n".join([lead, *lines, self._files.advice]))

    def _is_idle_bias(self, stored: str) -> bool:
        """Some quantisers give each of their layers a bias, of zeros if it had none."""
        if not stored.endswith(".bias") or f"{stored.removesuffix('.bias')}.weight" not in self._files.schemes:
            return False
        return not widened(self._files.read(stored)).any()

    def _stored_name(self, name: str) -> str:
        return self._stored_names[self._parts[name].source if name in self._parts else name]


class RandomTensors(Tensors):
    """Repeatable noise, scaled so that activations stay near 1."""

    _POOL_SIZE = 1_000_003  # a prime, so that the rows of a matrix differ

    def __init__(self, dtype: torch.dtype, schemes: Mapping[str, WeightScheme] | None = None) -> None:
        self._dtype, self._schemes = dtype, schemes or {}
        self._pool = torch.randn(self._POOL_SIZE, generator=torch.Generator().manual_seed(0)).repeat(2)

    def has(self, name: str) -> bool:
        return False

    def dtype(self, name: str) -> torch.dtype:
        return self._dtype

    def scheme(self, name: str) -> WeightScheme | None:
        return self._schemes.get(name)

    def read(self, name: str, shape: Shape) -> Weight:
        noise = self._noise(name, shape)
        return _roughly_quantized(noise, self._schemes[name]) if name in self._schemes else noise

    def _noise(self, name: str, shape: Shape) -> Tensor:
        count = math.prod(shape)
        offset = zlib.crc32(name.encode()) % self._POOL_SIZE
        noise = self._pool[offset : offset + min(count, self._POOL_SIZE)]
        noise = noise * math.prod(shape[1:]) ** -0.5 if len(shape) > 1 else noise * 0.02 + name.endswith("weight")
        return noise.to(self._dtype).repeat(math.ceil(count / len(noise)))[:count].view(shape)

    def close(self) -> None:
        return


def _roughly_quantized(noise: Tensor, scheme: WeightScheme) -> QuantizedWeight:
    """With one scale, at which the levels span three deviations each way."""
    (outputs, inputs), middle = noise.shape, 1 << scheme.bits - 1
    scale = 3 * inputs**-0.5 / middle
    levels = noise / scale if scheme.is_float else (noise / scale + middle).round_().clamp_(0, 2 * middle - 1)
    values = {"levels": levels, "scales": torch.tensor(scale), "zeros": torch.tensor(middle)}
    tensors = {
        name: values[name].to(dtype).expand(outputs, width) for name, (width, dtype) in scheme.tensors(inputs).items()
    }
    return QuantizedWeight(scheme=scheme, order=torch.arange(inputs) if scheme.has_order else None, **tensors)


class MetaWeights(BlockRecorder, ExpertsRecorder):
    """Hands out zeros that take no memory, and notes what was asked for."""

    def __init__(self, ties: Mapping[str, str]) -> None:
        self.kernels: Kernels = ReferenceKernels()
        self._ties = ties
        self.shapes: dict[str, Shape] = {}
        self.matrices: dict[MatrixSpec, Matrix] = {}
        self.parts: list[BlockSize | Matrix] = []
        """In the order in which they were built. A block follows its own matrices."""
        self.experts: list[FusedLayout] = []

    @property
    def num_values(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def tensor(self, name: str, shape: Shape, dtype: torch.dtype | None = None) -> Tensor:
        self.shapes[name] = shape
        return torch.zeros(()).expand(shape)

    def matrix(self, spec: MatrixSpec) -> Matrix:
        spec = _untied(spec, self._ties)
        self.shapes.update(spec.shapes)
        outputs, inputs = sum(shape[0] for _, shape in spec.shapes), math.prod(spec.shapes[0][1][1:])
        if spec.transposed:
            outputs, inputs = inputs, outputs
        if spec.rows:
            outputs = spec.rows[1] - spec.rows[0]
        matrix = Matrix(data=_zeros(outputs, inputs), num_outputs=outputs, num_inputs=inputs)
        self.matrices[spec] = matrix
        self.parts.append(matrix)
        return matrix

    def note_block(self, size: BlockSize) -> None:
        self.parts.append(size)

    def note_experts(self, module: str, experts: StackedExperts, hidden_size: int) -> None:
        self.experts.append(FusedLayout(module, experts.num_experts, experts.width, hidden_size, experts.modules))

    def update(self, module: str, outputs: int, inputs: int) -> None:
        return None


class WeightStore:
    """Loads each tensor once, and converts it before it reads the next.

    `ties` maps the name of a matrix that is not stored to the one that stands in for it.
    """

    def __init__(
        self,
        tensors: Tensors,
        ties: Mapping[str, str],
        kernels: Kernels,
        formats: Formats,
        shard: Shard,
        cache: DiskCache | None = None,
    ) -> None:
        self.kernels = kernels
        self.ties = ties
        self.shard = shard
        self.experts = tensors.experts
        self.read = partial(shard.read, tensors.read)
        self._formats, self._cache = formats, cache
        self._tensors: dict[tuple[str, torch.dtype | None], Tensor] = {}
        self._matrices: dict[MatrixSpec, Matrix] = {}

    def tensor(self, name: str, shape: Shape, dtype: torch.dtype | None = None) -> Tensor:
        if (name, dtype) not in self._tensors:
            self._tensors[name, dtype] = self.place(widened(self.read(name, shape)), dtype)
        return self._tensors[name, dtype]

    def matrix(self, spec: MatrixSpec) -> Matrix:
        spec = _untied(spec, self.ties)
        if spec not in self._matrices:
            self._matrices[spec] = (self._cache and self._cache.get(spec)) or self.pack(spec, self.read)
        return self._matrices[spec]

    def fill_cache(self) -> None:
        if self._cache:
            self._cache.keep(self._matrices)

    def update(self, module: str, outputs: int, inputs: int) -> None:
        return None

    def place(self, tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
        return tensor.to(self.kernels.device, dtype or self.kernels.dtype, copy=True)

    def pack(self, spec: MatrixSpec, read: Callable[[str, Shape], Weight]) -> Matrix:
        parts, dtype = [read(name, shape) for name, shape in spec.shapes], self._formats.dtype
        if all(isinstance(part, Tensor) for part in parts):
            if quantization := self._formats.quantization_of(spec):
                return self._round(spec, _assemble(spec, parts, None), quantization)
        elif stays_quantized(spec):
            return self.kernels.pack_quantized(list(_kept_rows(spec, parts, dtype)))
        return self.kernels.pack(_assemble(spec, parts, dtype))

    def _round(self, spec: MatrixSpec, weight: Tensor, quantization: Quantization) -> Matrix:
        if not getattr(self.kernels, "_knows_all_matrices", False):
            return self.kernels.pack(weight, quantization)
        rows, finer = weight.tensor_split([len(weight) - spec.sensitive_rows])
        finer = finer if FINER[quantization] else finer.to(self._formats.dtype or finer.dtype)
        return pack_refined(self.kernels, rows, quantization, finer if len(finer) else None, spec.has_spikes)
