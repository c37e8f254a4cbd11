"""GPTQ: levels packed along the inputs, zeros along the outputs, and each input's group in `g_idx`."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from omnizoo.checkpoint.schemes.layer import FLOATS, Layer, integer_weight, unpacked, unpacked_down, words_for
from omnizoo.checkpoint.schemes.method import Method
from omnizoo.checkpoint.tensors import TensorFiles
from omnizoo.kernels import QuantizedWeight, WeightScheme

GPTQMODEL_KEYS = (
    *("bits", "group_size", "sym", "desc_act", "dynamic", "lm_head", "format", "checkpoint_format"),
    *("method", "meta", "pack_dtype"),
)
_ONE_IN_EACH_LEVEL = {4: 0x11111111, 8: 0x01010101}


class Gptq(Method):
    name = "gptq"
    known_keys = (
        *GPTQMODEL_KEYS,
        *("modules_in_block_to_quantize", "modules_to_not_convert", "block_name_to_quantize", "is_marlin_format"),
        *("damp_percent", "damp_auto_increment", "true_sequential", "static_groups", "act_group_aware", "mse"),
        *("dataset", "tokenizer", "batch_size", "pad_token_id", "model_seqlen", "cache_block_outputs"),
        *("module_name_preceding_first_block", "model_name_or_path", "model_file_base_name", "backend"),
        *("use_cuda_fp16", "use_exllama", "disable_exllama", "exllama_config", "max_input_length"),
    )

    def _read(self, settings: Mapping[str, Any]) -> None:
        self._choice(settings, "is_marlin_format", False)
        self._choice(settings, "pack_dtype", "int32")
        formats = {self._choice(settings, key, "gptq", "gptq_v2") for key in ("checkpoint_format", "format")}
        self.stores_zero_less_one = "gptq_v2" not in formats
        sections = [{"group_size": 128, **settings}, *overrides_in(settings)]
        bits = [self._choice(section, "bits", 4, 8) for section in sections][0]  # noqa: RUF015 (all are checked)
        self.group_sizes = [self._group_size("group_size", section.get("group_size")) for section in sections]
        self.usual_scheme = WeightScheme(
            bits=bits,
            group_size=self.group_sizes[0],
            zero=1 << bits - 1 if all(section.get("sym", True) for section in sections) else None,
            has_order=any(section.get("desc_act") for section in sections),
        )
        self.spared = [*(settings.get("modules_to_not_convert") or ()), *spared_by_overrides(settings)]

    def layers(self, files: TensorFiles) -> Iterator[Layer]:
        return (_Layer(files, n.removesuffix(".qweight"), self) for n in files.shapes if n.endswith(".qweight"))


def overrides_in(settings: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """GPTQModel's settings for single modules."""
    return [own for own in (settings.get("dynamic") or {}).values() if own]


def spared_by_overrides(settings: Mapping[str, Any]) -> list[str]:
    return [f"re:{pattern[2:]}" for pattern in settings.get("dynamic") or () if pattern.startswith("-:")]


class _Layer(Layer):
    def __init__(self, files: TensorFiles, module: str, method: Gptq) -> None:
        super().__init__(files, f"{module}.weight")
        usual = method.usual_scheme
        groups, outputs = self._take(f"{module}.scales", FLOATS, ndim=2)
        bits = self._bits(outputs, self._take(f"{module}.qzeros", ["I32"], ndim=2)[1], usual.bits)
        inputs = self._take(f"{module}.qweight", ["I32"], ndim=2)[0] * 32 // bits
        if f"{module}.g_idx" in files.shapes or usual.has_order:
            (inputs,) = self._take(f"{module}.g_idx", ["I32", "I64"], ndim=1)
        self._take(f"{module}.qzeros", ["I32"], (groups, words_for(outputs, bits)))
        self._take(f"{module}.qweight", ["I32"], (words_for(inputs, bits), outputs))
        self._module, self._adds_one, self.shape = module, method.stores_zero_less_one, (outputs, inputs)
        self.scheme = replace(
            usual,
            bits=bits,
            group_size=self._span(inputs, groups, method.group_sizes),
            scale_dtype=self._scale_dtype(f"{module}.scales"),
            zero=None if usual.zero is None else 1 << bits - 1,
            has_order=usual.has_order and groups > 1,
        )

    def read(self) -> QuantizedWeight:
        (outputs, inputs), bits, module = self.shape, self.scheme.bits, self._module
        # The first format took the ones from whole words, so a zero of 0 has borrowed from its neighbour.
        zeros = self._tensor(f"{module}.qzeros") + _ONE_IN_EACH_LEVEL[bits] * self._adds_one
        levels = unpacked_down(self._tensor(f"{module}.qweight"), bits, inputs).T
        scales = self._tensor(f"{module}.scales").T
        weight = integer_weight(self.scheme, levels, scales, unpacked(zeros, bits, outputs).T)
        groups = f"{module}.g_idx"
        return self._in_group_order(weight, self._tensor(groups)) if groups in self.sources else weight
