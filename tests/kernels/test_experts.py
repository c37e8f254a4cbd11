import weakref
from dataclasses import replace

import pytest
import torch

from omnizoo.kernels import mixture
from omnizoo.kernels.cpu import CpuKernels

from .helpers import assert_close, random_experts, strided


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": torch.float16, "activation": "gelu", "renormalizes": False, "count": 37, "num_taken": 8},
        {"dtype": torch.float32, "hidden_size": 301, "width": 270, "count": 2, "num_taken": 2},
        {"scales": torch.linspace(-1, 2, 7)},
        {"scales": torch.linspace(-1, 2, 7), "renormalizes": False},
        {"hidden_size": 1, "width": 1, "count": 1, "num_taken": 1},
    ],
)
def test_experts_match_reference(kernels, reference, options):
    experts, expected = random_experts(kernels, **options), random_experts(reference, **options)
    for num_rows in (0, 1, 5, 150):
        x, scores = strided(num_rows, experts.down[0].num_outputs), strided(num_rows, len(experts.down))
        assert_close(kernels.mix_experts(x, scores, experts), reference.mix_experts(x, scores, expected))


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_approximate_experts_match_their_own_products(kernels, quantization):
    kernels = CpuKernels(is_approximate=True)
    experts, x, scores = random_experts(kernels, quantization=quantization), strided(90, 52), strided(90, 7)
    assert_close(kernels.mix_experts(x, scores, experts), mixture.run(kernels, x, scores, experts))


def test_a_scale_is_as_good_as_scaled_weights(reference):
    experts, scales = random_experts(reference, dtype=torch.float32), torch.randn(7)
    x, scores = torch.randn(9, 52), torch.randn(9, 7)
    down = [reference.pack(matrix.data * scale) for matrix, scale in zip(experts.down, scales, strict=True)]
    expected = reference.mix_experts(x, scores, replace(experts, down=down))
    assert_close(reference.mix_experts(x, scores, replace(experts, scales=scales)), expected)


def test_the_first_of_equal_scores_is_taken(kernels, reference):
    x, scores = torch.randn(60, 52), torch.randint(3, (60, 7)).float()
    expected = reference.mix_experts(x, scores, random_experts(reference))
    assert_close(kernels.mix_experts(x, scores, random_experts(kernels)), expected)


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_batch_mates_and_threads_change_no_bit(kernels, set_num_threads, quantization):
    experts = random_experts(kernels, hidden_size=300, quantization=quantization)
    x, scores = torch.randn(200, 300), torch.randn(200, 7) + torch.arange(7)
    expected = kernels.mix_experts(x, scores, experts)
    for num_threads, count in [(1, 1), (3, 1), (2, 7), (1, 60), (3, 200)]:
        set_num_threads(num_threads)
        rows = torch.randperm(200)[:count]
        assert torch.equal(kernels.mix_experts(x[rows], scores[rows], experts), expected[rows])


def test_experts_that_are_not_taken_play_no_part(kernels):
    experts, x, scores = random_experts(kernels), torch.randn(20, 52), torch.randn(20, 7)
    scores[:, 2] = -torch.inf
    expected = kernels.mix_experts(x, scores, experts)
    experts.gate_up[2].data.fill_(torch.nan)
    experts.down[2].data.fill_(torch.nan)
    assert torch.equal(kernels.mix_experts(x, scores, experts), expected)


def test_a_score_of_nan_spoils_its_own_row_alone(kernels):
    experts, x, scores = random_experts(kernels), torch.randn(5, 52), torch.randn(5, 7)
    expected = kernels.mix_experts(x, scores, experts)
    scores[0], scores[1, 0], scores[2, 6] = torch.nan, torch.nan, torch.nan
    y = kernels.mix_experts(x, scores, experts)
    assert y[:3].isnan().all()
    assert torch.equal(y[3:], expected[3:])


def test_the_kernels_do_not_keep_experts_alive(kernels):
    experts = random_experts(kernels)
    kernels.mix_experts(torch.randn(1, 52), torch.randn(1, 7), experts)
    data = weakref.ref(experts.down[0].data)
    del experts
    assert data() is None
