"""The machine's memory bandwidth and GEMM rates, each by several methods, as JSON: python -m benchmarks.limits."""

import json
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from omnizoo.kernels import cpu

_SECONDS_EACH = 0.4
_SHAPES = ((2048, 2048, 2048), (1024, 768, 3072))


def best_rate(work: Callable[[], object], amount: int) -> float:
    """Billions a second, in the quickest of several tries."""
    time.sleep(0.15)  # for the previous library's threads to stop spinning
    durations: list[float] = []
    while len(durations) < 3 or sum(durations) < _SECONDS_EACH:
        start = time.perf_counter()
        work()
        durations.append(time.perf_counter() - start)
    return amount / min(durations) / 1e9


def bandwidth(kernels: cpu.CpuKernels | None) -> dict[str, float]:
    matrix, row = torch.full((1 << 16, 1 << 12), 0.5), torch.ones(1, 1 << 12)  # 1 GiB, beyond any cache
    methods = {"torch's sum": matrix.sum, "NumPy's BLAS": partial(np.dot, matrix.numpy(), row[0].numpy())}
    if kernels:
        methods["omnizoo's kernel"] = partial(kernels.linear, row, kernels.pack(matrix))
    return {method: best_rate(work, matrix.nbytes) for method, work in methods.items()}


def gemm_rates(kernels: cpu.CpuKernels | None) -> dict[str, dict[str, float]]:
    rates: dict[str, dict[str, float]] = {"float32": {}, "int8": {}}
    for rows, inputs, outputs in _SHAPES:
        x, weight = torch.randn(rows, inputs), torch.randn(outputs, inputs)
        methods = {
            ("float32", "NumPy's BLAS"): partial(np.dot, x.numpy(), weight.numpy().T),
            ("float32", "torch"): partial(torch.mm, x, weight.T),
            ("int8", "torch"): partial(torch._int_mm, x.to(torch.int8), weight.to(torch.int8).T),
        }
        if kernels:
            methods["float32", "omnizoo's kernel"] = partial(kernels.linear, x, kernels.pack(weight))
            methods["int8", "omnizoo's kernel"] = partial(kernels.linear, x, kernels.pack(weight, "int8"))
        for (kind, method), work in methods.items():
            rates[kind][method] = max(rates[kind].get(method, 0), best_rate(work, 2 * rows * inputs * outputs))
    return rates


if __name__ == "__main__":
    native = cpu.CpuKernels() if cpu.available_instruction_sets() else None
    print(json.dumps({"memory": bandwidth(native), **gemm_rates(native)}))
