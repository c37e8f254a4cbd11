"""Sliding windows at Gemma 3 4B's published sizes, against their targets: python -m benchmarks.sliding_rate.

Times the native decoder step on dummy weights, asks the memory plan for the cache, and fails if a target is missed.
Decoding counts the bytes of the matrices and of the keys and values in sight, so reading others lowers the share.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.decode_rate import Decoder, dummy_projection
from benchmarks.hybrid_rate import Result, count_misses, decode_rate
from benchmarks.published_sizes import SIZES, write_published_size
from omnizoo.engine_args import EngineArgs
from omnizoo.kernels import AttentionRule, Quantization
from omnizoo.kernels.cpu import CpuKernels
from omnizoo.kernels.fusing import FusedAttention, FusedBlock, FusedGatedMLP, FusedHead
from omnizoo.startup.config import configure

_PACK = "gemma3"
_TEXT = {key.removeprefix("text_config."): value for key, value in SIZES[_PACK].items()}
_SHORT, _LONG = 64, 32_000
_DECODE_TARGET, _CACHE_TARGET = 0.8, 0.25


def dummy_decoder(kernels: CpuKernels, quantization: Quantization | None, num_layers: int) -> Decoder:
    hidden, width, size = _TEXT["hidden_size"], _TEXT["intermediate_size"], _TEXT["head_dim"]
    num_heads, num_kv_heads = _TEXT["num_attention_heads"], _TEXT["num_key_value_heads"]
    projection = partial(dummy_projection, kernels, quantization)
    norm: dict[str, Any] = {"norm": torch.ones(hidden), "norm_eps": 1e-6}
    branch = norm | {"post_norm": torch.ones(hidden)}
    blocks: list[FusedBlock] = []
    for layer in range(1, num_layers + 1):
        slides = layer % _TEXT["sliding_window_pattern"] > 0
        attention = FusedAttention(
            **branch,
            qkv=projection((num_heads + 2 * num_kv_heads) * size, hidden),
            output=projection(hidden, num_heads * size),
            num_heads=num_heads,
            num_kv_heads=num_kv_heads,
            head_size=size,
            head_norms=(torch.ones(size), torch.ones(size)),
            rule=AttentionRule(window=_TEXT["sliding_window"] if slides else None, sees_ahead=True),
            rotation=int(slides),
        )
        gate_up, down = projection(2 * width, hidden), projection(hidden, width)
        blocks += [attention, FusedGatedMLP(**branch, gate_up=gate_up, down=down, activation="gelu_tanh")]
    return blocks, FusedHead(**norm, output=projection(_TEXT["vocab_size"], hidden))


def measure(kernels: CpuKernels, quantization: Quantization | None, num_layers: int) -> Iterator[Result]:
    weights = dummy_decoder(kernels, quantization, num_layers)
    for length in (_SHORT, _LONG):
        rate, limit = decode_rate(kernels, weights, has_outputs=True, length=length)
        yield Result(f"4B decodes, {length:,} tokens in", rate, limit, "GB/s", _DECODE_TARGET)


def cache_bytes() -> tuple[int, int]:
    """As planned for one long sequence, and what it would take if no layer had a window."""
    with tempfile.TemporaryDirectory() as folder:
        model = str(write_published_size(_PACK, Path(folder)))
        args = EngineArgs(model=model, load_format="dummy", max_model_len=_LONG, max_num_seqs=1, memory=64 << 30)
        config = configure(args)
    token_values = 2 * _TEXT["num_hidden_layers"] * _TEXT["num_key_value_heads"] * _TEXT["head_dim"]
    return config.plan.kv_cache_bytes, _LONG * token_values * config.precision.kv_cache.itemsize


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=_TEXT["num_hidden_layers"], help="fewer, for a quicker run")
    num_layers = parser.parse_args().layers
    planned, full = cache_bytes()
    figures = f"{planned >> 20:,} MiB, {planned / full:.1%} of full attention's {full >> 20:,} MiB"
    print(f"The cache for {_LONG:,} tokens: {figures}. The target is under {_CACHE_TARGET:.0%}.\n")
    if num_missed := (planned >= _CACHE_TARGET * full) + count_misses(partial(measure, num_layers=num_layers)):
        sys.exit(f"Targets missed: {num_missed}.")


if __name__ == "__main__":
    main()
