"""ggml's block types, unpacked into levels and scales. Only the rarest are rounded."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, quants
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from omnizoo.kernels import QuantizedWeight, WeightScheme
from omnizoo.types import CheckpointError

FLOAT_TYPES = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}
_SLAB_BYTES = 1 << 19
_IQ4_LEVELS = (np.array(quants.IQ4_NL.kvalues) + 128).astype(np.uint8)

Fields: TypeAlias = dict[str, np.ndarray]
"""A `QuantizedWeight`'s tensors, with a row for each block."""


def _bits(data: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Each `run` bytes give all their lowest fields of so many bits, then all the next, and so on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields: np.ndarray = data.reshape(len(data), -1, 1, run) >> shifts & (1 << bits) - 1
    return fields.reshape(len(data), -1)


def _half(blocks: np.ndarray, place: int) -> np.ndarray:
    return blocks[:, place : place + 2].view(np.float16)


def _five_bits(data: np.ndarray) -> np.ndarray:
    levels = _bits(data[:, 4:], 4, 16)
    levels |= _bits(data[:, :4], 1, 1) << 4
    return levels


def _q4_0(b: np.ndarray) -> Fields:
    return {"scales": _half(b, 0), "levels": _bits(b[:, 2:], 4, 16)}


def _q4_1(b: np.ndarray) -> Fields:
    return {"scales": _half(b, 0), "minimums": -_half(b, 2), "levels": _bits(b[:, 4:], 4, 16)}


def _q5_0(b: np.ndarray) -> Fields:
    return {"scales": _half(b, 0), "levels": _five_bits(b[:, 2:])}


def _q5_1(b: np.ndarray) -> Fields:
    return {"scales": _half(b, 0), "minimums": -_half(b, 2), "levels": _five_bits(b[:, 4:])}


def _q8_0(b: np.ndarray) -> Fields:
    return {"scales": _half(b, 0), "levels": b[:, 2:] ^ 128}


def _q2_k(b: np.ndarray) -> Fields:
    factors = {"group_scales": b[:, :16] & 15, "group_minimums": b[:, :16] >> 4}
    return {"scales": _half(b, 80), "minimums": _half(b, 82), "levels": _bits(b[:, 16:80], 2, 32), **factors}


def _q3_k(b: np.ndarray) -> Fields:
    factors = (_bits(b[:, 96:104], 4, 8) | _bits(b[:, 104:108], 2, 4) << 4).view(np.int8) - 32
    levels = _bits(b[:, 32:96], 2, 32) | _bits(b[:, :32], 1, 32) << 2
    return {"scales": _half(b, 108), "group_scales": factors, "levels": levels}


def _q4_k(b: np.ndarray) -> Fields:
    """The last four factors of each kind keep their top bits in the bytes of the first four."""
    scales, minimums, rest = b[:, 4:8], b[:, 8:12], b[:, 12:16]
    return {
        "scales": _half(b, 0),
        "minimums": _half(b, 2),
        "group_scales": np.hstack([scales & 63, rest & 15 | scales >> 6 << 4]),
        "group_minimums": np.hstack([minimums & 63, rest >> 4 | minimums >> 6 << 4]),
        "levels": _bits(b[:, -128:], 4, 32),
    }


def _q5_k(b: np.ndarray) -> Fields:
    fields = _q4_k(b)
    fields["levels"] |= _bits(b[:, 16:48], 1, 32) << 4
    return fields


def _q6_k(b: np.ndarray) -> Fields:
    levels = _bits(b[:, :128], 4, 64) | _bits(b[:, 128:192], 2, 32) << 4
    return {"scales": _half(b, 208), "group_scales": b[:, 192:208].view(np.int8), "levels": levels}


def _iq4_nl(b: np.ndarray) -> Fields:
    return {"scales": _half(b, 0), "levels": _IQ4_LEVELS[_bits(b[:, 2:], 4, 16)]}


def _iq4_xs(b: np.ndarray) -> Fields:
    factors = (_bits(b[:, 4:8], 4, 1) | _bits(b[:, 2:4], 2, 1) << 4).view(np.int8) - 32
    return {"scales": _half(b, 0), "group_scales": factors, "levels": _IQ4_LEVELS[_bits(b[:, 8:], 4, 16)]}


def _rounded(values: np.ndarray) -> Fields:
    groups = values.reshape(-1, 32)
    scales = np.abs(groups).max(1, keepdims=True) / 127
    return {"scales": scales, "levels": (np.rint(groups / np.where(scales, scales, 1)) + 128).astype(np.uint8)}


class BlockType(NamedTuple):
    scheme: WeightScheme
    unpack: Callable[[np.ndarray], Fields]
    change: str | None = None
    """For the log, if the kernels do not have the type as it is."""


_EIGHT_BITS = WeightScheme(bits=8, group_size=32, zero=128)
_Q4_K = WeightScheme(bits=4, group_size=32, block_size=256, has_minimums=True)
_Q6_K = WeightScheme(bits=6, group_size=16, block_size=256, zero=32)
_TYPES = {
    Type.Q4_0: BlockType(WeightScheme(bits=4, group_size=32, zero=8), _q4_0),
    Type.Q4_1: BlockType(WeightScheme(bits=4, group_size=32, has_minimums=True), _q4_1),
    Type.Q5_0: BlockType(WeightScheme(bits=5, group_size=32, zero=16), _q5_0),
    Type.Q5_1: BlockType(WeightScheme(bits=5, group_size=32, has_minimums=True), _q5_1),
    Type.Q8_0: BlockType(_EIGHT_BITS, _q8_0),
    Type.Q2_K: BlockType(replace(_Q4_K, group_size=16), _q2_k, "widened to 4 bits"),
    Type.Q3_K: BlockType(replace(_Q6_K, bits=4, zero=4), _q3_k, "widened to 4 bits"),
    Type.Q4_K: BlockType(_Q4_K, _q4_k),
    Type.Q5_K: BlockType(replace(_Q4_K, bits=5), _q5_k),
    Type.Q6_K: BlockType(_Q6_K, _q6_k),
    Type.IQ4_NL: BlockType(_EIGHT_BITS, _iq4_nl, "widened to 8 bits"),
    Type.IQ4_XS: BlockType(replace(_EIGHT_BITS, block_size=256), _iq4_xs, "widened to 8 bits"),
}


def block_type(stored: Type) -> BlockType:
    if stored in _TYPES:
        return _TYPES[stored]
    try:
        quants.dequantize(np.zeros(GGML_QUANT_SIZES[stored][1], np.uint8), stored)
    except NotImplementedError:
        raise CheckpointError(f"GGUF's type {stored.name} cannot be read. Take another file, such as Q4_K_M.") from None
    scheme = replace(_EIGHT_BITS, scale_dtype=torch.float32)
    return BlockType(scheme, lambda blocks: _rounded(quants.dequantize(blocks, stored)), "rounded to 8 bits")


def as_floats(data: np.ndarray, stored: Type) -> Tensor:
    """From bytes along the last axis."""
    if stored in FLOAT_TYPES:
        return torch.from_numpy(data).view(FLOAT_TYPES[stored])
    return torch.from_numpy(quants.dequantize(data, stored))


def as_quantized(data: np.ndarray, stored: Type) -> QuantizedWeight:
    """From `[outputs, bytes]`, a few rows at a time."""
    (scheme, unpack, _), (block_size, block_bytes) = block_type(stored), GGML_QUANT_SIZES[stored]
    forms = scheme.tensors(data.shape[1] // block_bytes * block_size)
    tensors = {name: torch.empty(len(data), width, dtype=dtype) for name, (width, dtype) in forms.items()}
    step = max(1, _SLAB_BYTES // data.shape[1])
    for start in range(0, len(data), step):
        slab = data[start : start + step]
        for name, values in unpack(slab.reshape(-1, block_bytes)).items():
            tensors[name].numpy()[start : start + step] = values.reshape(len(slab), -1)
    return QuantizedWeight(scheme=scheme, **tensors)
