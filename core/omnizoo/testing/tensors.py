"""Whether every tensor that an encoder reads reaches its rows. Loading has already refused those that nobody reads."""

from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from omnizoo.checkpoint import Shape
from omnizoo.checkpoint.tensors import widened
from omnizoo.kernels.reference import ReferenceKernels
from omnizoo.layers import Weights
from omnizoo.model.loading.formats import Formats
from omnizoo.model.loading.store import Tensors, WeightStore, list_names
from omnizoo.testing.encoders import rows_of
from omnizoo.testing.subject import Subject
from omnizoo.testing.violation import Violation, blame, member_of

_WAYS_OUT = ("item", "tolist", "numpy", "__array__", "__float__", "__int__", "__bool__")


def check_tensors(subject: Subject) -> None:
    subject.close()
    blueprint, kernels = subject.config.blueprint, ReferenceKernels()
    formats = Formats(subject.family.decoder, None, None)
    lineage = _Lineage(blueprint.tensors)
    store = WeightStore(lineage, blueprint.ties, kernels, formats, blueprint.shard())
    unused: dict[str, tuple[str, str]] = {}
    for modality in subject.modalities:
        samples = subject.small_samples(modality)
        with lineage:
            with blame(member_of(modality, "encoder"), "the reference back end"):
                encoder = modality.encoder(Weights(store))
            for sample, layout in samples.items():
                lineage.used |= lineage.sources_of(rows_of(sample, layout, encoder, kernels))
                if lineage.used >= blueprint.encoders[modality.kind].shapes.keys():
                    break
        culprit = member_of(encoder, "encode"), ", ".join(map(str, samples))
        unused = dict.fromkeys(blueprint.encoders[modality.kind].shapes, culprit) | unused
    blueprint.tensors.close()
    if names := sorted(unused.keys() - lineage.used):
        problem = f"no row depends on {list_names(names)}. Apply each, or list it in unused_tensors and do not read it."
        raise Violation(*unused[names[0]], problem)


class _Lineage(TorchFunctionMode, Tensors):
    """Hands out a checkpoint's tensors, and follows which of them each result is computed from."""

    def __init__(self, tensors: Tensors) -> None:
        super().__init__()
        self._tensors, self.experts = tensors, tensors.experts
        self._sources: WeakKeyDictionary[torch.UntypedStorage, frozenset[str]] = WeakKeyDictionary()
        self.used: set[str] = set()

    def has(self, name: str) -> bool:
        return self._tensors.has(name)

    def dtype(self, name: str) -> torch.dtype:
        return self._tensors.dtype(name)

    def read(self, name: str, shape: Shape) -> Tensor:
        tensor = widened(self._tensors.read(name, shape)).clone()  # the tensors of one file may share their storage
        self._sources[tensor.untyped_storage()] = frozenset([name])
        return tensor

    def close(self) -> None:
        self._tensors.close()

    def sources_of(self, *values: Any) -> frozenset[str]:
        return frozenset[str]().union(*(self._sources.get(t.untyped_storage(), ()) for t in _tensors_in(values)))

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if sources := self.sources_of(*args, *(kwargs or {}).values()):
            if func.__name__ in _WAYS_OUT:  # what leaves PyTorch cannot be followed, so it counts as used
                self.used |= sources
            for tensor in _tensors_in(args[0] if func.__name__ == "__setitem__" else result):
                self._sources[tensor.untyped_storage()] = sources
        return result


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for entry in value:
            yield from _tensors_in(entry)
