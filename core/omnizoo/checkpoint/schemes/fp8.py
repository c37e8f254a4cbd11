"""FP8 as model makers publish it: e4m3 weights with a scale for each block, row or tensor."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from omnizoo.checkpoint.schemes.layer import Layer
from omnizoo.checkpoint.schemes.method import Method
from omnizoo.checkpoint.schemes.tiled import Tile, tiled_layers
from omnizoo.checkpoint.tensors import TensorFiles
from omnizoo.kernels import WeightScheme


class Fp8(Method):
    name = "fp8"
    known_keys = (
        *("fmt", "scale_fmt", "expert_dtype", "weight_block_size", "activation_scheme", "kv_cache_scheme"),
        *("modules_to_not_convert", "modules_to_convert", "ignored_layers", "dequantize"),
        *("weight_per_tensor", "act_per_tensor"),
    )

    def _read(self, settings: Mapping[str, Any]) -> None:
        self._choice(settings, "fmt", "e4m3")
        self._choice(settings, "expert_dtype", "fp8")
        self._choice(settings, "scale_fmt", "float", "ue8m0")
        rows, columns = settings.get("weight_block_size") or (1, None)
        self._tile: Tile = int(rows), self._group_size("weight_block_size", columns)
        self.usual_scheme = WeightScheme(bits=8, is_float=True, group_size=columns, scale_dtype=torch.float32)
        self.spared = [*(settings.get("modules_to_not_convert") or ()), *(settings.get("ignored_layers") or ())]
        if settings.get("activation_scheme"):
            self._note_unapplied("activation_scheme", "activations")
        if settings.get("kv_cache_scheme"):
            self._note_unapplied("kv_cache_scheme", "keys and values")

    def layers(self, files: TensorFiles) -> Iterator[Layer]:
        return tiled_layers(files, [self._tile])
