"""PEFT adapters. One is laid over the base weights as another `WeightSource`, so any layer of any family takes it."""

import hashlib
import json
import math
import re
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from omnizoo.checkpoint import Files, Shape, TensorFiles
from omnizoo.checkpoint.tensors import Weight, widened
from omnizoo.kernels import Matrix
from omnizoo.layers.weights import LowRankUpdate, MatrixSpec
from omnizoo.model.loading.fused_experts import Part
from omnizoo.model.loading.store import WeightStore, canonical_name, list_names, without_matches
from omnizoo.types import InputError

_FLOAT_BYTES = 4
# Settings that change the arithmetic in ways that a low-rank update cannot express.
_UNSUPPORTED_SETTINGS = (
    "alora_invocation_tokens",
    "arrow_config",
    "fan_in_fan_out",
    "kasa_config",
    "layer_replication",
    "lora_bias",
    "trainable_token_indices",
    "use_bdlora",
    "use_dora",
    "use_qalora",
)
# Applied here, told by the tensors themselves, or of use only in training.
_KNOWN_SETTINGS = {
    *("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "ensure_weight_tying"),
    *("target_modules", "exclude_modules", "modules_to_save", "layers_to_transform", "layers_pattern", "bias"),
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode"),
    *("lora_dropout", "init_lora_weights", "qalora_group_size", "megatron_core", "megatron_config", "runtime_config"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config", "velora_config"),
    *("monteclora_config", "lora_dtype", "lorap_lr_ratio", "lorap_emb_lr", "target_parameters"),
}
# Other initialisations, such as PiSSA, also change the base weights, which the adapter's files do not hold.
_SAFE_INITS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
# Of `target_parameters`: a module's own matrix, and fused experts.
_TARGETABLE = ("weight", "gate_up_proj", "down_proj")
# PEFT's wrappers and adapter name show in raw state dicts, and beside biases and whole modules.
_WRAPPERS = re.compile(r"^base_model\.model\.|\.base_layer(?=\.)|\.modules_to_save\.default(?=\.)|(?<=_[AB])\.default")


class AdaptedWeights:
    """The base weights with one adapter's low-rank updates and whole replacement tensors."""

    def __init__(
        self, base: WeightStore, files: Files, tensors: TensorFiles, aliases: Mapping[str, str], notes: Iterable[str]
    ) -> None:
        """`notes` says what else of the adapter's is passed over."""
        self.kernels = base.kernels
        self.folder = files.folder.resolve()
        self.num_reads = 0
        """Grows whenever a layer takes something of the adapter's."""
        self._base = base
        self.label = f"The adapter {files.name}"
        self._config = files.json("adapter_config.json")
        self._files = tensors
        self._stored_names = {canonical_name(_WRAPPERS.sub("", name), aliases): name for name in tensors.shapes}
        self._check_config()
        self._parts: dict[str, Part] = {}
        self._separate_experts(aliases)
        self._unread = set(self._stored_names)
        self.num_bytes = _FLOAT_BYTES * sum(math.prod(self._shape(name)) for name in self._stored_names)
        """At most, once it is loaded."""
        unknown = [key for key, value in self._config.items() if value and key not in _KNOWN_SETTINGS]
        notes = [*notes, *(f"its setting {key} is unknown here, and is not applied." for key in unknown)]
        self.warnings = tuple(f"{self.label}: {note}" for note in notes)
        digest = hashlib.sha256(json.dumps(self._config, sort_keys=True).encode())
        for path in tensors.paths:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        self.identity = digest.digest()

    def tensor(self, name: str, shape: Shape, dtype: torch.dtype | None = None) -> Tensor:
        if name in self._stored_names:
            return self._base.place(self._read(name, shape), dtype)
        return self._base.tensor(name, shape, dtype)

    def matrix(self, spec: MatrixSpec) -> Matrix:
        if any(name in self._stored_names for name, _ in spec.shapes):
            return self._base.pack(spec, self._read_or_base)
        return self._base.matrix(spec)

    def update(self, module: str, outputs: int, inputs: int) -> LowRankUpdate | None:
        """For an embedding, `down` is transposed: a table to look tokens up in."""
        for down_name, up_name in (("lora_A.weight", "lora_B.weight"), ("lora_embedding_A", "lora_embedding_B")):
            down_name, up_name = f"{module}.{down_name}", f"{module}.{up_name}"
            if down_name in self._stored_names and up_name in self._stored_names:
                rank = self._shape(down_name)[0]
                down = self._read(down_name, (rank, inputs), flatten=True).contiguous()
                up = self._read(up_name, (outputs, rank), flatten=True).float() * self._scale(down_name, rank)
                down = down if down_name.endswith("weight") else down.T.contiguous()
                return LowRankUpdate(down=self.kernels.pack(down), up=self.kernels.pack(up.contiguous()))
        return None

    def check_all_applied(self, idle_modules: set[str], unused: tuple[str, ...]) -> None:
        """Refuse tensors that no layer took, unless their module plays no part in this engine."""
        left = [name for name in self._unread if re.sub(r"\.lora_.*|\.\w+$", "", name) not in idle_modules]
        if names := [self._stored_names[name] for name in without_matches(left, unused)]:
            raise InputError(
                f"{self.label} has tensors that cannot be applied to this model: {list_names(names)}. "
                "Check that it was trained for this model, or merge it into the weights."
            )

    def _separate_experts(self, aliases: Mapping[str, str]) -> None:
        """Put each expert's own tensors in place of fused ones. What does not fit stays, to be refused as unread."""
        shapes, names = self._files.shapes, self._stored_names
        pairs: dict[str, dict[str, tuple[Shape, Shape]]] = {}
        # The updates of one module's two parameters differ only by a wrapper, so `names` has lost one of them.
        for a in shapes if self._config.get("target_parameters") else ():
            prefix, is_a, _ = a.partition(".lora_A.weight")
            if is_a and (b := f"{prefix}.lora_B.weight") in shapes:
                module = canonical_name(_WRAPPERS.sub("", a), aliases).removesuffix(is_a)
                pairs.setdefault(module, {})[prefix] = shapes[a], shapes[b]
        for layout in self._base.experts:
            whole = {name: self._shape(name) for name in layout.shapes(False) if name in names}
            if whole == layout.shapes(transposed := layout.is_transposed(whole)):
                parts = {name: part._replace(source=names[part.source]) for name, part in layout.weights(transposed)}
                self._replace(whole, parts)
            if layout.module in pairs:
                parts = dict(layout.low_rank_factors(pairs[layout.module], self.label))
                self._replace([f"{layout.module}.lora_{factor}.weight" for factor in "AB"], parts)

    def _replace(self, fused: Iterable[str], parts: Mapping[str, Part]) -> None:
        if self._stored_names.keys().isdisjoint(parts):
            for name in fused:
                del self._stored_names[name]
            self._stored_names |= {name: part.source for name, part in parts.items()}
            self._parts |= parts

    def _shape(self, name: str) -> Shape:
        return self._parts[name].shape if name in self._parts else self._files.shapes[self._stored_names[name]]

    def _read_or_base(self, name: str, shape: Shape) -> Weight:
        return self._read(name, shape) if name in self._stored_names else self._base.read(name, shape)

    def _read(self, name: str, shape: Shape, *, flatten: bool = False) -> Tensor:
        return widened(self._base.shard.read(partial(self._read_whole, flatten=flatten), name, shape))

    def _read_whole(self, name: str, shape: Shape, *, flatten: bool) -> Tensor:
        stored = self._stored_names[name]
        part = self._parts.get(name)
        tensor = widened(part.read(self._files, stored) if part else self._files.read(stored))
        tensor = tensor.flatten(1) if flatten and tensor.ndim > 2 else tensor
        if tensor.shape != shape or self._files.dtypes[stored] is None:
            raise InputError(
                f"{self.label} has {stored} as {list(tensor.shape)} of {tensor.dtype}, but this model needs "
                f"{list(shape)} of floats. Check that it was trained for this model."
            )
        self._unread.discard(name)
        self.num_reads += 1
        return tensor if tensor.element_size() == 2 else tensor.float()

    def _scale(self, down_name: str, rank: int) -> float:
        # The patterns were written against the module's name in the file, not against ours.
        target = _WRAPPERS.sub("", self._stored_names[down_name]).rpartition(".lora_")[0]
        if down_name in self._parts:
            target += f".{self._parts[down_name].fused}"
        elif any(f".{target}.weight".endswith(f".{name}") for name in self._config.get("target_parameters") or ()):
            target += ".weight"
        patterns: dict[str, Any] = self._config.get("alpha_pattern") or {}
        matching = (alpha for key, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", target))
        alpha: float = next(matching, self._config.get("lora_alpha", 8))
        return alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank)

    def _changes(self, weight: str) -> bool:
        return any(name.startswith(weight.removesuffix("weight")) for name in self._stored_names)

    def _check_config(self) -> None:
        config = self._config
        settings = [name for name in _UNSUPPORTED_SETTINGS if config.get(name)]
        if any(name.rpartition(".")[2] not in _TARGETABLE for name in config.get("target_parameters") or ()):
            settings.append("target_parameters")
        if config.get("peft_type", "LORA") != "LORA":
            settings.append("peft_type")
        if str(config.get("init_lora_weights")).lower() not in _SAFE_INITS:
            settings.append("init_lora_weights")
        if config.get("ensure_weight_tying") and any(
            self._changes(head) != self._changes(embedding) for head, embedding in self._base.ties.items()
        ):
            settings.append("ensure_weight_tying")
        if settings:
            raise InputError(
                f"{self.label} sets {settings[0]} to {config[settings[0]]!r}, which is not supported. "
                "Merge it into the weights with PEFT's merge_and_unload, and load the result."
            )
