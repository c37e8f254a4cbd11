"""Encoder attention where bfloat16 arithmetic is allowed."""

import math

import pytest
import torch

from omnizoo.kernels import Window
from omnizoo.kernels.cpu import CpuKernels

from .helpers import Sequences, random_heads

# Rounding to bfloat16 changes a weight by at most 2^-8 of itself, and the cheap exponential by at most half of that.
WEIGHT_ERROR = 1.5 * 2**-8


@pytest.fixture
def approximate(kernels):
    """On the instruction set that `kernels` has chosen."""
    return CpuKernels(is_approximate=True)


def rounded(queries, keys, values):
    """What the products see. Queries are rounded once they are scaled for a softmax in base 2."""
    scale = 1 / (math.log(2) * math.sqrt(queries.shape[2]))
    return (queries * scale).bfloat16().float() / scale, keys.bfloat16().float(), values.bfloat16().float()


@pytest.mark.parametrize("head_size", [1, 17, 33, 64, 72, 80, 112, 300])
def test_windows_are_within_bfloat16_rounding_of_reference(approximate, reference, head_size):
    inputs = random_heads(300, head_size)
    windows = [Window(0, 65, 3, 148), Window(65, 90, 7, 8), Window(90, 130, 9, 12), Window(130, 300, 0, 300)]
    queries, keys, values = rounded(*inputs) if approximate.instruction_set == "avx512_bf16" else inputs
    expected = reference.attention(queries, keys, values, windows)
    # The weights' errors reach a result through its weighted sum, and again through their total.
    bound = WEIGHT_ERROR * (reference.attention(queries, keys, values.abs(), windows) + expected.abs())
    assert ((approximate.attention(*inputs, windows) - expected).abs() <= bound).all()


def test_only_bf16_instructions_change_the_result(approximate, kernels):
    inputs = (*random_heads(40, 64), [Window(0, 40, 0, 40)])
    is_changed = not torch.equal(approximate.attention(*inputs), kernels.attention(*inputs))
    assert is_changed == (kernels.instruction_set == "avx512_bf16")


def test_weights_sum_to_one_however_large_the_scores(approximate):
    queries, keys, values = random_heads(201, 32)
    attended = approximate.attention(queries * 1000, keys, torch.full_like(values, 3), [Window(0, 201, 0, 201)])
    torch.testing.assert_close(attended, torch.full_like(attended, 3))


def test_a_query_depends_on_neither_other_queries_nor_threads(approximate, set_num_threads):
    inputs = random_heads(211, 72)
    set_num_threads(1)
    whole = approximate.attention(*inputs, [Window(0, 211, 0, 211)])
    set_num_threads(3)
    windows = [Window(start, stop, 0, 211) for start, stop in [(0, 1), (1, 14), (14, 211)]]
    assert torch.equal(approximate.attention(*inputs, windows), whole)


def test_paged_attention_stays_exact(approximate, kernels):
    inputs, sequences = random_heads(40, 64), Sequences(1, 40)
    batch = sequences.feed([40])
    results = [k.paged_attention(*inputs, batch, sequences.new_cache(k, 1, 2, 64)[0]) for k in (approximate, kernels)]
    assert torch.equal(*results)
