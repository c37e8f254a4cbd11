"""Which part of the decoder's tensors one rank holds under tensor parallelism."""

from collections.abc import Callable, Collection

import torch
from torch import Tensor

from omnizoo.blocks.block import Cut, share_of
from omnizoo.blocks.stacked_experts import UnsummedCut
from omnizoo.checkpoint import Shape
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
        blocks = []
        for prefix, block in whole.blocks:
            own, cuts = block.shard(rank, size)
            blocks.append((prefix, own))
            for module, cut in cuts.items():
                self._cuts[f"{prefix}.{module}"] = cut
                if cut.axis and not isinstance(cut, UnsummedCut):
                    self.summed.add(f"{prefix}.{module}.weight")
        self.decoder = Architecture(spec, blocks)
        if shared := sorted(filter(self._cut_of, encoder_tensors)):
            raise InputError(f"An encoder needs the whole of {shared[0]}, so tensor_parallel_size must be 1.")
        tables = {f"{spec.names.embedding}.weight", f"{spec.names.head}.weight"}
        if tables.isdisjoint(encoder_tensors):  # an encoder runs on one rank alone
            self.by_vocabulary = tables
            self._cuts |= dict.fromkeys(tables, Cut(0, [(spec.vocab_size, self.tokens)]))

    def read(self, read_whole: Callable[[str, Shape], Tensor], name: str, shape: Shape) -> Tensor:
        """This rank's part of a tensor. Of a mapped file, nothing else is copied."""
        if (cut := self._cut_of(name)) is None:
            return read_whole(name, shape)
        axis, sections = cut
        widths = [width for width, _ in sections]
        whole = read_whole(name, (*shape[:axis], sum(widths), *shape[axis + 1 :])).split(widths, axis)
        parts = [part.narrow(axis, own.start, len(own)) for part, (_, own) in zip(whole, sections, strict=True)]
        return parts[0] if len(parts) == 1 else torch.cat(parts, axis)

    def _cut_of(self, name: str) -> Cut | None:
        for axis, tensors in enumerate(_TENSORS_BY_AXIS):
            for tensor in tensors:
                if (cut := self._cuts.get(name.removesuffix(f".{tensor}"))) and cut.axis == axis:
                    return cut
        return self._cuts.get(name)


def _check_size(decoder: Architecture, size: int) -> None:
    blocks = [block for _, block in decoder.blocks]

    def obstacle(size: int) -> str | None:
        found = next(filter(None, (block.indivisible(size) for block in blocks)), None)
        return found or ("vocabulary" if size > decoder.spec.vocab_size else None)

    if what := obstacle(size):
        sizes = ", ".join(str(other) for other in range(1, _MOST_RANKS + 1) if not obstacle(other))
        raise InputError(
            f"tensor_parallel_size={size} does not divide this model's {what}. The sizes that do: {sizes}."
        )
