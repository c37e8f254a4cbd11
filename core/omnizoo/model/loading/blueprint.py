"""Which tensors a family reads, and what they will take, known before any is loaded."""

import math
from collections.abc import Collection
from contextlib import closing
from functools import partial, reduce

import torch

from omnizoo.blocks.experts import Experts
from omnizoo.checkpoint import Checkpoint
from omnizoo.checkpoint.schemes import method_of
from omnizoo.kernels import Matrix, WeightScheme, packed_bytes
from omnizoo.kernels.refined import FINER
from omnizoo.layers import Weights
from omnizoo.layers.weights import MatrixSpec
from omnizoo.model.architecture import Architecture
from omnizoo.model.loading.formats import Formats, stays_quantized
from omnizoo.model.loading.shard import Shard
from omnizoo.model.loading.store import MetaWeights, RandomTensors, StoredTensors, Tensors, canonical_name
from omnizoo.plugin import Family
from omnizoo.types import Kind


class Blueprint:
    """Found by building the family on zeros, and checked against the checkpoint."""

    def __init__(self, family: Family, checkpoint: Checkpoint, *, dummy: bool, drafts: bool = False) -> None:
        """With `drafts` it includes the drafting head, if the checkpoint has one."""
        self.family = family
        self.checkpoint = checkpoint
        self.is_dummy = dummy
        self.architecture = Architecture.of(family)
        stored = None if dummy else StoredTensors(checkpoint.tensors, family.aliases)
        head, embedding = f"{family.decoder.names.head}.weight", f"{family.decoder.names.embedding}.weight"
        self.ties = {head: embedding} if family.decoder.tied and not (stored and stored.has(head)) else {}
        if drafts and (own := family.drafting_head) and (not stored or stored.has(f"{own.projection}.weight")):
            self.architecture = self.architecture.with_drafting_head(own)
        self.decoder = self._list(self.architecture, self.architecture.drafting_head)
        self._listed = self.architecture.blocks, self.decoder
        self.encoders: dict[Kind, MetaWeights] = {}
        for modality in family.modalities:
            self.encoders[modality.kind] = MetaWeights(self.ties)
            modality.encoder(Weights(self.encoders[modality.kind]))
        parts = (self.decoder, *self.encoders.values())
        self.tensors: Tensors = stored or RandomTensors(stored_dtype(checkpoint), self._expected_schemes())
        self.tensors.separate(list(dict.fromkeys(layout for part in parts for layout in part.experts)))
        self.shapes = {n: s for part in parts for n, s in part.shapes.items()}
        """As they are asked for: experts one by one, however they are stored."""
        if stored:
            with closing(stored):
                stored.check(self.shapes, family.unused_tensors, checkpoint.files.name)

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
            vectors.difference_update(name for name, _ in spec.shapes)
            total += self._matrix_bytes(spec, matrix, formats, shard)
        return total + sum(math.prod(shapes[name]) for name in vectors) * vector_dtype.itemsize

    def drafting_cost(self, formats: Formats) -> float:
        """The weights that a drafted token reads, as a share of those that a decoded one does."""
        decoder, head, shard = self.architecture, self.architecture.drafting_head, self.shard()
        assert head
        blocks, embedding = (*decoder.blocks, *head.blocks), f"{decoder.spec.names.embedding}.weight"
        taken = {f"{at}.{own.name}": own.num_taken / own.num_experts for at, own in blocks if isinstance(own, Experts)}
        sizes = {
            spec: self._matrix_bytes(spec, matrix, formats, shard) * taken.get(name.partition(".experts.")[0], 1)
            for spec, matrix in self.decoder.matrices.items()
            if (name := spec.shapes[0][0]) != embedding or self.ties
        }
        drafting = sum(sizes.get(spec, 0) for spec in self._list(head).matrices)
        shared = sum(sizes[spec] for spec in self._list(Architecture(head.spec, head.blocks[-1:])).matrices)
        return drafting / (sum(sizes.values()) - drafting + shared)

    def _matrix_bytes(self, spec: MatrixSpec, matrix: Matrix, formats: Formats, shard: Shard) -> int:
        names, inputs = [name for name, _ in spec.shapes], matrix.num_inputs
        schemes = [self.tensors.scheme(name) for name in names]
        outputs = len(shard.tokens) if names[0] in shard.by_vocabulary else matrix.num_outputs
        if not any(schemes) or not stays_quantized(spec):
            dtype = formats.dtype or reduce(torch.promote_types, map(self.tensors.dtype, names))
            rounding, finer = None if any(schemes) else formats.quantization_of(spec), spec.sensitive_rows
            finer_bytes = packed_bytes(finer, inputs, dtype, rounding and FINER[rounding])
            return packed_bytes(outputs - finer, inputs, dtype, rounding) + finer_bytes
        heights = [shape[0] for _, shape in spec.shapes] if len(names) > 1 else [outputs]
        return sum(
            shard.quantized_bytes(name, scheme, height, inputs)
            if scheme
            else packed_bytes(height, inputs, formats.dtype or self.tensors.dtype(name))
            for name, scheme, height in zip(names, schemes, heights, strict=True)
        )

    def _expected_schemes(self) -> dict[str, WeightScheme]:
        """Without tensors to ask: quantisers take the matrices of the decoder's layers, but for those they name."""
        if (method := method_of(self.checkpoint.config, self.checkpoint.files.name)) is None:
            return {}
        matrices = (name for spec in filter(stays_quantized, self.decoder.matrices) for name, _ in spec.shapes)
        is_spared = method.sparing(partial(canonical_name, aliases=self.family.aliases))
        return {
            name: method.usual_scheme
            for name in matrices
            if name.startswith(f"{self.family.decoder.names.layers}.")
            and len(self.decoder.shapes[name]) == 2
            and not is_spared(name.removesuffix(".weight"))
        }

    def _tensors_of(self, shard: Shard) -> MetaWeights:
        """Ranks mostly have the same shapes, and listing a large mixture's takes a second."""
        if self._listed[0] != shard.decoder.blocks:
            self._listed = shard.decoder.blocks, self._list(shard.decoder, shard.decoder.drafting_head)
        return self._listed[1]

    def _list(self, *parts: Architecture | None) -> MetaWeights:
        listed = MetaWeights(self.ties)
        for part in filter(None, parts):
            part.load(listed)
        return listed


def stored_dtype(checkpoint: Checkpoint) -> torch.dtype:
    """The type that the config says the weights have."""
    name = checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype")
    return {"float32": torch.float32, "float16": torch.float16}.get(str(name), torch.bfloat16)
