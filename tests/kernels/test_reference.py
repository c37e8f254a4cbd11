"""The reference defines the other back ends, so it is held against the formulas themselves."""

import math

import pytest
import torch

from omnizoo.kernels import Window

from .helpers import ACTIVATIONS, FORMATS, Sequences, assert_close, random_rotation, random_weight

FORMULAS = {
    "gelu": lambda x: x * (1 + torch.erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "quick_gelu": lambda x: x / (1 + torch.exp(-1.702 * x)),
    "relu": lambda x: x * (x > 0),
    "silu": lambda x: x / (1 + torch.exp(-x)),
}


def attend_one(query, keys, values):
    keys, values = (x.repeat_interleave(len(query) // x.shape[1], dim=1) for x in (keys, values))
    weights = ((query * keys).sum(dim=2, keepdim=True) / math.sqrt(query.shape[1])).softmax(dim=0)
    return (weights * values).sum(dim=0).flatten()


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(reference, activation):
    x, formula = 3 * torch.randn(4, 20), FORMULAS[activation]
    assert_close(reference.activation(x, activation), formula(x))
    assert_close(reference.gated_activation(x, activation), formula(x[:, :10]) * x[:, 10:])


@pytest.mark.parametrize("dtype", FORMATS)
def test_linear_and_gather(reference, dtype):
    weight, x, bias, residual = random_weight(7, 9, dtype), torch.randn(3, 9), torch.randn(7), torch.randn(3, 7)
    matrix, products = reference.pack(weight), (x[:, None] * weight.float()).sum(dim=2)
    assert_close(reference.linear(x, matrix, bias, "silu", residual), FORMULAS["silu"](products + bias) + residual)
    assert torch.equal(reference.gather(matrix, torch.tensor([6, 0])), weight[[6, 0]].float())


def test_norms(reference):
    x, weight, bias = torch.randn(3, 11) + 1, torch.randn(11), torch.randn(11)

    def normalise(x):
        return x / ((x**2).mean(dim=1, keepdim=True) + 0.1).sqrt()

    assert_close(reference.rms_norm(x, weight, 0.1), normalise(x) * weight)
    assert_close(reference.layer_norm(x, weight, bias, 0.1), normalise(x - x.mean(dim=1, keepdim=True)) * weight + bias)


@pytest.mark.parametrize(("style", "pairs"), [("neox", [(0, 2), (1, 3)]), ("interleaved", [(0, 1), (2, 3)])])
def test_rotation_is_a_complex_product(reference, style, pairs):
    x, rotation = torch.randn(5, 3, 6), random_rotation(5, 2, style)
    expected, turns = x.clone(), torch.complex(rotation.cos, rotation.sin)
    for pair, (real, imaginary) in enumerate(pairs):
        turned = torch.complex(x[..., real], x[..., imaginary]) * turns[:, pair, None]
        expected[..., real], expected[..., imaginary] = turned.real, turned.imag
    reference.rotate_(x, rotation)
    assert_close(x, expected)


def test_attention(reference):
    queries, (keys, values) = torch.randn(5, 2, 8), torch.randn(2, 9, 2, 8)
    seen = [slice(0, 6)] * 2 + [slice(4, 9)] * 3
    expected = torch.stack([attend_one(query, keys[s], values[s]) for query, s in zip(queries, seen, strict=True)])
    assert_close(reference.attention(queries, keys, values, [Window(0, 2, 0, 6), Window(2, 5, 4, 9)]), expected)


def test_paged_attention(reference):
    queries, (keys, values) = torch.randn(40, 4, 8), torch.randn(2, 40, 2, 8)
    sequences = Sequences(2, 40)
    cache = sequences.new_cache(reference, 1, 2, 8)[0]
    expected = torch.stack([attend_one(query, keys[: i + 1], values[: i + 1]) for i, query in enumerate(queries)])
    for first, second in [(range(18), range(3)), (range(18, 19), range(3, 40))]:
        rows, batch = [*first, *second], sequences.feed([len(first), len(second)])
        assert_close(reference.paged_attention(queries[rows], keys[rows], values[rows], batch, cache), expected[rows])
