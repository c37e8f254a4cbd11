"""Which part of the decoder's tensors one rank holds under tensor parallelism."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from omnizoo.checkpoint import Shape
from omnizoo.plugin import DecoderSpec
from omnizoo.types import InputError


class _Cut(NamedTuple):
    """Along `axis`, a tensor is made of sections, such as queries, keys and values. A rank keeps a range of each."""

    axis: int
    sections: Sequence[tuple[int, range]]


def share_of(count: int, rank: int, size: int) -> range:
    """As even a share as there is. With fewer things than ranks, neighbours hold the same one."""
    start = count * rank // size
    return range(start, max(count * (rank + 1) // size, start + 1))


class Shard:
    """Products that widen are cut by outputs, and those that follow them by inputs. Rank 0 of 1 holds everything."""

    def __init__(self, whole: DecoderSpec, rank: int = 0, size: int = 1, encoder_tensors: Collection[str] = ()) -> None:
        _check_size(whole, size)
        counts = (whole.num_heads, whole.num_kv_heads, whole.mlp_size, whole.vocab_size)
        heads, kv_heads, channels, self.tokens = (share_of(count, rank, size) for count in counts)
        self.rank, self.size = rank, size
        self.spec = replace(whole, num_heads=len(heads), num_kv_heads=len(kv_heads), mlp_size=len(channels))
        """The decoder that this rank runs."""
        self.summed: set[str] = set()
        """Weights that are cut by inputs, so that the ranks' products must be added up."""
        self.by_vocabulary: set[str] = set()
        """Weights of which this rank has the rows of its `tokens`."""
        self._cuts: dict[str, _Cut] = {}
        if size == 1:
            return
        names, width = whole.names, whole.head_size
        queries = (whole.num_heads * width, range(heads.start * width, heads.stop * width))
        keys = (whole.num_kv_heads * width, range(kv_heads.start * width, kv_heads.stop * width))
        mlp = (whole.mlp_size, channels)
        for layer in (f"{names.layers}.{index}" for index in range(whole.num_layers)):
            self._cut_outputs([f"{layer}.{name}" for name in names.qkv], [queries, keys, keys])
            self._cut_inputs(f"{layer}.{names.output}", queries)
            self._cut_outputs([f"{layer}.{name}" for name in names.gate_up], [mlp, mlp])
            self._cut_inputs(f"{layer}.{names.down}", mlp)
        if shared := sorted(self._cuts.keys() & set(encoder_tensors)):
            raise InputError(f"An encoder needs the whole of {shared[0]}, so tensor_parallel_size must be 1.")
        tables = {f"{names.embedding}.weight", f"{names.head}.weight"}
        if tables.isdisjoint(encoder_tensors):  # an encoder runs on one rank alone
            self.by_vocabulary = tables
            self._cuts |= dict.fromkeys(tables, _Cut(0, [(whole.vocab_size, self.tokens)]))

    def read(self, read_whole: Callable[[str, Shape], Tensor], name: str, shape: Shape) -> Tensor:
        """This rank's part of a tensor. Of a mapped file, nothing else is copied."""
        if name not in self._cuts:
            return read_whole(name, shape)
        axis, sections = self._cuts[name]
        widths = [width for width, _ in sections]
        whole = read_whole(name, (*shape[:axis], sum(widths), *shape[axis + 1 :])).split(widths, axis)
        parts = [part.narrow(axis, own.start, len(own)) for part, (_, own) in zip(whole, sections, strict=True)]
        return torch.cat(parts, axis)

    def _cut_outputs(self, modules: Sequence[str], sections: Sequence[tuple[int, range]]) -> None:
        for index, module in enumerate(modules):
            cut = _Cut(0, sections if len(modules) == 1 else [sections[index]])
            self._cuts |= {f"{module}.{name}": cut for name in ("weight", "bias", "lora_B.weight")}

    def _cut_inputs(self, module: str, section: tuple[int, range]) -> None:
        self._cuts |= {f"{module}.{name}": _Cut(1, [section]) for name in ("weight", "lora_A.weight")}
        self.summed.add(f"{module}.weight")


def _check_size(spec: DecoderSpec, size: int) -> None:
    heads, kv_heads = spec.num_heads, spec.num_kv_heads
    divisors = [n for n in range(1, min(heads, spec.mlp_size, spec.vocab_size) + 1) if heads % n == 0]
    sizes = [n for n in divisors if kv_heads % n == 0 or n % kv_heads == 0]
    if size not in sizes:
        raise InputError(
            f"tensor_parallel_size={size} does not divide this model's {heads} attention heads and {kv_heads} KV "
            f"heads. The sizes that do: {', '.join(map(str, sizes))}."
        )
