"""The NEON kernels, cross-compiled and run under QEMU. Set OMNIZOO_TEST_ARM=1 to run this."""

import os
import subprocess
from pathlib import Path

import pytest
import torch

from omnizoo.kernels import AttentionRule, Window, packed_bytes
from omnizoo.kernels.cpu import CpuKernels, native
from omnizoo.kernels.cpu.arguments import Arguments
from omnizoo.kernels.packed_weight import PANEL_WIDTH

from .helpers import (
    RecurrentSequences,
    Sequences,
    assert_close,
    int8_attention_error,
    random_experts,
    random_rule,
    random_rule_inputs,
    random_weight,
)
from .prequantized import SCHEMES, exact, random_quantized, rounded

pytestmark = pytest.mark.skipif(
    not os.environ.get("OMNIZOO_TEST_ARM"), reason="needs OMNIZOO_TEST_ARM=1, qemu-user and g++-aarch64-linux-gnu"
)

# The Cortex-A72 has no dot products, so it would trap on one.
BUILDS = {
    "neon": ("cortex-a72", []),
    "neon_dotprod": ("max", ["-march=armv8.2-a+dotprod", "-DOMNIZOO_DOTPROD"]),
    "neon_i8mm": ("max", ["-march=armv8.2-a+dotprod+i8mm", "-DOMNIZOO_DOTPROD", "-DOMNIZOO_I8MM"]),
}
SHAPES = [(1, 33, 1100), (2, 33, 1100), (3, 40, 72), (4, 40, 72), (5, 7, 17), (35, 40, 72)]


@pytest.fixture(scope="module", params=BUILDS)
def command(request, tmp_path_factory):
    cpu, flags = BUILDS[request.param]
    source, program = Path(__file__).with_name("arm_driver.cpp"), tmp_path_factory.mktemp("arm") / "driver"
    compiler = ["aarch64-linux-gnu-g++", "-std=c++17", "-O1", "-ffp-contract=off", "-static", "-pthread"]
    headers = Path(native.__file__).with_name("csrc")
    subprocess.run([*compiler, "-DOMNIZOO_NEON", *flags, "-I", headers, source, "-o", program], check=True)
    return ["qemu-aarch64", "-cpu", cpu, program]


def run(command, job, *tensors):
    request = b"".join(part.contiguous().view(torch.uint8).numpy().tobytes() for part in tensors)
    reply = subprocess.run([*command, job], input=request, stdout=subprocess.PIPE, check=True).stdout
    return torch.frombuffer(bytearray(reply), dtype=torch.float32)


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
@pytest.mark.parametrize(("num_rows", "num_outputs", "num_inputs"), SHAPES)
def test_neon_matches_reference(command, reference, num_rows, num_outputs, num_inputs, quantization):
    weight, x = random_weight(num_outputs, num_inputs), torch.randn(num_rows, num_inputs) / 2
    panel_bytes = packed_bytes(PANEL_WIDTH, num_inputs, weight.dtype, quantization)
    sizes = torch.tensor([num_rows, *weight.shape, native.ENCODINGS[quantization or "widened"], panel_bytes])

    matrix, head = reference.pack(weight, quantization), x[:, None]
    expected = [
        reference.linear(x, matrix, activation="silu"),
        reference.gather(matrix, torch.arange(num_outputs)),
        reference.attention(head, head, head, [Window(0, num_rows, 0, num_rows)]),
    ]
    assert_close(run(command, "products", sizes, weight, x), torch.cat([part.flatten() for part in expected]))


@pytest.mark.parametrize("rounds_inputs", [False, True])
@pytest.mark.parametrize("name", [name for name, scheme in SCHEMES.items() if not scheme.has_order])
def test_neon_multiplies_a_checkpoints_weights(command, name, rounds_inputs):
    weight, x = random_quantized(SCHEMES[name], 37, 600), torch.randn(7, 600)
    matrix = CpuKernels(rounds_inputs=rounds_inputs).pack_quantized([weight])
    arguments = Arguments(native.load_library("portable"))
    described = native.Matrix.from_address(arguments.matrix("matrix", matrix).parts)
    groups = torch.frombuffer(bytearray(described.groups[0]), dtype=torch.uint8)
    request = [torch.tensor([7, 37, described.format]), groups]
    for array in ("levels", "scales", "minimums", "group_scales", "group_minimums", "zeros"):
        tensor = matrix.parts[0].tensors.get(array, torch.empty(0, dtype=torch.uint8))
        request += [torch.tensor([tensor.nbytes]), tensor]
    expected = (rounded(x, weight, "neon") if rounds_inputs else x) @ exact(weight).T
    assert_close(run(command, "grouped", *request, x), expected.flatten())


def test_neon_masked_attention_matches_reference(command, reference):
    rule = AttentionRule(scale=0.3, soft_cap=2, window=21)
    inputs, sequences = torch.randn(3, 170, 1, 19), Sequences(1, 170)
    batch, cache = sequences.feed([170]), sequences.new_cache(reference, 1, 1, 19)[0]
    actual = run(command, "masked_attention", torch.tensor([170, 19, 21]), torch.tensor([0.3, 2]), inputs)
    assert_close(actual, reference.masked_attention(*inputs, batch, cache, rule).flatten())


def test_neon_delta_rule_matches_reference(command, reference):
    rule, sequences = random_rule(1, 1, 19, 47, 4), RecurrentSequences(1, 9)
    inputs, eps = random_rule_inputs(rule, 9), torch.tensor([rule.norm_eps])
    tensors = (rule.convolution, rule.decay_rates, rule.decay_biases, eps, rule.norm)
    expected = reference.gated_delta_rule(*inputs, rule, sequences.feed([9]), sequences.new_states(rule))
    assert_close(run(command, "delta_rule", torch.tensor([9, 19, 47, 4]), *inputs, *tensors), expected.flatten())


def test_neon_experts_match_reference(command, reference):
    experts = random_experts(reference, 5, 37, 19, torch.float32, num_taken=2)
    x, scores = torch.randn(9, 37), torch.randn(9, 5)
    weights = [reference.gather(each, torch.arange(each.num_outputs)) for each in (*experts.gate_up, *experts.down)]
    actual = run(command, "experts", torch.tensor([9, 5, 37, 19]), x, scores, *weights)
    assert_close(actual, reference.mix_experts(x, scores, experts).flatten())


@pytest.mark.parametrize("head_size", [17, 72])
def test_neon_attends_in_8_bits(command, reference, head_size):
    inputs = torch.randn(3, 150, 1, head_size)
    expected = reference.attention(*inputs, [Window(0, 150, 0, 150)])
    attended = run(command, "rounded_attention", torch.tensor([150, head_size]), inputs).view_as(expected)
    assert (attended - expected).square().mean(1).sqrt().max() <= int8_attention_error(*inputs)
