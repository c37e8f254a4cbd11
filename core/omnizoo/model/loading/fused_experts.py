"""Experts that are stored as one tensor for a whole layer, seen as the separate modules that their block asks for."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from omnizoo.checkpoint import Shape, TensorFiles
from omnizoo.checkpoint.tensors import Weight
from omnizoo.types import InputError

_ALL = slice(None)


class Part(NamedTuple):
    """One expert's matrix within a tensor."""

    source: str
    shape: Shape
    place: tuple[int | slice, ...]
    transposed: bool
    fused: str
    """`gate_up_proj` or `down_proj`: the tensor that it is part of, or updates."""

    def read(self, files: TensorFiles, stored_name: str) -> Weight:
        return (files.read_transposed if self.transposed else files.read)(stored_name, self.place)


class FusedLayout(NamedTuple):
    """One layer's `gate_up_proj` and `down_proj`, which have an axis for the experts."""

    module: str
    num_experts: int
    width: int
    hidden_size: int
    modules: tuple[str, str, str]
    """The gate, values and output of an expert, as its block names them."""

    def shapes(self, transposed: bool) -> dict[str, Shape]:
        """An expert is `[outputs, inputs]`, or the other way round if `transposed`."""
        return {
            f"{self.module}.{name}": (self.num_experts, *(sides[::-1] if transposed else sides))
            for name, sides in self._sides.items()
        }

    def is_transposed(self, stored: Mapping[str, Shape]) -> bool:
        """The two tensors cannot both be square, so between them they always tell."""
        plain, transposed = (len(self.shapes(way).items() & stored.items()) for way in (False, True))
        return transposed > plain

    def weights(self, transposed: bool) -> Iterator[tuple[str, Part]]:
        for expert, module, fused, rows in self._modules():
            place = (expert, _ALL, rows) if transposed else (expert, rows)
            shape = (rows.stop - rows.start, self._sides[fused][1])
            yield f"{module}.weight", Part(f"{self.module}.{fused}", shape, place, transposed, fused)

    def low_rank_factors(self, pairs: Mapping[str, tuple[Shape, Shape]], label: str) -> Iterator[tuple[str, Part]]:
        """From PEFT's `target_parameters`. `pairs` has the shapes of `lora_A` and `lora_B` under each prefix.

        The names do not say which tensor a pair updates, nor whether `B @ A` is `[outputs, inputs]` or transposed,
        which depends on the releases of PEFT and transformers that trained it. Only the shapes do.
        """
        readings = {way: found for way in (False, True) if (found := self._updated_by(pairs, way))}
        if len(readings) != 1:
            fault = "are square, so it is not known which way round they apply" if readings else "have other sizes"
            raise InputError(
                f"{label} has target_parameters whose updates of {self.module} {fault}. "
                "Check that it was trained for this model, or merge it into the weights."
            )
        ((transposed, prefixes),) = readings.items()
        for expert, module, fused, rows in self._modules():
            if prefix := prefixes.get(fused):
                rank = pairs[prefix][0][0] // self.num_experts
                # In A an expert's ranks lie together, and in B the experts take turns.
                a, in_a = f"{prefix}.lora_A.weight", slice(expert * rank, (expert + 1) * rank)
                b, in_b = f"{prefix}.lora_B.weight", slice(expert, None, self.num_experts)
                down, up = (rank, self._sides[fused][1]), (rows.stop - rows.start, rank)
                if transposed:
                    parts = Part(b, down, (_ALL, in_b), True, fused), Part(a, up, (in_a, rows), True, fused)
                else:
                    parts = Part(a, down, (in_a,), False, fused), Part(b, up, (rows, in_b), False, fused)
                yield from zip((f"{module}.lora_A.weight", f"{module}.lora_B.weight"), parts, strict=True)

    def _updated_by(self, pairs: Mapping[str, tuple[Shape, Shape]], transposed: bool) -> dict[str, str]:
        """The prefix that updates each tensor. Empty unless every pair fits one."""
        found = {}
        for fused, sides in self._sides.items():
            rows, columns = sides[::-1] if transposed else sides
            for prefix, (a, b) in pairs.items():
                if a[1:] == (columns,) and b == (rows, a[0]) and a[0] and a[0] % self.num_experts == 0:
                    found[fused] = prefix
        return found if len(found) == len(pairs) else {}

    def _modules(self) -> Iterator[tuple[int, str, str, slice]]:
        """Each with its expert, the fused tensor that holds it, and its outputs there."""
        for expert in range(self.num_experts):
            gate, up, down = (f"{self.module}.{expert}.{name}" for name in self.modules)
            yield expert, gate, "gate_up_proj", slice(0, self.width)
            yield expert, up, "gate_up_proj", slice(self.width, 2 * self.width)
            yield expert, down, "down_proj", slice(0, self.hidden_size)

    @property
    def _sides(self) -> dict[str, tuple[int, int]]:
        return {"gate_up_proj": (2 * self.width, self.hidden_size), "down_proj": (self.hidden_size, self.width)}
