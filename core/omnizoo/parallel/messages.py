"""What rank 0 and a worker say to each other, over a pair of sockets that has no address."""

import importlib
import io
import pickle
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from omnizoo.checkpoint import Checkpoint
from omnizoo.kernels import Quantization
from omnizoo.model.backends import Precision
from omnizoo.model.model import Variant
from omnizoo.types import Kind

INTERRUPT = b""
"""Sent out of turn, when a rank has left a step that the others may still wait in."""

Command = Literal["load", "join", "allocate", "adapt", "encode", "step", "forget"]


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """All that a worker needs to build the model that rank 0 has."""

    checkpoint: Checkpoint
    """With `hf_overrides` applied."""
    plugin: str | None
    dummy: bool
    drafts: bool
    kinds: tuple[Kind, ...]
    kernels: str
    precision: Precision
    quantization: Quantization | None
    size: int

    def precision_of(self, rank: int) -> Precision:
        """Ranks take consecutive GPUs."""
        first = self.precision.device
        device = first if first.type == "cpu" else torch.device(first.type, (first.index or 0) + rank)
        return replace(self.precision, device=device)


class Outcome(NamedTuple):
    value: Any = None
    error: Exception | None = None


def parts_of(variant: Variant, number: int) -> dict[Hashable, object]:
    """A variant's decoder and encoders, under handles that mean the same on every rank."""
    own = variant.encoder_identities if variant.identity else variant.encoders
    return {(number, "decoder"): variant.decoder, **{(number, kind): variant.encoders[kind] for kind in own}}


def dumps(message: object, handles: Mapping[int, Hashable] | None = None) -> bytes:
    """`handles` has, by `id`, the objects of which the receiver holds its own counterpart."""
    buffer = io.BytesIO()
    _Writer(buffer, handles or {}).dump(message)
    return buffer.getvalue()


def loads(data: bytes, device: torch.device | None = None, held: Mapping[Hashable, object] | None = None) -> Any:
    """Tensors that lay on the sender's GPU go to `device`."""
    return _Reader(io.BytesIO(data), device, held or {}).load()


class _Writer(pickle.Pickler):
    def __init__(self, buffer: io.BytesIO, handles: Mapping[int, Hashable]) -> None:
        super().__init__(buffer, pickle.HIGHEST_PROTOCOL)
        self._handles = handles

    def persistent_id(self, value: object) -> object:
        if (handle := self._handles.get(id(value))) is not None:
            return "held", handle
        if isinstance(value, Tensor):  # PyTorch's own pickling is slow, and writes all of a view's storage
            flat = torch.empty(value.numel(), dtype=value.dtype)
            flat.view(value.shape).copy_(value.detach())
            data = bytearray(flat.view(torch.uint8).numpy()) if len(flat) else bytearray()
            return "tensor", (data, value.dtype, tuple(value.shape), value.is_cpu)
        return None

    def reducer_override(self, value: object) -> tuple[Callable[[str], ModuleType], tuple[str]] | Any:
        return (importlib.import_module, (value.__name__,)) if isinstance(value, ModuleType) else NotImplemented


class _Reader(pickle.Unpickler):
    def __init__(self, buffer: io.BytesIO, device: torch.device | None, held: Mapping[Hashable, object]) -> None:
        super().__init__(buffer)
        self._device, self._held = device, held

    def persistent_load(self, reference: Any) -> object:
        kind, content = reference
        if kind == "held":
            return self._held[content]
        data, dtype, shape, is_cpu = content
        tensor = torch.frombuffer(data, dtype=dtype).view(shape) if data else torch.empty(shape, dtype=dtype)
        return tensor if is_cpu else tensor.to(self._device)
