"""A family with its weights: taken stock of first, then loaded, then adapted on request."""

import math
import threading
from collections import OrderedDict
from collections.abc import Collection, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from functools import reduce

import torch

from omnizoo.checkpoint import Checkpoint, Files, TensorFiles
from omnizoo.kernels import Kernels, Quantization, packed_bytes
from omnizoo.layers import Weights
from omnizoo.layers.weights import WeightSource
from omnizoo.model.custom_decoder import CustomDecoder, CustomModules
from omnizoo.model.decoder import Decoder
from omnizoo.model.decoder_weights import DecoderModules
from omnizoo.model.loading.adapter import AdaptedWeights
from omnizoo.model.loading.adapter_files import passed_over, tensor_paths
from omnizoo.model.loading.formats import Formats
from omnizoo.model.loading.shard import Shard
from omnizoo.model.loading.store import Inventory, RandomTensors, StoredTensors, Tensors, WeightStore
from omnizoo.plugin import DecoderSpec, Encoder, Family
from omnizoo.types import EngineError, Kind

_ADAPTERS_KEPT = 16


@dataclass(kw_only=True, eq=False)
class Variant:
    """The model as a request sees it: the base, or the base under one adapter."""

    decoder: DecoderModules
    encoders: Mapping[Kind, Encoder]
    identity: bytes = b""
    encoder_identities: Mapping[Kind, bytes] = field(default_factory=dict)
    """The identity again, for each kind of media whose encoder the adapter changes."""
    warnings: tuple[str, ...] = ()


class Blueprint:
    """The tensors that a family reads, found by building it on zeros and checked against the checkpoint."""

    def __init__(self, family: Family, checkpoint: Checkpoint, *, dummy: bool) -> None:
        self.family = family
        self.checkpoint = checkpoint
        self.is_dummy = dummy
        self.tensors: Tensors = (
            RandomTensors(stored_dtype(checkpoint)) if dummy else StoredTensors(checkpoint.tensors, family.aliases)
        )
        head, embedding = f"{family.decoder.names.head}.weight", f"{family.decoder.names.embedding}.weight"
        self.ties = {head: embedding} if family.decoder.tied and not self.tensors.has(head) else {}
        self.decoder = Inventory(self.ties)
        _build_decoder(family, Weights(self.decoder), family.decoder)
        self.encoders: dict[Kind, Inventory] = {}
        for modality in family.modalities:
            self.encoders[modality.kind] = Inventory(self.ties)
            modality.encoder(Weights(self.encoders[modality.kind]))
        self.shapes = {n: s for part in (self.decoder, *self.encoders.values()) for n, s in part.shapes.items()}
        if isinstance(self.tensors, StoredTensors):
            self.tensors.check(self.shapes, family.unused_tensors, checkpoint.files.name)

    def shard(self, rank: int = 0, size: int = 1) -> Shard:
        return Shard(self.family.decoder, rank, size, {name for part in self.encoders.values() for name in part.shapes})

    def weight_bytes(
        self, kinds: Collection[Kind], formats: Formats, vector_dtype: torch.dtype, shard: Shard | None = None
    ) -> int:
        """Of the decoder, or a shard of it, and the encoders of these kinds."""
        shard, decoder = shard or self.shard(), self.decoder
        if shard.size > 1:
            DecoderModules(Weights(decoder := Inventory(self.ties)), shard.spec)
        parts = (decoder, *(self.encoders[kind] for kind in kinds))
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


def _build_decoder(family: Family, weights: Weights, spec: DecoderSpec) -> DecoderModules:
    if family.decoder_module is None:
        return DecoderModules(weights, spec)
    return CustomModules(weights, spec, family.decoder_module(weights))


def stored_dtype(checkpoint: Checkpoint) -> torch.dtype:
    """The type that the config says the weights have."""
    name = checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype")
    return {"float32": torch.float32, "float16": torch.float16}.get(str(name), torch.bfloat16)


class Model:
    """The decoder, and the encoders of `kinds`."""

    def __init__(
        self,
        blueprint: Blueprint,
        kinds: Collection[Kind],
        kernels: Kernels,
        matrix_dtype: torch.dtype | None,
        quantization: Quantization | None = None,
        shard: Shard | None = None,
    ) -> None:
        self.family = family = blueprint.family
        self.kernels = kernels
        self._checkpoint, self._tensors = blueprint.checkpoint, blueprint.tensors
        formats = Formats(family.decoder, matrix_dtype, quantization)
        self._store = WeightStore(blueprint.tensors, blueprint.ties, kernels, formats, shard or blueprint.shard())
        self._factories = {modality.kind: modality.encoder for modality in family.modalities if modality.kind in kinds}
        weights = Weights(self._store)
        built = {factory: factory(weights) for factory in dict.fromkeys(self._factories.values())}
        encoders = {kind: built[factory] for kind, factory in self._factories.items()}
        self.base = Variant(decoder=self._decoder_modules(self._store), encoders=encoders)
        is_custom = family.decoder_module is not None
        self.decoder = CustomDecoder(family.decoder, kernels) if is_custom else Decoder(self.base.decoder, kernels)
        self._tensors.close()
        loaded = {name for kind in kinds for name in blueprint.encoders[kind].shapes} | set(blueprint.decoder.shapes)
        self._idle_modules = {name.rpartition(".")[0] for name in set(blueprint.shapes) - loaded}
        self._adapters: OrderedDict[object, Variant] = OrderedDict()
        self._adapters_lock = threading.Lock()
        self._is_closed = False

    def adapted(self, files: Files) -> Variant:
        """The model under this adapter, which is read again if its files have changed."""
        paths = tensor_paths(files)  # downloaded before any other adapter must wait
        stats = [file.stat() for file in (files.path("adapter_config.json"), *paths)]
        version = (files.folder.resolve(), *((s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in stats))
        with self._adapters_lock:
            if self._is_closed:
                raise EngineError("The engine was shut down.")
            if version not in self._adapters:
                notes = passed_over(files, self._checkpoint, self.family)
                with closing(self._tensors):
                    adapter = AdaptedWeights(self._store, files, TensorFiles(paths), self.family.aliases, notes)
                    self._adapters[version] = self._build(adapter)
                if len(self._adapters) > _ADAPTERS_KEPT:
                    self._adapters.popitem(last=False)
            self._adapters.move_to_end(version)
            return self._adapters[version]

    @property
    def is_lost(self) -> bool:
        """Whether a part that lives in another process is gone."""
        return False

    def close(self) -> None:
        """Let go of the weights, once the engine has stopped, whoever still refers to the model or a variant."""
        with self._adapters_lock:
            for variant in (self.base, *self._adapters.values()):
                del variant.decoder, variant.encoders
            del self.decoder, self._store
            self._is_closed = True

    def _decoder_modules(self, source: WeightSource) -> DecoderModules:
        return _build_decoder(self.family, Weights(source), self._store.shard.spec)

    def _build(self, adapter: AdaptedWeights) -> Variant:
        weights = Weights(adapter)
        changed: dict[Kind, Encoder] = {}
        for factory in dict.fromkeys(self._factories.values()):
            reads_before = adapter.num_reads
            encoder = factory(weights)
            if adapter.num_reads > reads_before:
                changed |= {kind: encoder for kind, own in self._factories.items() if own == factory}
        decoder = self._decoder_modules(adapter)
        adapter.check_all_applied(self._idle_modules, self.family.unused_tensors)
        return Variant(
            decoder=decoder,
            encoders={**self.base.encoders, **changed},
            identity=adapter.identity,
            encoder_identities=dict.fromkeys(changed, adapter.identity),
            warnings=adapter.warnings,
        )
