"""Smoothed inputs and finer rows, against exact products."""

import pytest
import torch

from omnizoo.kernels.refined import pack_refined

from .helpers import assert_close, random_weight

pytestmark = pytest.mark.parametrize("quantization", ["int8", "int4"])


def error(kernels, x, matrix, weight):
    return (kernels.linear(x, matrix) - x @ weight.float().T).square().mean(0).sqrt()


def test_smoothing_spares_the_other_outputs_a_massive_activation(kernels, quantization):
    weight, x = random_weight(96, 300), torch.randn(5, 300)
    weight[0, 70], x[:, 70] = 30 * weight.std(), 1000
    plain, smoothed = (pack_refined(kernels, weight, quantization, None, smooths) for smooths in (False, True))
    assert error(kernels, x, smoothed, weight)[1:].norm() < error(kernels, x, plain, weight)[1:].norm() / 2


def test_a_matrix_without_spikes_is_rounded_as_usual(kernels, quantization):
    weight, x = random_weight(96, 300), torch.randn(5, 300)
    matrices = pack_refined(kernels, weight, quantization, None, True), kernels.pack(weight, quantization)
    assert torch.equal(*(kernels.linear(x, matrix) for matrix in matrices))


def test_finer_rows_are_nearer(kernels, quantization):
    weight, x = random_weight(77, 300), torch.randn(20, 300)
    errors = error(kernels, x, pack_refined(kernels, weight[:50], quantization, weight[50:], False), weight)
    assert errors[50:].max() < errors[:50].min() / 3


def test_native_code_matches_reference(kernels, reference, quantization):
    weight, x, bias, residual = random_weight(77, 300), torch.randn(20, 300), torch.randn(77), torch.randn(20, 77)
    weight[3, 299] = weight[60, 0] = 30 * weight.std()
    for rows, finer in ((weight, None), (weight[:50], weight[50:])):
        got, wanted = (
            each.linear(x, pack_refined(each, rows, quantization, finer, True), bias, "silu", residual)
            for each in (kernels, reference)
        )
        assert_close(got, wanted)
