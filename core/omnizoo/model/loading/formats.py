"""The form in which each matrix is kept."""

from dataclasses import dataclass
from typing import cast, get_args

import torch

from omnizoo.engine_args import EngineArgs
from omnizoo.kernels import Quantization
from omnizoo.layers.weights import MatrixSpec
from omnizoo.plugin import DecoderSpec


def own_quantization(args: EngineArgs) -> Quantization | None:
    """How weights are to be rounded as they load. The option's other values only name a checkpoint's format."""
    return cast(Quantization, args.quantization) if args.quantization in get_args(Quantization) else None


def stays_quantized(spec: MatrixSpec) -> bool:
    """Whether a checkpoint's integers are kept. The few small matrices that kernels need plain get their values."""
    return spec.quantizable and not spec.transposed


@dataclass(frozen=True)
class Formats:
    decoder: DecoderSpec
    dtype: torch.dtype | None
    """Of matrices that are not quantised. None keeps them as stored."""
    quantization: Quantization | None
    """For matrices of which the checkpoint has quantised no part."""

    def quantization_of(self, spec: MatrixSpec) -> Quantization | None:
        """Four bits are for the decoder's layers, which hold most weights. Errors elsewhere cost more and save less."""
        name, _ = spec.shapes[0]
        if not spec.quantizable:
            return None
        if self.quantization == "int4" and not name.startswith(f"{self.decoder.names.layers}."):
            return "int8"
        return self.quantization
