"""Decoding at published sizes, as a share of the memory bandwidth: python -m benchmarks.decode_rate.

Times the native decoder step on dummy weights. The bytes are those of the matrices and of the KV cache that it reads.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from benchmarks.limits import bandwidth, best_rate
from benchmarks.published_sizes import SIZES
from omnizoo.kernels import PAGE_SIZE, PagedBatch, Quantization, Rotation
from omnizoo.kernels.cpu import CpuKernels
from omnizoo.kernels.fusing import FusedAttention, FusedBlock, FusedGatedMLP, FusedHead, Projection

_FORMATS: dict[str, Quantization | None] = {"bfloat16": None, "int8": "int8", "int4": "int4"}
# Sequences, and the tokens that each has in its context.
_CASES = ((1, 64), (1, 4000), (4, 64), (16, 64))

Decoder = tuple[list[FusedBlock], FusedHead]


def dummy_decoder(
    kernels: CpuKernels, model: str, quantization: Quantization | None, num_layers: int | None
) -> Decoder:
    sizes = SIZES[model]
    hidden, mlp = sizes["hidden_size"], sizes["intermediate_size"]
    num_heads, num_kv_heads = sizes["num_attention_heads"], sizes["num_key_value_heads"]
    head_size = hidden // num_heads

    def projection(outputs: int, inputs: int) -> Projection:
        row = (torch.randn(inputs) / inputs).bfloat16()
        return Projection(matrix=kernels.pack(row.expand(outputs, inputs), quantization))

    norm: dict[str, Any] = {"norm": torch.ones(hidden), "norm_eps": 1e-6}
    heads = {"num_heads": num_heads, "num_kv_heads": num_kv_heads, "head_size": head_size}
    blocks: list[FusedBlock] = []
    for _ in range(num_layers or sizes["num_hidden_layers"]):
        qkv, gate_up = projection(hidden + 2 * num_kv_heads * head_size, hidden), projection(2 * mlp, hidden)
        blocks.append(FusedAttention(**norm, **heads, qkv=qkv, output=projection(hidden, hidden)))
        blocks.append(FusedGatedMLP(**norm, gate_up=gate_up, down=projection(hidden, mlp), activation="silu"))
    return blocks, FusedHead(**norm, output=projection(sizes["vocab_size"], hidden))


def decode_step(
    kernels: CpuKernels, weights: Decoder, num_sequences: int, length: int
) -> tuple[Callable[[], object], int]:
    """One step, and the bytes that it reads."""
    (blocks, head), num_pages = weights, num_sequences * length // PAGE_SIZE
    mixers = [block for block in blocks if isinstance(block, FusedAttention)]
    head_size = mixers[0].head_size
    cache = kernels.allocate_cache(len(mixers), num_pages, mixers[0].num_kv_heads, head_size, torch.float16).fill_(0.01)
    pages = torch.arange(num_pages, dtype=torch.int32).view(num_sequences, -1)
    starts = torch.arange(num_sequences + 1, dtype=torch.int32)
    batch = PagedBatch(
        query_starts=starts,
        lengths=torch.full((num_sequences,), length, dtype=torch.int32),
        page_table=pages,
        slots=(pages[:, -1] + 1) * PAGE_SIZE - 1,
    )
    angles = torch.rand(num_sequences, head_size // 2)
    embeddings = torch.randn(num_sequences, len(head.norm))
    rotation = Rotation(cos=angles.cos(), sin=angles.sin())
    projections = [each for block in (*blocks, head) for each in vars(block).values() if isinstance(each, Projection)]
    num_bytes = cache.nbytes + sum(each.matrix.data.nbytes for each in projections)
    return partial(kernels.fuse_blocks(blocks, head), embeddings, rotation, batch, cache, starts[:-1]), num_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, help="fewer layers than published, for a quicker run")
    num_layers = parser.parse_args().layers
    kernels = CpuKernels(is_approximate=True)
    limit = max(bandwidth(kernels).values())
    print(f"{kernels.instruction_set}, {torch.get_num_threads()} threads, memory reads {limit:.1f} GB/s\n")
    print("| Model | Weights | Sequences | Context | Tokens/s | GB/s | Share |\n" + "|---" * 7 + "|")
    for model in ("qwen2-vl", "phi3.5-vision"):
        for name, quantization in _FORMATS.items():
            weights = dummy_decoder(kernels, model, quantization, num_layers)
            for num_sequences, length in _CASES:
                step, num_bytes = decode_step(kernels, weights, num_sequences, length)
                rate = best_rate(step, num_bytes)
                figures = f"{num_sequences * rate * 1e9 / num_bytes:.1f} | {rate:.1f} | {rate / limit:.0%}"
                print(f"| {model} | {name} | {num_sequences} | {length} | {figures} |", flush=True)
                del step
            del weights


if __name__ == "__main__":
    main()
