"""The form in which each matrix is kept."""

from dataclasses import dataclass

import torch
from torch import Tensor

from omnizoo.kernels import Quantization
from omnizoo.layers.weights import MatrixSpec
from omnizoo.plugin import DecoderSpec

_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class Formats:
    decoder: DecoderSpec
    dtype: torch.dtype | None
    """Of matrices that are not quantised. None keeps them as stored."""
    quantization: Quantization | None
    narrows: bool = False
    """A float32 matrix is kept in float16 where that loses nothing."""

    def narrowed(self, weight: Tensor) -> Tensor:
        if not self.narrows or weight.dtype != torch.float32:
            return weight
        is_exact = all(torch.equal(rows, rows.half().float()) for rows in weight.split(_ROWS_AT_ONCE))
        return weight.half() if is_exact else weight

    def quantization_of(self, spec: MatrixSpec) -> Quantization | None:
        """Four bits are for the decoder's layers, which hold most weights. Errors elsewhere cost more and save less."""
        name, _ = spec.shapes[0]
        if not spec.quantizable:
            return None
        if self.quantization == "int4" and not name.startswith(f"{self.decoder.names.layers}."):
            return "int8"
        return self.quantization
