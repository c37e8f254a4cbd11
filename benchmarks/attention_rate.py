"""The rate of attention on the `cpu` kernels, beside PyTorch in the same run: python -m benchmarks.attention_rate.

Encoder attention is set against PyTorch's own, and decoding against a plain read of the same KV cache.
`OMNIZOO_CPU_ISA` and `OMP_NUM_THREADS` choose the instruction set and the number of threads.
"""

import time
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F

from omnizoo.kernels import PAGE_SIZE, PagedBatch, Window
from omnizoo.kernels.cpu import CpuKernels

ROUNDS = 5
CACHE_BYTES = 512 << 20  # more than a processor's caches hold
# Tokens, tokens in a window, heads, head size.
ENCODERS = [
    (1024, 1024, 12, 64),
    (1024, 1024, 16, 72),
    (1024, 1024, 16, 80),
    (1024, 1024, 16, 112),
    (4096, 64, 16, 80),
    (4096, 4096, 4, 80),
]
# Sequences, tokens in each, heads, KV heads, head size.
DECODERS = [(1, 4000, 12, 2, 128), (1, 4000, 32, 32, 96), (16, 100, 9, 3, 64)]


def best_seconds(*calls: Callable[[], object]) -> list[float]:
    """The calls take turns, so that a busy machine slows them alike."""

    def seconds(call: Callable[[], object]) -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    rounds = [[seconds(call) for call in calls] for _ in range(ROUNDS)]
    return [min(times) for times in zip(*rounds, strict=True)]


def encoder_row(num_tokens: int, window: int, num_heads: int, head_size: int) -> str:
    queries, keys, values = torch.randn(num_tokens, 3, num_heads, head_size).unbind(1)
    windows = [Window(start, start + window, start, start + window) for start in range(0, num_tokens, window)]
    q, k, v = (x.unflatten(0, (-1, window)).transpose(1, 2) for x in (queries, keys, values))
    modes = CpuKernels(), CpuKernels(is_approximate=True), CpuKernels(is_approximate=True, rounds_attention=True)
    times = best_seconds(
        *(partial(kernels.attention, queries, keys, values, windows) for kernels in modes),
        lambda: F.scaled_dot_product_attention(q, k, v),
    )
    operations = 4 * num_tokens * window * num_heads * head_size
    rates = " | ".join(f"{operations / 1e9 / seconds:.0f} ({times[-1] / seconds:.2f}x)" for seconds in times)
    return f"| {num_tokens} in windows of {window}, {num_heads} heads of {head_size} | {rates} |"


def decoder_row(shape: tuple[int, int, int, int, int], dtype: torch.dtype) -> str:
    num_sequences, length, num_heads, num_kv_heads, head_size = shape
    kernels = CpuKernels()
    pages = torch.arange(num_sequences * -(-length // PAGE_SIZE), dtype=torch.int32).view(num_sequences, -1)
    layer_bytes = 2 * num_sequences * length * num_kv_heads * head_size * dtype.itemsize
    cache = kernels.allocate_cache(CACHE_BYTES // layer_bytes, pages.numel(), num_kv_heads, head_size, dtype).fill_(0.5)
    batch = PagedBatch(
        query_starts=torch.arange(num_sequences + 1, dtype=torch.int32),
        lengths=torch.full((num_sequences,), length, dtype=torch.int32),
        page_table=pages,
        slots=pages[:, -1] * PAGE_SIZE + (length - 1) % PAGE_SIZE,
    )
    queries, keys, values = (torch.randn(num_sequences, n, head_size) for n in (num_heads, num_kv_heads, num_kv_heads))
    attending, reading = best_seconds(
        lambda: [kernels.paged_attention(queries, keys, values, batch, layer) for layer in cache],
        cache.view(torch.float32).sum,
    )
    rate, limit = len(cache) * layer_bytes / 1e9 / attending, cache.nbytes / 1e9 / reading
    name = f"{num_sequences} x {length} tokens, {num_heads} heads, {num_kv_heads} KV heads of {head_size}, {dtype}"
    return f"| {name} | {rate:.1f} ({rate / limit:.2f}x) | {limit:.1f} |"


def main() -> None:
    print(f"{CpuKernels().instruction_set}, {torch.get_num_threads()} threads\n")
    print("| Encoder, GFLOP/s | Exact | Approximate | Quantised | PyTorch, float32 |\n|---|---|---|---|---|")
    for encoder in ENCODERS:
        print(encoder_row(*encoder))
    print("\n| Decoding, GB/s | Attention, with a call for each layer | Plain read |\n|---|---|---|")
    for decoder in DECODERS:
        for dtype in (torch.float32, torch.bfloat16):
            print(decoder_row(decoder, dtype))


if __name__ == "__main__":
    main()
