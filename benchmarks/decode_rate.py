"""Decoding at published sizes, as a share of the memory bandwidth: python -m benchmarks.decode_rate.

Times the native decoder step on dummy weights. The bytes are those of the matrices and of the KV cache that it reads.
"""

import argparse
from collections.abc import Callable, Iterable
from functools import partial
from itertools import cycle
from typing import Any

import torch

from benchmarks.limits import bandwidth, best_rate
from benchmarks.published_sizes import SIZES
from omnizoo.kernels import PAGE_SIZE, Matrix, PagedBatch, Quantization, QuantizedWeight, Rotation, WeightScheme
from omnizoo.kernels.cpu import CpuKernels
from omnizoo.kernels.fusing import (
    FusedAttention,
    FusedBlock,
    FusedDeltaNet,
    FusedExperts,
    FusedGatedMLP,
    FusedHead,
    Projection,
)

Format = Quantization | WeightScheme | None
_FORMATS: dict[str, Format] = {
    "bfloat16": None,
    "int8": "int8",
    "int4": "int4",
    "Q8_0": WeightScheme(bits=8, group_size=32, zero=128),
    "Q6_K": WeightScheme(bits=6, group_size=16, block_size=256, zero=32),
    "Q4_K": WeightScheme(bits=4, group_size=32, block_size=256, has_minimums=True),
    "AWQ": WeightScheme(bits=4, group_size=128, zero=None),
    "FP8": WeightScheme(bits=8, is_float=True, group_size=128, scale_dtype=torch.float32),
}
# Sequences, and the tokens that each has in its context.
_CASES = ((1, 64), (1, 4000), (4, 64), (16, 64))

Decoder = tuple[list[FusedBlock], FusedHead]


def dummy_projection(kernels: CpuKernels, quantization: Format, outputs: int, inputs: int) -> Projection:
    if isinstance(quantization, WeightScheme):
        tensors = {
            name: (torch.rand(width) * (1e-5 if dtype.itemsize > 1 else 16)).to(dtype).expand(outputs, width)
            for name, (width, dtype) in quantization.tensors(inputs).items()
        }
        return Projection(matrix=kernels.pack_quantized([QuantizedWeight(scheme=quantization, **tensors)]))
    row = (torch.randn(inputs) / inputs).bfloat16()
    return Projection(matrix=kernels.pack(row.expand(outputs, inputs), quantization))


def dummy_decoder(kernels: CpuKernels, model: str, quantization: Format, num_layers: int | None) -> Decoder:
    sizes = SIZES[model]
    hidden, mlp = sizes["hidden_size"], sizes["intermediate_size"]
    num_heads, num_kv_heads = sizes["num_attention_heads"], sizes["num_key_value_heads"]
    head_size = hidden // num_heads
    projection = partial(dummy_projection, kernels, quantization)
    norm: dict[str, Any] = {"norm": torch.ones(hidden), "norm_eps": 1e-6}
    heads = {"num_heads": num_heads, "num_kv_heads": num_kv_heads, "head_size": head_size}
    blocks: list[FusedBlock] = []
    for _ in range(num_layers or sizes["num_hidden_layers"]):
        qkv, gate_up = projection(hidden + 2 * num_kv_heads * head_size, hidden), projection(2 * mlp, hidden)
        blocks.append(FusedAttention(**norm, **heads, qkv=qkv, output=projection(hidden, hidden)))
        blocks.append(FusedGatedMLP(**norm, gate_up=gate_up, down=projection(hidden, mlp), activation="silu"))
    return blocks, FusedHead(**norm, output=projection(sizes["vocab_size"], hidden))


def matrices_of(blocks: Iterable[object]) -> list[Matrix]:
    """Those that multiply one token. Of experts, the first few stand for the ones that it takes."""
    matrices = []
    for block in blocks:
        matrices += [each.matrix for each in vars(block).values() if isinstance(each, Projection)]
        if isinstance(block, FusedExperts):
            experts, count = block.experts, block.experts.num_taken
            matrices += [*experts.gate_up[:count], *experts.down[:count]]
            matrices += matrices_of([block.shared] if block.shared else [])
    return matrices


def decoder_step(
    kernels: CpuKernels, weights: Decoder, num_sequences: int, length: int, num_fed: int = 1, has_outputs: bool = True
) -> tuple[Callable[[], object], int]:
    """A step that feeds each sequence's last tokens, and the bytes that it moves in decoding."""
    (blocks, head), num_pages, num_tokens = weights, num_sequences * length // PAGE_SIZE, num_sequences * num_fed
    cache, read = [], []
    for block in blocks:
        if isinstance(block, FusedAttention):
            layers = kernels.allocate_cache(1, num_pages, block.num_kv_heads, block.head_size, torch.float16)
            cache.append(layers[0].fill_(0.01))
            read.append(cache[-1][:, : num_sequences * min(block.rule.window or length, length) // PAGE_SIZE])
        elif isinstance(block, FusedDeltaNet):  # a sequence reads one slot and writes another
            cache.append(torch.full((2 * num_sequences, block.rule.state_size), 0.01))
            read.append(cache[-1])
    sequences = torch.arange(num_sequences, dtype=torch.int32)
    starts = torch.arange(num_sequences + 1, dtype=torch.int32) * num_fed
    targets = torch.full((num_tokens,), -1, dtype=torch.int32)
    targets[starts[1:] - 1] = num_sequences + sequences
    batch = PagedBatch(
        query_starts=starts,
        lengths=torch.full((num_sequences,), length, dtype=torch.int32),
        page_table=torch.arange(num_pages, dtype=torch.int32).view(num_sequences, -1),
        slots=(sequences[:, None] * length + torch.arange(length - num_fed, length)).flatten().int(),
        state_sources=sequences,
        state_targets=targets,
    )
    attentions = [block for block in blocks if isinstance(block, FusedAttention)]
    angles = torch.rand(num_tokens, min(block.head_size for block in attentions) // 2)
    rotations = [Rotation(cos=angles.cos(), sin=angles.sin())] * (1 + max(block.rotation for block in attentions))
    rows = starts[1:] - 1 if has_outputs else starts[:0]
    decoder = kernels.fuse_blocks(blocks, head)
    # Other embeddings take other experts, so that none is found in a cache.
    embeddings = cycle(torch.randn(16, num_tokens, len(head.norm)))
    read += [matrix.data for matrix in matrices_of([*blocks, head] if has_outputs else blocks)]
    return lambda: decoder(next(embeddings), rotations, batch, cache, rows), sum(each.nbytes for each in read)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, help="fewer layers than published, for a quicker run")
    parser.add_argument("--weights", nargs="+", choices=_FORMATS, default=list(_FORMATS), help="only these formats")
    arguments = parser.parse_args()
    kernels = CpuKernels(is_approximate=True, rounds_inputs=True)
    limit = max(bandwidth(kernels).values())
    print(f"{kernels.instruction_set}, {torch.get_num_threads()} threads, memory reads {limit:.1f} GB/s\n")
    print("| Model | Weights | Sequences | Context | Tokens/s | GB/s | Share |\n" + "|---" * 7 + "|")
    for model in ("qwen2-vl", "phi3.5-vision"):
        for name in arguments.weights:
            weights = dummy_decoder(kernels, model, _FORMATS[name], arguments.layers)
            for num_sequences, length in _CASES:
                step, num_bytes = decoder_step(kernels, weights, num_sequences, length)
                rate = best_rate(step, num_bytes)
                figures = f"{num_sequences * rate * 1e9 / num_bytes:.1f} | {rate:.1f} | {rate / limit:.0%}"
                print(f"| {model} | {name} | {num_sequences} | {length} | {figures} |", flush=True)
                del step
            del weights


if __name__ == "__main__":
    main()
