"""The form in which each matrix is kept."""

from dataclasses import dataclass

import torch

from omnizoo.kernels import Quantization
from omnizoo.layers.weights import MatrixSpec
from omnizoo.plugin import DecoderSpec


@dataclass(frozen=True)
class Formats:
    decoder: DecoderSpec
    dtype: torch.dtype | None
    """Of matrices that are not quantised. None keeps them as stored."""
    quantization: Quantization | None

    def quantization_of(self, spec: MatrixSpec) -> Quantization | None:
        """Four bits are for the decoder's layers, which hold most weights. Errors elsewhere cost more and save less."""
        name, _ = spec.shapes[0]
        if not spec.quantizable:
            return None
        if self.quantization == "int4" and not name.startswith(f"{self.decoder.names.layers}."):
            return "int8"
        return self.quantization
