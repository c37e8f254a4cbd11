"""AWQ in its GEMM layout: four bits, packed along the outputs, in an interleaved order."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from omnizoo.checkpoint.schemes.gptq import GPTQMODEL_KEYS, overrides_in, spared_by_overrides
from omnizoo.checkpoint.schemes.layer import FLOATS, Layer, integer_weight, unpacked_down
from omnizoo.checkpoint.schemes.method import Method
from omnizoo.checkpoint.tensors import TensorFiles
from omnizoo.kernels import QuantizedWeight, WeightScheme

_NIBBLE_OF_COLUMN = [0, 4, 1, 5, 2, 6, 3, 7]


class Awq(Method):
    name = "awq"
    known_keys = (
        *GPTQMODEL_KEYS,
        *("version", "zero_point", "modules_to_not_convert", "backend", "exllama_config"),
        *("do_fuse", "fuse_max_seq_len", "modules_to_fuse"),
    )

    def _read(self, settings: Mapping[str, Any]) -> None:
        self._choice(settings, "bits", 4)
        for key in ("version", "format", "checkpoint_format"):
            self._choice(settings, key, "gemm")
        if settings.get("backend") == "llm-awq":
            raise self._refusal("backend", "llm-awq")
        sections = [{"group_size": 128, **settings}, *overrides_in(settings)]
        self.group_sizes = [self._group_size("group_size", section.get("group_size")) for section in sections]
        self.usual_scheme = WeightScheme(bits=4, group_size=self.group_sizes[0], zero=None)
        self.spared = [*(settings.get("modules_to_not_convert") or ()), *spared_by_overrides(settings)]

    def layers(self, files: TensorFiles) -> Iterator[Layer]:
        return (_Layer(files, n.removesuffix(".qweight"), self) for n in files.shapes if n.endswith(".qweight"))


class _Layer(Layer):
    def __init__(self, files: TensorFiles, module: str, method: Awq) -> None:
        super().__init__(files, f"{module}.weight")
        inputs, words = self._take(f"{module}.qweight", ["I32"], ndim=2)
        groups, _ = self._take(f"{module}.qzeros", ["I32"], ndim=2)
        self._take(f"{module}.qzeros", ["I32"], (groups, words))
        self._take(f"{module}.scales", FLOATS, (groups, 8 * words))
        self._module, self.shape = module, (8 * words, inputs)
        self.scheme = replace(
            method.usual_scheme,
            group_size=self._span(inputs, groups, method.group_sizes),
            scale_dtype=self._scale_dtype(f"{module}.scales"),
        )

    def read(self) -> QuantizedWeight:
        scales = self._tensor(f"{self._module}.scales").T
        return integer_weight(self.scheme, self._levels("qweight"), scales, self._levels("qzeros"))

    def _levels(self, name: str) -> Tensor:
        return unpacked_down(self._tensor(f"{self._module}.{name}").T, 4, self.shape[0], _NIBBLE_OF_COLUMN)
