"""Which tensors a family reads, and what they will take, known before any is loaded."""

import math
from collections.abc import Collection
from functools import reduce

import torch

from omnizoo.checkpoint import Checkpoint
from omnizoo.kernels import packed_bytes
from omnizoo.layers import Weights
from omnizoo.model.architecture import Architecture
from omnizoo.model.loading.formats import Formats
from omnizoo.model.loading.shard import Shard
from omnizoo.model.loading.store import MetaWeights, RandomTensors, StoredTensors, Tensors
from omnizoo.plugin import Family
from omnizoo.types import Kind


class Blueprint:
    """Found by building the family on zeros, and checked against the checkpoint."""

    def __init__(self, family: Family, checkpoint: Checkpoint, *, dummy: bool) -> None:
        self.family = family
        self.checkpoint = checkpoint
        self.is_dummy = dummy
        self.architecture = Architecture.of(family)
        self.tensors: Tensors = (
            RandomTensors(stored_dtype(checkpoint)) if dummy else StoredTensors(checkpoint.tensors, family.aliases)
        )
        head, embedding = f"{family.decoder.names.head}.weight", f"{family.decoder.names.embedding}.weight"
        self.ties = {head: embedding} if family.decoder.tied and not self.tensors.has(head) else {}
        self.decoder = MetaWeights(self.ties)
        self.architecture.load(self.decoder)
        self._listed = self.architecture.blocks, self.decoder
        self.encoders: dict[Kind, MetaWeights] = {}
        for modality in family.modalities:
            self.encoders[modality.kind] = MetaWeights(self.ties)
            modality.encoder(Weights(self.encoders[modality.kind]))
        parts = (self.decoder, *self.encoders.values())
        self.tensors.separate(list(dict.fromkeys(layout for part in parts for layout in part.experts)))
        self.shapes = {n: s for part in parts for n, s in part.shapes.items()}
        """As they are asked for: experts one by one, however they are stored."""
        if isinstance(self.tensors, StoredTensors):
            self.tensors.check(self.shapes, family.unused_tensors, checkpoint.files.name)

    def shard(self, rank: int = 0, size: int = 1) -> Shard:
        return Shard(self.architecture, rank, size, {name for part in self.encoders.values() for name in part.shapes})

    def weight_bytes(
        self, kinds: Collection[Kind], formats: Formats, vector_dtype: torch.dtype, shard: Shard | None = None
    ) -> int:
        """Of the decoder, or a shard of it, and the encoders of these kinds."""
        shard = shard or self.shard()
        parts = (self._tensors_of(shard), *(self.encoders[kind] for kind in kinds))
        shapes = {name: shape for part in parts for name, shape in part.shapes.items()}
        vectors = set(shapes)
        total = 0
        for spec, matrix in {spec: matrix for part in parts for spec, matrix in part.matrices.items()}.items():
            names = [name for name, _ in spec.shapes]
            vectors.difference_update(names)
            dtype = formats.dtype or reduce(torch.promote_types, map(self.tensors.dtype, names))
            outputs = len(shard.tokens) if names[0] in shard.by_vocabulary else matrix.num_outputs
            total += packed_bytes(outputs, matrix.num_inputs, dtype, formats.quantization_of(spec))
        return total + sum(math.prod(shapes[name]) for name in vectors) * vector_dtype.itemsize

    def _tensors_of(self, shard: Shard) -> MetaWeights:
        """Ranks mostly have the same shapes, and listing a large mixture's takes a second."""
        if self._listed[0] != shard.decoder.blocks:
            shard.decoder.load(decoder := MetaWeights(self.ties))
            self._listed = shard.decoder.blocks, decoder
        return self._listed[1]


def stored_dtype(checkpoint: Checkpoint) -> torch.dtype:
    """The type that the config says the weights have."""
    name = checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype")
    return {"float32": torch.float32, "float16": torch.float16}.get(str(name), torch.bfloat16)
