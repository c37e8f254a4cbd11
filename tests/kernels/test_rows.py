import pytest
import torch

from .helpers import ACTIVATIONS, assert_close, random_rotation, strided

SHAPES = [(0, 8), (1, 1), (3, 7), (2, 16), (5, 214), (70, 1176)]


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_match_reference(kernels, reference, activation):
    for num_rows, width in SHAPES:
        x = strided(num_rows, 2 * width).mul_(3)
        assert_close(kernels.activation(x, activation), reference.activation(x, activation))
        assert_close(kernels.gated_activation(x, activation), reference.gated_activation(x, activation))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_keep_their_relative_accuracy_in_the_tail(kernels, reference, activation):
    x = torch.linspace(-6, 12, 5000)[None]
    exact = reference.activation(x.double(), activation)
    torch.testing.assert_close(kernels.activation(x, activation).double(), exact, atol=0, rtol=5e-6)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_of_extreme_values(kernels, reference, activation):
    x = torch.tensor([[-1e30, -1e4, -100, -0.0, 1e-30, 100, 1e4, 1e30, torch.nan]])
    torch.testing.assert_close(kernels.activation(x, activation), reference.activation(x, activation), equal_nan=True)


def test_sigmoid_gate_matches_reference(kernels, reference):
    for num_rows, width in SHAPES:
        for gate in (strided(num_rows, width).mul_(30), strided(num_rows, 1)):
            x = strided(num_rows, width)
            assert_close(kernels.sigmoid_gate(x, gate), reference.sigmoid_gate(x, gate))


@pytest.mark.parametrize(("num_rows", "width"), SHAPES)
def test_norms_match_reference(kernels, reference, num_rows, width):
    x, weight, bias = strided(num_rows, width), torch.randn(width), torch.randn(width)
    assert_close(kernels.rms_norm(x, weight, 1e-2), reference.rms_norm(x, weight, 1e-2))
    assert_close(kernels.layer_norm(x, weight, bias, 1e-2), reference.layer_norm(x, weight, bias, 1e-2))


def test_layer_norm_survives_a_large_mean(kernels, reference):
    x, weight, bias = torch.randn(4, 214) + 1000, torch.randn(214), torch.randn(214)
    assert_close(kernels.layer_norm(x, weight, bias, 1e-6), reference.layer_norm(x, weight, bias, 1e-6), 1e-3)


@pytest.mark.parametrize("style", ["neox", "interleaved"])
@pytest.mark.parametrize(("head_size", "num_pairs"), [(2, 1), (20, 10), (28, 7), (72, 36), (128, 32), (9, 0)])
def test_rotation_matches_reference(kernels, reference, head_size, num_pairs, style):
    heads_first = torch.randn(3, 5, head_size).transpose(0, 1)
    for x in [strided(0, 3, head_size), strided(1, 1, head_size), strided(150, 3, head_size), heads_first]:
        rotation, expected = random_rotation(len(x), num_pairs, style), x.clone()
        reference.rotate_(expected, rotation)
        kernels.rotate_(x, rotation)
        assert_close(x, expected)
