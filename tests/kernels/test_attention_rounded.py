"""Encoder attention in 8 bits."""

import pytest
import torch

from omnizoo.kernels import Window
from omnizoo.kernels.cpu import CpuKernels

from .helpers import int8_attention_error, random_heads

WITH_DOT_PRODUCTS = ("avx512_bf16", "avx512_vnni", "avx_vnni", "neon_dotprod", "neon_i8mm")


@pytest.fixture
def rounding(kernels):
    """On the instruction set that `kernels` has chosen."""
    return CpuKernels(rounds_attention=True)


def assert_within_rounding(attended, expected, inputs):
    errors = (attended - expected).view(len(expected), inputs[0].shape[1], -1).square().mean(2).sqrt()
    assert errors.max() <= int8_attention_error(*inputs)


@pytest.mark.parametrize("head_size", [1, 17, 33, 64, 72, 80, 112, 300])
def test_windows_are_within_int8_rounding_of_reference(rounding, reference, head_size):
    inputs = random_heads(300, head_size)
    windows = [Window(0, 65, 3, 148), Window(65, 90, 7, 8), Window(90, 130, 9, 12), Window(130, 300, 0, 300)]
    assert_within_rounding(rounding.attention(*inputs, windows), reference.attention(*inputs, windows), inputs)


def test_only_dot_products_change_the_result(rounding, kernels):
    inputs = (*random_heads(40, 64), [Window(0, 40, 0, 40)])
    is_changed = not torch.equal(rounding.attention(*inputs), kernels.attention(*inputs))
    assert is_changed == (kernels.instruction_set in WITH_DOT_PRODUCTS)


def test_a_bias_that_all_keys_share_costs_no_precision(rounding, reference):
    queries, keys, values = inputs = random_heads(200, 64)
    windows = [Window(0, 200, 0, 200)]
    attended = rounding.attention(queries, keys + 100 * torch.randn(2, 64), values, windows)
    assert_within_rounding(attended, reference.attention(*inputs, windows), inputs)


@pytest.mark.parametrize("sink", [0, 2000])
def test_many_small_weights_still_count_beside_a_large_one(rounding, reference, sink):
    """Together they weigh as much as it does, though each would round to zero on its scale."""
    queries, keys, values = torch.ones(1, 1, 16), torch.zeros(2001, 1, 16), torch.ones(2001, 1, 16)
    keys[sink], values[sink] = torch.tensor(2000.0).log() / 4, 0
    attended = rounding.attention(queries, keys, values, [Window(0, 1, 0, 2001)])
    torch.testing.assert_close(attended, torch.full((1, 16), 0.5), rtol=0, atol=0.02)


@pytest.mark.parametrize("scale", [0, 1e-20, 1000, 1e12])
def test_weights_sum_to_one_whatever_the_scores(rounding, scale):
    queries, keys, values = random_heads(201, 32)
    attended = rounding.attention(queries * scale, keys, torch.full_like(values, 3), [Window(0, 201, 0, 201)])
    torch.testing.assert_close(attended, torch.full_like(attended, 3))


def test_a_window_without_keys_gives_zeros(rounding):
    assert not rounding.attention(*random_heads(5, 32), [Window(0, 5, 2, 2)]).any()


def test_a_query_depends_on_neither_other_queries_nor_threads(rounding, set_num_threads):
    inputs = random_heads(211, 72)
    set_num_threads(1)
    whole = rounding.attention(*inputs, [Window(0, 211, 0, 211)])
    set_num_threads(3)
    windows = [Window(start, stop, 0, 211) for start, stop in [(0, 1), (1, 14), (14, 211)]]
    assert torch.equal(rounding.attention(*inputs, windows), whole)


@pytest.mark.parametrize("spoilt", [0, 2], ids=["query", "value"])
def test_a_nan_is_not_rounded_away(rounding, spoilt):
    inputs = random_heads(150, 32)
    inputs[spoilt][77, 0, 5] = torch.nan
    assert rounding.attention(*inputs, [Window(0, 150, 0, 150)])[77, 5].isnan()
