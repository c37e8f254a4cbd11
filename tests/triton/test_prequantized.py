"""A checkpoint's quantised weights. OMNIZOO_TEST_TRITON=all takes every scheme with every tile."""

import os

import pytest
import torch

from gpu.schemes import SCHEMES, random_weight, values_of
from omnizoo.kernels import ExpertWeights, QuantizedWeight, WeightScheme

IS_THOROUGH = os.environ.get("OMNIZOO_TEST_TRITON") == "all"


def check_product(trial, parts, tokens):
    matrix, dense = trial.kernels.pack_quantized(parts), trial.reference.pack(values_of(parts))
    outputs, inputs = dense.data.shape
    x, bias, residual = (
        trial.random(tokens, inputs + 8)[:, :inputs],
        trial.random(outputs),
        trial.random(tokens, outputs),
    )
    got = trial.kernels.linear(trial.put(x), matrix, trial.put(bias), "silu", trial.put(residual))
    trial.check(got, trial.reference.linear(x, dense, bias, "silu", residual))


@pytest.mark.parametrize("name", SCHEMES)
def test_weights_are_exactly_the_files_and_take_the_planned_bytes(exact, name):
    weight = random_weight(name, 8, 512)
    matrix, rows = exact.kernels.pack_quantized([weight]), torch.tensor([7, 0, 5, 5])
    assert torch.equal(exact.kernels.gather(matrix, rows.to(exact.device)).cpu(), values_of([weight])[rows])
    assert 0 <= matrix.data.nbytes - SCHEMES[name].packed_bytes(8, 512) < 16


def test_every_fp8_number_is_widened_and_nan_is_refused(exact):
    def pack(levels):
        scheme, scales = WeightScheme(bits=8, is_float=True), torch.ones(1, 1, dtype=torch.float16)
        return exact.kernels.pack_quantized([QuantizedWeight(scheme=scheme, levels=levels[None], scales=scales)])

    numbers = torch.tensor([*range(127), *range(128, 255)], dtype=torch.uint8).view(torch.float8_e4m3fn)
    got = exact.kernels.gather(pack(numbers), torch.tensor([0], device=exact.device))
    assert got[0].tolist() == numbers.float().tolist()
    with pytest.raises(ValueError, match="FP8 weight is NaN"):
        pack(torch.tensor([1, torch.nan]).to(torch.float8_e4m3fn))


@pytest.mark.parametrize("tokens", [1, 17, 129] if IS_THOROUGH else [1])
@pytest.mark.parametrize("name", SCHEMES)
def test_products_with_partial_groups(trial, name, tokens):
    check_product(trial, [random_weight(name, 37 if IS_THOROUGH else 5, 277, fillers=7)], tokens)


def test_parts_of_different_formats_and_orders(trial):
    shapes = [("q4_k", 3), ("q4_k", 2), (torch.bfloat16, 4), ("gptq", 17), ("gptq", 1), (torch.float32, 2)]
    parts = [random_weight(name, outputs, 40, seed, fillers=seed) for seed, (name, outputs) in enumerate(shapes)]
    check_product(trial, parts, 17)
    rows, matrix = torch.tensor([28, 0, 4, 5, 9, 25, 26]), trial.kernels.pack_quantized(parts)
    trial.check(trial.kernels.gather(matrix, rows.to(trial.device)), values_of(parts)[rows])
    with pytest.raises(ValueError, match="takes 40 inputs, not 41"):
        trial.kernels.linear(trial.put(trial.random(1, 41)), matrix)


def test_a_matrix_of_several_slabs_with_expanded_scales(exact):
    levels = torch.randint(32, (8200, 128), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    scales = torch.tensor(0.5, dtype=torch.float16).expand(8200, 1)
    matrix = exact.kernels.pack_quantized([QuantizedWeight(scheme=WeightScheme(bits=5), levels=levels, scales=scales)])
    got = exact.kernels.gather(matrix, torch.tensor([8191, 8199], device=exact.device))
    assert torch.equal(got.cpu(), levels[[8191, 8199]] / 2)


@pytest.mark.parametrize(
    ("formats", "tokens"),
    [
        pytest.param([("q4_k", "q4_k", "q6_k")] * 2, 1, id="alike"),
        pytest.param([("gptq", "gptq", "gptq")] * 2, 5, id="an order each"),
        pytest.param([("q5_1", "fp8-block", "awq"), ("q8_0", "q8_0", torch.float16)], 3, id="mixed"),
    ],
)
def test_experts(trial, formats, tokens):
    gate_up = [[random_weight(name, 19, 40, seed, 3) for name in names[:2]] for seed, names in enumerate(formats)]
    down = [[random_weight(names[2], 40, 19, seed, 3)] for seed, names in enumerate(formats)]

    def pack(parts):
        return trial.kernels.pack(parts[0]) if torch.is_tensor(parts[0]) else trial.kernels.pack_quantized(parts)

    settings = {"activation": "silu", "num_taken": 2, "renormalizes": True}
    ours, theirs = (
        ExpertWeights(gate_up=[*map(packed, gate_up)], down=[*map(packed, down)], **settings)
        for packed in (pack, lambda parts: trial.reference.pack(values_of(parts)))
    )
    x, scores = trial.random(tokens, 43)[:, :40], trial.random(tokens, len(formats))
    got = trial.kernels.mix_experts(trial.put(x), trial.put(scores), ours)
    trial.check(got, trial.reference.mix_experts(x, scores, theirs))
