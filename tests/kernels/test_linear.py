import pytest
import torch

from .helpers import ACTIVATIONS, FORMATS, assert_close, random_weight, strided


@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("shape", [(1, 1), (5, 17), (32, 256), (33, 257), (214, 588), (600, 40), (47, 3420)])
def test_linear_matches_reference(kernels, reference, shape, dtype):
    weight = random_weight(*shape, dtype)
    matrix, expected_matrix = kernels.pack(weight), reference.pack(weight)
    assert matrix.data.dtype == dtype
    for num_rows in [*range(14), 16, 32, 33, 81, 310]:
        x = strided(num_rows, shape[1])
        assert_close(kernels.linear(x, matrix), reference.linear(x, expected_matrix))


@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
@pytest.mark.parametrize("num_rows", [1, 19, 1100])
def test_linear_applies_bias_activation_and_residual(kernels, reference, num_rows, activation):
    weight, x = random_weight(77, 300), strided(num_rows, 300)
    extras = (torch.randn(77), activation, strided(num_rows, 77))
    assert_close(kernels.linear(x, kernels.pack(weight), *extras), reference.linear(x, reference.pack(weight), *extras))


def test_linear_accepts_any_strides(kernels, reference):
    weight, x = random_weight(40, 50).T, torch.randn(40, 9).T
    extras = (torch.randn(100)[::2], None, torch.randn(50).expand(9, 50))
    assert_close(kernels.linear(x, kernels.pack(weight), *extras), reference.linear(x, reference.pack(weight), *extras))


@pytest.mark.parametrize("dtype", FORMATS)
def test_a_row_depends_on_neither_its_batch_nor_the_threads(kernels, set_num_threads, dtype):
    matrix, x = kernels.pack(random_weight(214, 588, dtype)), torch.randn(200, 588)
    whole = kernels.linear(x, matrix, activation="gelu")
    for num_threads, chunk_size in [(1, 1), (2, 7), (3, 16), (5, 81)]:
        set_num_threads(num_threads)
        assert torch.equal(
            torch.cat([kernels.linear(c, matrix, activation="gelu") for c in x.split(chunk_size)]), whole
        )


@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("num_rows", [0, 1, 90])
def test_gather_returns_the_stored_rows(kernels, num_rows, dtype):
    weight, rows = random_weight(71, 60, dtype)[:, 4:41], torch.randint(71, (num_rows,))
    assert torch.equal(kernels.gather(kernels.pack(weight), rows), weight[rows].float())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_value_survives_packing(kernels, dtype):
    weight = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(256, 256)
    unpacked = kernels.gather(kernels.pack(weight), torch.arange(256))
    torch.testing.assert_close(unpacked, weight.float(), atol=0, rtol=0, equal_nan=True)
