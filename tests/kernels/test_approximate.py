"""Products in int8, int4 and bfloat16."""

import pytest
import torch

from omnizoo.kernels import packed_bytes
from omnizoo.kernels.cpu import CpuKernels

from .helpers import FORMATS, assert_close, random_weight, strided

QUANTIZATIONS = ["int8", "int4"]
SHAPES = [(1, 1), (5, 17), (33, 257), (214, 588), (47, 2100)]
ROW_COUNTS = [*range(14), 33, 150]


@pytest.fixture
def approximate(kernels):
    return CpuKernels(is_approximate=True)


def relative_error(actual, expected):
    return (actual - expected).norm() / expected.norm()


@pytest.mark.parametrize("quantization", QUANTIZATIONS)
@pytest.mark.parametrize("shape", SHAPES)
def test_quantised_linear_matches_reference(kernels, reference, shape, quantization):
    weight, x = random_weight(*shape), strided(max(ROW_COUNTS), shape[1])
    bias, residual = torch.randn(shape[0]), strided(len(x), shape[0])
    matrix = kernels.pack(weight, quantization)
    expected = reference.linear(x, reference.pack(weight, quantization), bias, "silu", residual)
    for count in ROW_COUNTS:
        assert_close(kernels.linear(x[:count], matrix, bias, "silu", residual[:count]), expected[:count])


@pytest.mark.parametrize("quantization", QUANTIZATIONS)
@pytest.mark.parametrize("dtype", FORMATS)
def test_quantised_gather_matches_reference(kernels, reference, dtype, quantization):
    weight, rows = random_weight(71, 200, dtype)[:, 4:141], torch.randint(71, (90,))
    weight[rows[0]] = 0
    assert_close(*(each.gather(each.pack(weight, quantization), rows) for each in (kernels, reference)), 1e-6)


@pytest.mark.parametrize(("quantization", "bound"), [("int8", 0.015), ("int4", 0.09)])
def test_quantising_stays_near_the_exact_product_despite_outliers(reference, quantization, bound):
    weight, x, rows = random_weight(64, 500).float(), torch.randn(20, 500), torch.arange(64)
    x[:, 7::50] *= 40
    matrix = reference.pack(weight, quantization)
    assert relative_error(reference.linear(x, matrix), x @ weight.T) < bound
    assert relative_error(reference.gather(matrix, rows), weight) < bound


@pytest.mark.parametrize("quantization", QUANTIZATIONS)
def test_the_largest_integers_do_not_saturate(kernels, quantization):
    # The first value of a block is spread evenly, so that every integer has the largest magnitude.
    weight = torch.zeros(2, 4096)
    weight[0, ::64], weight[1, ::64] = 1, -1
    assert_close(kernels.linear(weight, kernels.pack(weight, quantization)), weight @ weight.T)


@pytest.mark.parametrize("quantization", QUANTIZATIONS)
def test_zeros_stay_zero_and_nan_stays_in_its_row(kernels, quantization):
    x = torch.randn(3, 70)
    x[0], x[1, 69] = 0, torch.nan
    zeros, poisoned, ordinary = kernels.linear(x, kernels.pack(random_weight(9, 70), quantization))
    assert not zeros.any()
    assert poisoned.isnan().all()
    assert ordinary.isfinite().all()


@pytest.mark.parametrize("shape", SHAPES)
def test_bfloat16_products_round_only_the_inputs(approximate, shape):
    weight, x = random_weight(*shape), strided(max(ROW_COUNTS), shape[1])
    matrix = approximate.pack(weight)
    rounded = x.bfloat16().float() if approximate.instruction_set == "avx512_bf16" else x
    expected = rounded @ weight.float().T
    for count in ROW_COUNTS:
        assert_close(approximate.linear(x[:count], matrix), expected[:count])
    assert torch.equal(approximate.gather(matrix, torch.arange(shape[0])), weight.float())


@pytest.mark.parametrize("quantization", [None, *QUANTIZATIONS])
def test_a_row_depends_on_neither_its_batch_nor_the_threads(approximate, set_num_threads, quantization):
    matrix, x = approximate.pack(random_weight(70, 1100), quantization), torch.randn(160, 1100)
    whole = approximate.linear(x, matrix)
    for num_threads, chunk_size in [(1, 1), (2, 23), (3, 81)]:
        set_num_threads(num_threads)
        assert torch.equal(torch.cat([approximate.linear(chunk, matrix) for chunk in x.split(chunk_size)]), whole)


@pytest.mark.parametrize("quantization", [None, *QUANTIZATIONS])
def test_packed_bytes_is_what_a_matrix_holds(kernels, quantization):
    matrix = kernels.pack(random_weight(64, 100), quantization)
    assert matrix.data.nbytes == packed_bytes(64, 100, torch.bfloat16, quantization)


def test_an_unknown_quantization_is_refused(kernels, reference):
    for each in (kernels, reference):
        with pytest.raises(ValueError, match=r"'int3'.*int8, int4"):
            each.pack(random_weight(4, 4), "int3")


def test_a_matrix_whose_sums_could_overflow_is_refused(kernels):
    with pytest.raises(ValueError, match="at most 131072 inputs"):
        kernels.pack(random_weight(1, 140_000), "int8")
