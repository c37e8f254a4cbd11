"""Delta nets and experts at Qwen3.5's published sizes, against their targets: python -m benchmarks.hybrid_rate.

Times the native decoder step on dummy weights, and fails if a target is missed. Decoding counts the bytes of the
matrices, the KV cache, and the recurrent state as read and as written. It counts only the experts that are taken, so
reading others lowers the share. Prefill counts only the operations of the matrices, so the delta rule is overhead.
"""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from benchmarks.decode_rate import Decoder, decoder_step, dummy_decoder, dummy_projection, matrices_of
from benchmarks.limits import bandwidth, best_rate
from omnizoo.kernels import DeltaRule, ExpertWeights, Matrix, Quantization
from omnizoo.kernels.cpu import CpuKernels
from omnizoo.kernels.fusing import (
    FusedAttention,
    FusedBlock,
    FusedDeltaNet,
    FusedExperts,
    FusedGatedMLP,
    FusedHead,
    Projection,
    SharedExpert,
)


class Sizes(NamedTuple):
    hidden: int
    num_heads: int
    num_value_heads: int
    mlp_width: int
    num_experts: int = 0


_SMALL = Sizes(hidden=1024, num_heads=8, num_value_heads=16, mlp_width=3584)
_MIXTURE = Sizes(hidden=2048, num_heads=16, num_value_heads=32, mlp_width=512, num_experts=256)
_SMALL_LAYERS, _VOCAB, _TAKEN = 24, 248320, 8
_KV_HEADS, _HEAD_SIZE = 2, 256
_KEY_HEADS, _DELTA_SIZE, _TAPS = 16, 128, 4
# Each run of this many layers ends in attention.
_PERIOD = 4

_FORMATS: dict[str, Quantization | None] = {"bfloat16": None, "int8": "int8"}
_CONTEXT, _PROMPT, _ROUNDS = 64, 512, 5


@dataclass(frozen=True)
class DummyHybrid:
    kernels: CpuKernels
    sizes: Sizes
    quantization: Quantization | None

    def decoder(self, num_layers: int, vocab_size: int = 1) -> Decoder:
        blocks: list[FusedBlock] = []
        for layer in range(1, num_layers + 1):
            blocks.append(self._delta_net() if layer % _PERIOD else self._attention())
            blocks.append(self._experts() if self.sizes.num_experts else self._dense())
        return blocks, FusedHead(**self._norm(), output=self._projection(vocab_size, self.sizes.hidden))

    def _delta_net(self) -> FusedDeltaNet:
        hidden, heads = self.sizes.hidden, self.sizes.num_value_heads
        rule = DeltaRule(
            num_key_heads=_KEY_HEADS,
            num_value_heads=heads,
            key_size=_DELTA_SIZE,
            value_size=_DELTA_SIZE,
            convolution=torch.randn(_TAPS, (2 * _KEY_HEADS + heads) * _DELTA_SIZE),
            decay_rates=torch.rand(heads),
            decay_biases=torch.zeros(heads),
            norm=torch.ones(_DELTA_SIZE),
            norm_eps=1e-6,
        )
        width = heads * _DELTA_SIZE
        inputs, output = self._projection(rule.num_channels + width, hidden), self._projection(hidden, width)
        return FusedDeltaNet(**self._norm(), inputs=inputs, gates=self._scores(2 * heads), rule=rule, output=output)

    def _attention(self) -> FusedAttention:
        hidden, heads = self.sizes.hidden, self.sizes.num_heads
        return FusedAttention(
            **self._norm(),
            qkv=self._projection(2 * (heads + _KV_HEADS) * _HEAD_SIZE, hidden),
            output=self._projection(hidden, heads * _HEAD_SIZE),
            num_heads=heads,
            num_kv_heads=_KV_HEADS,
            head_size=_HEAD_SIZE,
            head_norms=(torch.ones(_HEAD_SIZE), torch.ones(_HEAD_SIZE)),
            output_gate=True,
        )

    def _dense(self) -> FusedGatedMLP:
        return FusedGatedMLP(**self._norm(), **self._mlp(), activation="silu")

    def _experts(self) -> FusedExperts:
        def copies(matrix: Matrix) -> list[Matrix]:
            return [replace(matrix, data=matrix.data.clone()) for _ in range(self.sizes.num_experts)]

        shared = SharedExpert(**self._mlp(), gate=self._scores(1))
        gate_up, down = copies(shared.gate_up.matrix), copies(shared.down.matrix)
        experts = ExpertWeights(gate_up=gate_up, down=down, activation="silu", num_taken=_TAKEN, renormalizes=True)
        return FusedExperts(**self._norm(), router=self._scores(len(down)), experts=experts, shared=shared)

    def _mlp(self) -> dict[str, Any]:
        hidden, width = self.sizes.hidden, self.sizes.mlp_width
        return {"gate_up": self._projection(2 * width, hidden), "down": self._projection(hidden, width)}

    def _norm(self) -> dict[str, Any]:
        return {"norm": torch.ones(self.sizes.hidden), "norm_eps": 1e-6}

    def _projection(self, outputs: int, inputs: int) -> Projection:
        return dummy_projection(self.kernels, self.quantization, outputs, inputs)

    def _scores(self, outputs: int) -> Projection:
        """Never quantised, and with rows that differ, so that tokens take different experts."""
        weight = torch.randn(outputs, self.sizes.hidden) * self.sizes.hidden**-0.5
        return Projection(matrix=self.kernels.pack(weight.bfloat16()))


class Result(NamedTuple):
    work: str
    rate: float
    limit: float
    unit: str
    target: float


def decode_rate(
    kernels: CpuKernels, weights: Decoder, has_outputs: bool, length: int = _CONTEXT
) -> tuple[float, float]:
    """With the limit. A shared machine's bandwidth drifts, so they are measured in turns; the median pair counts."""
    step = decoder_step(kernels, weights, 1, length, has_outputs=has_outputs)
    pairs = [(best_rate(*step), max(bandwidth(kernels).values())) for _ in range(_ROUNDS)]
    return sorted(pairs, key=lambda pair: pair[0] / pair[1])[_ROUNDS // 2]


def prefill_rate(kernels: CpuKernels, weights: Decoder) -> float:
    step, _ = decoder_step(kernels, weights, 1, _PROMPT, num_fed=_PROMPT, has_outputs=False)
    return best_rate(step, 2 * _PROMPT * sum(each.num_outputs * each.num_inputs for each in matrices_of(weights[0])))


def measure(kernels: CpuKernels, quantization: Quantization | None) -> Iterator[Result]:
    small, mixture = (DummyHybrid(kernels, sizes, quantization) for sizes in (_SMALL, _MIXTURE))
    rate, limit = decode_rate(kernels, small.decoder(_SMALL_LAYERS, _VOCAB), has_outputs=True)
    yield Result("0.8B decodes", rate, limit, "GB/s", 0.8)
    dense = prefill_rate(kernels, dummy_decoder(kernels, "qwen2-vl", quantization, 2))
    rate = prefill_rate(kernels, small.decoder(_PERIOD))
    yield Result("0.8B prefills, against Qwen2-VL-2B", rate, dense, "Gop/s", 0.7)
    # The head would outweigh four layers, and hide them.
    rate, limit = decode_rate(kernels, mixture.decoder(_PERIOD), has_outputs=False)
    yield Result("four layers of 35B-A3B decode", rate, limit, "GB/s", 0.7)


def count_misses(measure: Callable[[CpuKernels, Quantization | None], Iterator[Result]]) -> int:
    """Prints the results for each format of weights."""
    kernels = CpuKernels(is_approximate=True)
    num_missed = 0
    print(f"{kernels.instruction_set}, {torch.get_num_threads()} threads\n")
    print("| Work | Weights | Rate | Limit | Share | Target |\n" + "|---" * 6 + "|")
    for name, quantization in _FORMATS.items():
        for work, rate, limit, unit, target in measure(kernels, quantization):
            figures = f"{rate:.1f} {unit} | {limit:.1f} {unit} | {rate / limit:.0%} | {target:.0%}"
            print(f"| {work} | {name} | {figures} |", flush=True)
            num_missed += rate < target * limit
    return num_missed


def main() -> None:
    if num_missed := count_misses(measure):
        sys.exit(f"Targets missed: {num_missed}.")


if __name__ == "__main__":
    main()
