"""The kernel interface. Each back end lies beside it and is imported only when chosen."""

from omnizoo.kernels.interface import (
    PAGE_SIZE,
    Activation,
    AttentionRule,
    Cache,
    DeltaRule,
    ExpertWeights,
    FusedDecoder,
    Kernels,
    Matrix,
    PagedBatch,
    Quantization,
    RotaryStyle,
    Rotation,
    Window,
)
from omnizoo.kernels.prequantized import QuantizedWeight, WeightScheme
from omnizoo.kernels.quantization import packed_bytes

__all__ = [
    "PAGE_SIZE",
    "Activation",
    "AttentionRule",
    "Cache",
    "DeltaRule",
    "ExpertWeights",
    "FusedDecoder",
    "Kernels",
    "Matrix",
    "PagedBatch",
    "Quantization",
    "QuantizedWeight",
    "RotaryStyle",
    "Rotation",
    "WeightScheme",
    "Window",
    "packed_bytes",
]
