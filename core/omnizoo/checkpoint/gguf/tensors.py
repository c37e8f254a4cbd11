"""A GGUF's tensors as the original model had them."""

import re
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from omnizoo.checkpoint.gguf.blocks import FLOAT_TYPES, as_floats, as_quantized, block_type
from omnizoo.checkpoint.gguf.checkpoint import REMEDY
from omnizoo.checkpoint.gguf.header import Entry
from omnizoo.checkpoint.gguf.mapping import GgufMapping, GgufTensor
from omnizoo.checkpoint.tensors import Index, Shape, TensorFiles, Weight, widened
from omnizoo.kernels import WeightScheme
from omnizoo.types import CheckpointError


class _Recipe(NamedTuple):
    rule: GgufTensor
    sources: tuple[Entry, ...]

    @property
    def is_quantized(self) -> bool:
        rule, first = self.rule, self.sources[0]
        is_matrix = len(first.shape) == 2 and rule.stack_axis is None and rule.undo is None
        return is_matrix and first.type not in FLOAT_TYPES and all(s.type == first.type for s in self.sources)

    def shape(self) -> Shape:
        rule, shapes = self.rule, [source.shape for source in self.sources]
        shape = [sum(shape[0] for shape in shapes), *shapes[0][1:]]
        if rule.stack_axis is not None:
            shape = [*shapes[0][: rule.stack_axis], len(shapes), *shapes[0][rule.stack_axis :]]
        for axis, taken in enumerate((rule.rows, rule.columns)[: len(shape)]):
            if taken is not None:
                shape[axis] = len(taken)
        shape[0] = max(shape[0], rule.num_rows or 0)
        return tuple(rule.undo(torch.zeros(shape)).shape if rule.undo else shape)

    def dtype(self) -> torch.dtype:
        first, *others = {FLOAT_TYPES.get(source.type, torch.float32) for source in self.sources}
        return torch.float32 if others or self.rule.undo else first

    def scheme(self) -> WeightScheme:
        first = self.sources[0]
        if self.rule.columns is None:
            return block_type(first.type).scheme
        row = as_quantized(np.zeros((1, first.num_bytes // first.shape[0]), np.uint8), first.type)
        return row.take_columns(torch.tensor(self.rule.columns)).scheme

    def read(self) -> Weight:
        rule = self.rule
        if self.is_quantized:  # blocks lie along the rows, which can so be arranged as bytes; zero bytes mean zeros
            rows = self._arranged([torch.from_numpy(source.mapped()) for source in self.sources])
            weight = as_quantized(rows.numpy(), self.sources[0].type)
            return weight if rule.columns is None else weight.take_columns(torch.tensor(rule.columns))
        tensor = self._arranged([as_floats(source.mapped(), source.type).to(self.dtype()) for source in self.sources])
        if rule.columns is not None and tensor.ndim > 1:
            tensor = tensor[:, torch.tensor(rule.columns)]
        return rule.undo(tensor) if rule.undo else tensor

    def _arranged(self, parts: list[Tensor]) -> Tensor:
        rule = self.rule
        if rule.stack_axis is not None:
            parts = [torch.stack(parts, rule.stack_axis)]
        whole = parts[0] if len(parts) == 1 else torch.cat(parts)
        if rule.rows is not None:
            whole = whole[torch.tensor(rule.rows)]
        if (dropped := (rule.num_rows or 0) - len(whole)) > 0:
            whole = torch.cat([whole, whole.new_zeros(dropped, *whole.shape[1:])])
        return whole


class GgufTensors(TensorFiles):
    """Those that the mapping does not mention keep the file's names, and so turn up as unexpected."""

    method = "gguf"

    def __init__(self, entries: Mapping[str, Entry], mapping: GgufMapping | None = None) -> None:
        super().__init__([])
        self.paths = list(dict.fromkeys(entry.path for entry in entries.values()))
        names = " and ".join(path.name for path in self.paths)
        self.advice = f"Check that {names} belong to this model. If not, pass hf_config_path= or mmproj=."
        rules, unused = (mapping.tensors, mapping.unused) if mapping else ((), ())
        entries = {name: e for name, e in entries.items() if not any(fnmatchcase(name, glob) for glob in unused)}
        self._recipes: dict[str, _Recipe] = {}
        unclaimed = dict(entries)
        for rule in rules:
            for name, sources in _matches(rule, entries):
                self._recipes.update(_recipes(name, rule, tuple(entries[source] for source in sources)))
                for source in sources:
                    unclaimed.pop(source, None)
        self._recipes.update((name, _Recipe(GgufTensor(name, name), (entry,))) for name, entry in unclaimed.items())
        _check_reach(self._recipes.values())
        for name, recipe in self._recipes.items():
            self.shapes[name], self.dtypes[name] = recipe.shape(), recipe.dtype()
            if recipe.is_quantized:
                self.schemes[name] = recipe.scheme()

    def read(self, name: str, index: Index = ()) -> Weight:
        weight = self._recipes[name].read()
        return widened(weight)[index] if index else weight

    def reopened(self) -> Self:
        """No file stays open."""
        return self


def _check_reach(recipes: Iterable[_Recipe]) -> None:
    """Selecting rows or columns gives the config's shape whatever is stored, and so would hide a wrong config."""
    reaches: dict[tuple[str, Entry, int], int] = {}
    for rule, (source, *_) in recipes:
        for axis, taken in enumerate((rule.rows, rule.columns)[: len(source.shape)]):
            if taken is not None:
                key = str(rule.source), source, axis
                last = taken[-1] if isinstance(taken, range) and taken else max(taken, default=-1)
                reaches[key] = max(reaches.get(key, 0), last + 1)
    for (name, source, axis), reach in reaches.items():
        if reach != source.shape[axis]:
            raise CheckpointError(
                f"{name.format('N')} of {source.path.name} has {source.shape[axis]} {('rows', 'columns')[axis]}, "
                f"but the config gives it {reach}. {REMEDY}."
            )


def _matches(rule: GgufTensor, entries: Mapping[str, Entry]) -> Iterator[tuple[str, list[str]]]:
    """Each name that the rule gives, with its sources."""
    templates = (rule.source,) if isinstance(rule.source, str) else rule.source
    pattern = re.compile(re.escape(templates[0]).replace(r"\{\}", r"(?P<layer>\d+)") + r"(?P<end>\.weight|\.bias|)")
    for match in filter(None, map(pattern.fullmatch, entries)):
        layer = match.groupdict().get("layer", "")
        name, *sources = (template.replace("{}", layer) + match["end"] for template in (rule.name, *templates))
        if all(source in entries for source in sources):
            yield name, sources


def _recipes(name: str, rule: GgufTensor, sources: tuple[Entry, ...]) -> Iterator[tuple[str, _Recipe]]:
    if "{expert}" not in name:
        yield name, _Recipe(rule, sources)
        return
    for expert in range(sources[0].shape[0]):
        yield name.format(expert=expert), _Recipe(rule, tuple(source.part(expert) for source in sources))
