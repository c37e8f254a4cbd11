"""Checkpoints that a tool has quantised: one file for each `quant_method`."""

from collections.abc import Mapping
from typing import Any

from omnizoo.checkpoint.schemes.awq import Awq
from omnizoo.checkpoint.schemes.compressed_tensors import CompressedTensors
from omnizoo.checkpoint.schemes.files import QuantizedFiles
from omnizoo.checkpoint.schemes.fp8 import Fp8
from omnizoo.checkpoint.schemes.gptq import Gptq
from omnizoo.checkpoint.schemes.method import OTHER_FORMATS, Method
from omnizoo.checkpoint.tensors import TensorFiles
from omnizoo.types import CheckpointError

__all__ = ["Method", "method_of", "with_original_names"]

_METHODS: dict[str, type[Method]] = {method.name: method for method in (Awq, CompressedTensors, Fp8, Gptq)}


def method_of(config: Mapping[str, Any], model: str) -> Method | None:
    """How config.json says that the weights are quantised. Raises for a way that cannot be read."""
    if not (settings := _settings_in(config) or _settings_in(config.get("text_config") or {})):
        return None
    name = settings.get("quant_method") if isinstance(settings, Mapping) else None
    if (method := _METHODS.get(str(name).lower().replace("_", "-"))) is None:
        how = f"with {name}" if name else "without a quant_method, as MLX does it"
        raise CheckpointError(f"{model} is quantised {how}, which cannot be read. {OTHER_FORMATS}")
    return method(settings, model)


def _settings_in(section: Mapping[str, Any]) -> Any:
    """A `compression_config` may speak only of pruning, and the weights then be ordinary."""
    older = section.get("compression_config")
    older = older if isinstance(older, Mapping) and older.get("config_groups") else None
    return section.get("quantization_config") or older or section.get("quantization")


def with_original_names(files: TensorFiles, method: Method | None) -> TensorFiles:
    return files if method is None else QuantizedFiles(files, method)
