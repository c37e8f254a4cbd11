"""compressed-tensors, as LLM Compressor writes it: integers packed into int32s, or one byte for each weight."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from omnizoo.checkpoint.schemes.layer import FLOATS, Layer, integer_weight, unpacked, unpacked_down, words_for
from omnizoo.checkpoint.schemes.method import Method
from omnizoo.checkpoint.schemes.tiled import Tile, tiled_layers
from omnizoo.checkpoint.tensors import TensorFiles
from omnizoo.kernels import QuantizedWeight, WeightScheme

_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision")
_GROUP_KEYS = ("targets", "format", "weights", "input_activations", "output_activations")
_WEIGHT_KEYS = (
    *("num_bits", "type", "symmetric", "strategy", "group_size", "block_structure", "actorder", "dynamic"),
    *("observer", "observer_kwargs", "scale_dtype", "zp_dtype"),
)


class CompressedTensors(Method):
    name = "compressed-tensors"
    known_keys = (
        *("config_groups", "format", "ignore", "kv_cache_scheme", "sparsity_config", "transform_config"),
        *("quantization_status", "global_compression_ratio", "version"),
    )

    def _read(self, settings: Mapping[str, Any]) -> None:
        self._choice(settings, "format", *_FORMATS)
        if (sparse := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
            raise self._refusal("sparsity_config", sparse)
        if transforms := settings.get("transform_config"):
            raise self._refusal("transform_config", list(transforms.get("config_groups", transforms)))
        if settings.get("kv_cache_scheme"):
            self._note_unapplied("kv_cache_scheme", "keys and values")
        self.tiles: list[Tile] = []
        self.schemes: list[WeightScheme] = []
        for group in (settings.get("config_groups") or {}).values():
            self._note_unknown(group, _GROUP_KEYS)
            self._choice(group, "format", *_FORMATS, *([] if group.get("weights") else ["dense"]))
            for key in filter(group.get, ("input_activations", "output_activations")):
                self._note_unapplied(key, "activations")
            if weights := group.get("weights"):
                self._read_weights(weights)
        if not self.schemes:
            raise self._refusal("config_groups", settings.get("config_groups"))
        self.usual_scheme = self.schemes[0]
        self.spared = list(settings.get("ignore") or ())

    def layers(self, files: TensorFiles) -> Iterator[Layer]:
        for name in files.shapes:
            if name.endswith(".weight_packed"):
                yield _PackedLayer(files, name.removesuffix("_packed"), self)
        yield from tiled_layers(files, self.tiles, max((s.bits for s in self.schemes if not s.is_float), default=8))

    def _read_weights(self, weights: Mapping[str, Any]) -> None:
        self._note_unknown(weights, _WEIGHT_KEYS)
        self._choice(weights, "dynamic", False)
        is_float = self._choice(weights, "type", "int", "float") == "float"
        bits = self._choice(weights, "num_bits", 8, *([] if is_float else [4]))
        if self._choice(weights, "strategy", "group", "channel", "tensor", "block") == "block":
            rows, columns = weights["block_structure"]
            self.tiles.append((int(rows), self._group_size("block_structure", columns)))
        else:
            self.tiles.append((1, self._group_size("group_size", weights.get("group_size"))))
        zero = 0 if is_float else 1 << bits - 1 if weights.get("symmetric", True) else None
        has_order = weights.get("actorder") in (True, "group", "dynamic")
        self.schemes.append(
            WeightScheme(bits=bits, is_float=is_float, group_size=self.tiles[-1][1], zero=zero, has_order=has_order)
        )


class _PackedLayer(Layer):
    """Levels are packed along the inputs, and zeros along the outputs."""

    def __init__(self, files: TensorFiles, name: str, method: CompressedTensors) -> None:
        super().__init__(files, name)
        self._take(f"{name}_shape", ["I64", "I32"], (2,))
        self.shape = outputs, inputs = tuple(self._tensor(f"{name}_shape").tolist())
        bits = self._bits(inputs, self._take(f"{name}_packed", ["I32"], ndim=2)[1], method.usual_scheme.bits)
        self._take(f"{name}_packed", ["I32"], (outputs, words_for(inputs, bits)))
        groups = (*files.shapes.get(f"{name}_scale", ()), 1, 1)[1]
        stored = self._take(f"{name}_scale", FLOATS, (outputs, groups), (1, 1), (1,), ())
        has_zeros = f"{name}_zero_point" in files.shapes or all(scheme.zero is None for scheme in method.schemes)
        if has_zeros and files.type_names.get(f"{name}_zero_point") == "I8":
            self._take(f"{name}_zero_point", ["I8"], stored)
        elif has_zeros:
            self._take(f"{name}_zero_point", ["I32"], (words_for(outputs, bits), groups))
        if has_order := f"{name}_g_idx" in files.shapes:
            self._take(f"{name}_g_idx", ["I32", "I64"], (inputs,))
        self.scheme = WeightScheme(
            bits=bits,
            group_size=self._span(inputs, groups, (columns for _, columns in method.tiles)),
            scale_dtype=self._scale_dtype(f"{name}_scale"),
            zero=None if has_zeros else 1 << bits - 1,
            has_order=has_order and groups > 1,
        )

    def read(self) -> QuantizedWeight:
        scheme, name = self.scheme, self.name
        levels = unpacked(self._tensor(f"{name}_packed"), scheme.bits, self.shape[1])
        scales = self._for_each_row(self._tensor(f"{name}_scale"))
        weight = integer_weight(scheme, levels, scales, self._zeros() if scheme.zero is None else None)
        # A g_idx that was never filled in holds -1.
        if scheme.has_order and (groups := self._tensor(f"{name}_g_idx")).max() >= 0:
            return self._in_group_order(weight, groups)
        return weight

    def _zeros(self) -> Tensor:
        zeros, bits = self._tensor(f"{self.name}_zero_point"), self.scheme.bits
        if zeros.dtype == torch.int8:
            return self._for_each_row(zeros.view(torch.uint8) + (1 << bits - 1))
        return unpacked_down(zeros, bits, self.shape[0])

    def _for_each_row(self, values: Tensor) -> Tensor:
        return (values if values.ndim == 2 else values.view(1, 1)).expand(self.shape[0], -1)
