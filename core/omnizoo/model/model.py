"""A family with its weights, as loaded and under each adapter."""

import gc
import threading
import weakref
from collections import OrderedDict
from collections.abc import Collection, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field

import torch

from omnizoo.checkpoint import Files, TensorFiles
from omnizoo.kernels import Kernels, Quantization
from omnizoo.layers import Weights
from omnizoo.layers.weights import WeightSource
from omnizoo.model.architecture import Architecture, DecoderModules
from omnizoo.model.decoder import Decoder
from omnizoo.model.drafting import DraftingDecoder
from omnizoo.model.loading.adapter import AdaptedWeights
from omnizoo.model.loading.adapter_files import passed_over, tensor_paths
from omnizoo.model.loading.blueprint import Blueprint
from omnizoo.model.loading.disk_cache import DiskCache
from omnizoo.model.loading.formats import Formats
from omnizoo.model.loading.shard import Shard
from omnizoo.model.loading.store import WeightStore
from omnizoo.plugin import Encoder
from omnizoo.quota import BusyError, Claim, Quota
from omnizoo.types import EngineError, InputError, Kind

_ADAPTERS_KEPT = 16


@dataclass(kw_only=True, eq=False)
class Variant:
    """The model as a request sees it: the base, or the base under one adapter."""

    decoder: DecoderModules
    encoders: Mapping[Kind, Encoder]
    identity: bytes = b""
    encoder_identities: Mapping[Kind, bytes] = field(default_factory=dict)
    """The identity again, for each kind of media whose encoder the adapter changes."""
    reuses_rows: bool = True
    """False where its encoders' rows depend on more than their item."""
    warnings: tuple[str, ...] = ()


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
        cache: DiskCache | None = None,
    ) -> None:
        self.family = family = blueprint.family
        self.kernels = kernels
        self._checkpoint, self._tensors = blueprint.checkpoint, blueprint.tensors
        formats = Formats(family.decoder, matrix_dtype, quantization)
        self._store = WeightStore(
            blueprint.tensors, blueprint.ties, kernels, formats, shard or blueprint.shard(), cache
        )
        self._factories = {modality.kind: modality.encoder for modality in family.modalities if modality.kind in kinds}
        weights = Weights(self._store)
        built = {factory: factory(weights) for factory in dict.fromkeys(self._factories.values())}
        encoders = {kind: built[factory] for kind, factory in self._factories.items()}
        architecture = self._store.shard.decoder
        self.base = Variant(decoder=(modules := self._load(architecture, self._store)), encoders=encoders)
        self.decoder: Decoder = (
            DraftingDecoder(architecture, modules, self._load(architecture.drafting_head, self._store), kernels)
            if architecture.drafting_head
            else Decoder(architecture, modules, kernels)
        )
        self._tensors.close()
        self._store.fill_cache()
        loaded = {name for kind in kinds for name in blueprint.encoders[kind].shapes} | set(blueprint.decoder.shapes)
        self._idle_modules = {name.rpartition(".")[0] for name in set(blueprint.shapes) - loaded}
        self._adapters: OrderedDict[object, Variant] = OrderedDict()
        self._loaded = weakref.WeakValueDictionary[object, Variant]()
        """Those too that were let go, and that a request still uses."""
        self._adapters_lock = threading.Lock()
        self._is_closed = False

    def adapted(self, files: Files, room: Quota | None = None) -> Variant:
        """The model under this adapter, which is kept within `room`, and read again if its files have changed."""
        paths = tensor_paths(files)  # downloaded before any other adapter must wait
        stats = [file.stat() for file in (files.path("adapter_config.json"), *paths)]
        version = (files.folder.resolve(), *((s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in stats))
        with self._adapters_lock:
            if self._is_closed:
                raise EngineError("The engine was shut down.")
            if (variant := self._loaded.get(version)) is None:
                notes = passed_over(files, self._checkpoint, self.family)
                with closing(self._tensors), ExitStack() as unless_built:
                    adapter = AdaptedWeights(self._store, files, TensorFiles(paths), self.family.aliases, notes)
                    if room is None:
                        return self._build(adapter)
                    claim = unless_built.enter_context(self._make_room(adapter, room))
                    self._loaded[version] = variant = self._build(adapter)
                    weakref.finalize(variant, claim.release)
                    unless_built.pop_all()
            self._adapters[version] = variant
            self._adapters.move_to_end(version)
            if len(self._adapters) > _ADAPTERS_KEPT:
                self._adapters.popitem(last=False)
            return variant

    @property
    def is_lost(self) -> bool:
        """Whether a part that lives in another process is gone."""
        return False

    def abandon(self, reason: str) -> None:
        """From any thread, end the parts that live in other processes, and with them every wait for one."""

    def close(self) -> None:
        """Let go of the weights, once the engine has stopped, whoever still refers to the model or a variant."""
        with self._adapters_lock:
            for variant in (self.base, *self._loaded.values()):
                del variant.decoder, variant.encoders
            del self.decoder, self._store
            self._is_closed = True

    def _make_room(self, adapter: AdaptedWeights, room: Quota) -> Claim:
        """An adapter that is let go stays in memory while a request uses it."""
        finding = f"{adapter.label} takes {adapter.num_bytes:,} bytes, and adapters have {room.largest_claim:,}"
        if adapter.num_bytes > room.largest_claim:
            raise InputError(f"{finding} in the memory plan. Raise lora_memory_bytes.")
        while not (claim := room.claim_now(adapter.num_bytes)) and self._adapters:
            self._adapters.popitem(last=False)
        if not claim:
            gc.collect()
        if not (claim := claim or room.claim_now(adapter.num_bytes)):
            raise BusyError(
                f"{finding}, of which those in use leave too little. Send it once their requests have ended, in a "
                "call of its own, or raise lora_memory_bytes."
            )
        return claim

    def _load(self, architecture: Architecture, source: WeightSource) -> DecoderModules:
        return architecture.load(source)

    def _build(self, adapter: AdaptedWeights) -> Variant:
        weights = Weights(adapter)
        changed: dict[Kind, Encoder] = {}
        for factory in dict.fromkeys(self._factories.values()):
            reads_before = adapter.num_reads
            encoder = factory(weights)
            if adapter.num_reads > reads_before:
                changed |= {kind: encoder for kind, own in self._factories.items() if own == factory}
        decoder = self._load(self._store.shard.decoder, adapter)
        adapter.check_all_applied(self._idle_modules, self.family.unused_tensors)
        return Variant(
            decoder=decoder,
            encoders={**self.base.encoders, **changed},
            identity=adapter.identity,
            encoder_identities=dict.fromkeys(changed, adapter.identity),
            warnings=adapter.warnings,
        )
