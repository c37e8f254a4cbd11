"""Decoding at published sizes, as a share of the memory bandwidth: python -m benchmarks.decode_rate.

Times the native decoder step on dummy weights. The bytes are those of the matrices and of the KV cache that it reads.
"""

import argparse
from collections.abc import Callable
from functools import partial

import torch

from benchmarks.limits import bandwidth, best_rate
from benchmarks.published_sizes import SIZES
from omnizoo.kernels import PAGE_SIZE, DecoderWeights, LayerWeights, PagedBatch, Projection, Quantization, Rotation
from omnizoo.kernels.cpu import CpuKernels

_FORMATS: dict[str, Quantization | None] = {"bfloat16": None, "int8": "int8", "int4": "int4"}
# Sequences, and the tokens that each has in its context.
_CASES = ((1, 64), (1, 4000), (4, 64), (16, 64))


def dummy_decoder(
    kernels: CpuKernels, model: str, quantization: Quantization | None, num_layers: int | None
) -> DecoderWeights:
    sizes = SIZES[model]
    hidden, mlp = sizes["hidden_size"], sizes["intermediate_size"]
    num_heads, num_kv_heads = sizes["num_attention_heads"], sizes["num_key_value_heads"]
    head_size = hidden // num_heads

    def projection(outputs: int, inputs: int) -> Projection:
        row = (torch.randn(inputs) / inputs).bfloat16()
        return Projection(matrix=kernels.pack(row.expand(outputs, inputs), quantization))

    def layer() -> LayerWeights:
        return LayerWeights(
            attention_norm=torch.ones(hidden),
            qkv=projection(hidden + 2 * num_kv_heads * head_size, hidden),
            output=projection(hidden, hidden),
            mlp_norm=torch.ones(hidden),
            gate_up=projection(2 * mlp, hidden),
            down=projection(hidden, mlp),
        )

    return DecoderWeights(
        layers=[layer() for _ in range(num_layers or sizes["num_hidden_layers"])],
        final_norm=torch.ones(hidden),
        head=projection(sizes["vocab_size"], hidden),
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_size=head_size,
        norm_eps=1e-6,
        activation="silu",
    )


def decode_step(
    kernels: CpuKernels, weights: DecoderWeights, num_sequences: int, length: int
) -> tuple[Callable[[], object], int]:
    """One step, and the bytes that it reads."""
    num_pages = num_sequences * length // PAGE_SIZE
    cache = kernels.allocate_cache(
        len(weights.layers), num_pages, weights.num_kv_heads, weights.head_size, torch.float16
    ).fill_(0.01)
    pages = torch.arange(num_pages, dtype=torch.int32).view(num_sequences, -1)
    starts = torch.arange(num_sequences + 1, dtype=torch.int32)
    batch = PagedBatch(
        query_starts=starts,
        lengths=torch.full((num_sequences,), length, dtype=torch.int32),
        page_table=pages,
        slots=(pages[:, -1] + 1) * PAGE_SIZE - 1,
    )
    angles = torch.rand(num_sequences, weights.head_size // 2)
    embeddings = torch.randn(num_sequences, len(weights.final_norm))
    rotation = Rotation(cos=angles.cos(), sin=angles.sin())
    projections = [each for layer in weights.layers for each in (layer.qkv, layer.output, layer.gate_up, layer.down)]
    num_bytes = cache.nbytes + sum(each.matrix.data.nbytes for each in (*projections, weights.head))
    return partial(kernels.fuse_decoder(weights), embeddings, rotation, batch, cache, starts[:-1]), num_bytes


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
