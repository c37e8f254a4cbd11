"""Which part of the decoder's tensors one rank holds under tensor parallelism."""

import math
from collections.abc import Callable, Collection
from itertools import accumulate, chain

import torch

from omnizoo.blocks.block import Cut, share_of
from omnizoo.blocks.stacked_experts import UnsummedCut
from omnizoo.checkpoint import Shape
from omnizoo.checkpoint.tensors import Weight
from omnizoo.kernels import QuantizedWeight, WeightScheme
from omnizoo.kernels.prequantized import MIN_GROUP
from omnizoo.model.architecture import Architecture
from omnizoo.types import InputError

_TENSORS_BY_AXIS = (("weight", "bias", "lora_B.weight"), ("weight", "lora_A.weight"))
_MOST_RANKS = 128


class Shard:
    """The blocks say how they are cut. Rank 0 of 1 holds everything."""

    def __init__(
        self, whole: Architecture, rank: int = 0, size: int = 1, encoder_tensors: Collection[str] = ()
    ) -> None:
        spec = whole.spec
        self.rank, self.size, self.tokens = rank, size, share_of(spec.vocab_size, rank, size)
        self.decoder = whole
        """What this rank runs."""
        self.summed: set[str] = set()
        """Weights that are cut by inputs, so that the ranks' products must be added up."""
        self.by_vocabulary: set[str] = set()
        """Weights of which this rank has the rows of its `tokens`."""
        self._cuts: dict[str, Cut] = {}
        """By the name of a module, or of a single tensor."""
        if size == 1:
            return
        _check_size(whole, size)
        self.decoder = self._part_of(whole)
        if shared := sorted(filter(self._cut_of, encoder_tensors)):
            raise InputError(f"An encoder needs the whole of {shared[0]}, so tensor_parallel_size must be 1.")
        tables = {f"{spec.names.embedding}.weight", f"{spec.names.head}.weight"}
        if tables.isdisjoint(encoder_tensors):  # an encoder runs on one rank alone
            self.by_vocabulary = tables
            self._cuts |= dict.fromkeys(tables, Cut(0, [(spec.vocab_size, self.tokens)]))

    def read(self, read_whole: Callable[[str, Shape], Weight], name: str, shape: Shape) -> Weight:
        """This rank's part of a tensor. Of a mapped file, nothing else is copied."""
        if (cut := self._cut_of(name)) is None:
            return read_whole(name, shape)
        axis, sections = cut
        widths = [width for width, _ in sections]
        whole, runs = read_whole(name, (*shape[:axis], sum(widths), *shape[axis + 1 :])), _runs(cut)
        if isinstance(whole, QuantizedWeight):
            own = slice(runs[0].start, runs[0].stop) if len(runs) == 1 else torch.tensor([*chain(*runs)])
            return whole.take_columns(own) if axis else whole.take_rows(own)
        parts = [whole.narrow(axis, run.start, len(run)) for run in runs]
        return parts[0] if len(parts) == 1 else torch.cat(parts, axis)

    def quantized_bytes(self, name: str, scheme: WeightScheme, outputs: int, inputs: int) -> int:
        """Of this rank's part of a quantised weight. Groups that are cut become smaller, and may need filling up."""
        cut = self._cut_of(name)
        if cut is None or not cut.axis or scheme.group_size is None:
            return scheme.packed_bytes(outputs, inputs)
        runs, whole = _runs(cut), sum(width for width, _ in cut.sections)
        own = scheme.cut(math.gcd(*(run.start for run in runs), *map(len, runs[:-1])))
        cut_groups = -(-whole // scheme.group_size) if scheme.has_order else 2 * len(runs) * own.has_order
        return own.packed_bytes(outputs, inputs + cut_groups * (MIN_GROUP - 1))

    def _part_of(self, whole: Architecture) -> Architecture:
        blocks = []
        for prefix, block in whole.blocks:
            own, cuts = block.shard(self.rank, self.size)
            blocks.append((prefix, own))
            for module, cut in cuts.items():
                self._cuts[f"{prefix}.{module}"] = cut
                if cut.axis and not isinstance(cut, UnsummedCut):
                    self.summed.add(f"{prefix}.{module}.weight")
        return Architecture(whole.spec, blocks, whole.drafting_head and self._part_of(whole.drafting_head))

    def _cut_of(self, name: str) -> Cut | None:
        for axis, tensors in enumerate(_TENSORS_BY_AXIS):
            for tensor in tensors:
                if (cut := self._cuts.get(name.removesuffix(f".{tensor}"))) and cut.axis == axis:
                    return cut
        return self._cuts.get(name)


def _runs(cut: Cut) -> list[range]:
    """What a rank holds, counted along the whole axis."""
    starts = accumulate((width for width, _ in cut.sections), initial=0)
    return [range(start + own.start, start + own.stop) for start, (_, own) in zip(starts, cut.sections, strict=False)]


def _check_size(decoder: Architecture, size: int) -> None:
    blocks = [block for part in (decoder, decoder.drafting_head) if part for _, block in part.blocks]

    def obstacle(size: int) -> str | None:
        found = next(filter(None, (block.indivisible(size) for block in blocks)), None)
        return found or ("vocabulary" if size > decoder.spec.vocab_size else None)

    if what := obstacle(size):
        sizes = ", ".join(str(other) for other in range(1, _MOST_RANKS + 1) if not obstacle(other))
        raise InputError(
            f"tensor_parallel_size={size} does not divide this model's {what}. The sizes that do: {sizes}."
        )
