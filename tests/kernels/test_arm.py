"""The NEON kernels, cross-compiled and run under QEMU. Set OMNIZOO_TEST_ARM=1 to run this."""

import os
import subprocess
from pathlib import Path

import pytest
import torch

from omnizoo.kernels import Window, packed_bytes
from omnizoo.kernels.cpu import native

from .helpers import assert_close, random_weight

pytestmark = pytest.mark.skipif(
    not os.environ.get("OMNIZOO_TEST_ARM"), reason="needs OMNIZOO_TEST_ARM=1, qemu-user and g++-aarch64-linux-gnu"
)

# The Cortex-A72 has no dot products, so it would trap on one.
BUILDS = {"neon": ("cortex-a72", []), "neon_dotprod": ("max", ["-march=armv8.2-a+dotprod", "-DOMNIZOO_DOTPROD"])}


@pytest.fixture(scope="module", params=BUILDS)
def command(request, tmp_path_factory):
    cpu, flags = BUILDS[request.param]
    source, program = Path(__file__).with_name("arm_driver.cpp"), tmp_path_factory.mktemp("arm") / "driver"
    compiler = ["aarch64-linux-gnu-g++", "-std=c++17", "-O1", "-ffp-contract=off", "-static", "-pthread"]
    headers = Path(native.__file__).with_name("csrc")
    subprocess.run([*compiler, "-DOMNIZOO_NEON", *flags, "-I", headers, source, "-o", program], check=True)
    return ["qemu-aarch64", "-cpu", cpu, program]


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
@pytest.mark.parametrize(("num_rows", "num_outputs", "num_inputs"), [(1, 33, 1100), (5, 7, 17), (35, 40, 72)])
def test_neon_matches_reference(command, reference, num_rows, num_outputs, num_inputs, quantization):
    weight, x = random_weight(num_outputs, num_inputs), torch.randn(num_rows, num_inputs) / 2
    panel_bytes = packed_bytes(native.PANEL_WIDTH, num_inputs, weight.dtype, quantization)
    sizes = torch.tensor([num_rows, *weight.shape, native.ENCODINGS[quantization or "widened"], panel_bytes])
    request = b"".join(part.view(torch.uint8).numpy().tobytes() for part in (sizes, weight, x))
    reply = subprocess.run(command, input=request, stdout=subprocess.PIPE, check=True).stdout

    matrix, head = reference.pack(weight, quantization), x[:, None]
    expected = [
        reference.linear(x, matrix, activation="silu"),
        reference.gather(matrix, torch.arange(num_outputs)),
        reference.attention(head, head, head, [Window(0, num_rows, 0, num_rows)]),
    ]
    actual = torch.frombuffer(bytearray(reply), dtype=torch.float32)
    assert_close(actual, torch.cat([part.flatten() for part in expected]))
