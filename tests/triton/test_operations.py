from typing import get_args

import pytest
import torch

from omnizoo.kernels import Activation, Rotation, Window, packed_bytes
from omnizoo.kernels.refined import pack_refined


@pytest.mark.parametrize("width", [72, 1100])
def test_norms(trial, width):
    x, weight, bias = (trial.random(5, width + 8) + 2).half().bfloat16().float()[:, :width], *trial.random(2, width)
    kernels, reference, put = trial.kernels, trial.reference, trial.put
    trial.check(kernels.rms_norm(put(x), put(weight), 0.1), reference.rms_norm(x, weight, 0.1))
    trial.check(kernels.layer_norm(put(x), put(weight), put(bias), 0.1), reference.layer_norm(x, weight, bias, 0.1))


@pytest.mark.parametrize("activation", get_args(Activation))
def test_activations(trial, activation):
    x = trial.random(2, 2200)[:, :2100] * 2
    trial.check(trial.kernels.activation(trial.put(x), activation), trial.reference.activation(x, activation))
    got = trial.kernels.gated_activation(trial.put(x), activation)
    trial.check(got, trial.reference.gated_activation(x, activation))
    extremes = torch.tensor([[-1024.0, 1024.0]])
    assert trial.kernels.activation(trial.put(extremes), activation).tolist() == [[0, 1024]]


@pytest.mark.parametrize("gates", [1, 1100])
def test_sigmoid_gates(trial, gates):
    x, gate = trial.random(3, 1200)[:, :1100], trial.random(3, gates + 5)[:, :gates] * 4
    trial.check(trial.kernels.sigmoid_gate(trial.put(x), trial.put(gate)), trial.reference.sigmoid_gate(x, gate))


def test_an_unknown_activation_is_refused(trial):
    with pytest.raises(ValueError, match="choose from gelu"):
        trial.kernels.activation(trial.put(trial.random(1, 4)), "swish")


@pytest.mark.parametrize("style", ["neox", "interleaved"])
@pytest.mark.parametrize(("size", "pairs"), [(80, 40), (128, 32)])
def test_rotary_positions_change_only_the_given_heads(trial, style, size, pairs):
    x, angles = trial.random(9, 6, size), trial.random(9, pairs) * 4
    got, placed = trial.put(x), angles.to(trial.device)
    trial.kernels.rotate_(got[:, :5], Rotation(cos=placed.cos(), sin=placed.sin(), style=style))
    trial.reference.rotate_(x[:, :5], Rotation(cos=angles.cos(), sin=angles.sin(), style=style))
    trial.check(got, x)


@pytest.mark.parametrize("size", [8, 64, 72, 80, 96, 112, 128])
def test_attention_in_windows(trial, size):
    windows = [Window(0, 1, 0, 1), Window(1, 34, 1, 71), Window(34, 40, 60, 75)]
    queries, (keys, values) = trial.random(40, 2, size), trial.random(75, 4, size).chunk(2, dim=1)
    got = trial.kernels.attention(*map(trial.put, (queries, keys, values)), windows)
    trial.check(got, trial.reference.attention(queries, keys, values, windows))


def test_attention_in_a_window_of_several_tiles(trial):
    heads, windows = trial.random(131, 3, 72).chunk(3, dim=1), [Window(0, 131, 0, 131)]
    trial.check(trial.kernels.attention(*map(trial.put, heads), windows), trial.reference.attention(*heads, windows))


def test_layers_share_the_upload_of_their_windows(trial, monkeypatch):
    uploads, tensor = [], torch.tensor
    monkeypatch.setattr(torch, "tensor", lambda *args, **kwargs: uploads.append(args) or tensor(*args, **kwargs))
    x = trial.put(trial.random(4, 1, 16))
    for _ in range(2):
        trial.kernels.attention(x, x, x, [Window(0, 4, 0, 4)])
        trial.kernels.attention(x, x, x, [Window(0, 2, 0, 2), Window(2, 4, 2, 4)])
    assert len(uploads) == 2


@pytest.mark.parametrize("stored", [torch.float32, torch.float16, torch.bfloat16])
def test_dense_products(trial, stored):
    x, weight, bias, residual = (
        trial.random(3, 40),
        trial.random(24, 40).to(stored),
        trial.random(24),
        trial.random(3, 24),
    )
    for activation in (None, "gelu"):
        got = trial.kernels.linear(
            trial.put(x), trial.kernels.pack(weight), trial.put(bias), activation, trial.put(residual)
        )
        trial.check(got, trial.reference.linear(x, trial.reference.pack(weight), bias, activation, residual))


@pytest.mark.parametrize(("tokens", "outputs", "inputs"), [(1, 6, 1100), (1, 2, 4104), (1, 10, 19), (3, 518, 588)])
def test_dense_products_of_odd_sizes(trial, tokens, outputs, inputs):
    from omnizoo.kernels.triton import dense

    x, weight = trial.random(tokens, inputs + 3)[:, :inputs], trial.random(outputs, inputs) / 32
    bias, residual = trial.random(outputs), trial.random(tokens, outputs)
    matrix, plain = trial.kernels.pack(weight.to(trial.dtype)), trial.reference.pack(weight)
    assert all(side % 8 == 0 for side in matrix.data.shape if side > 512)
    got = trial.kernels.linear(trial.put(x), matrix, trial.put(bias), "gelu", trial.put(residual))
    trial.check(got, trial.reference.linear(x, plain, bias, "gelu", residual))
    got = dense.multiply(trial.tiling, trial.put(x), matrix, trial.put(bias), "silu", is_gated=True)
    trial.check(got, trial.reference.gated_activation(trial.reference.linear(x, plain, bias), "silu"))
    trial.check(trial.kernels.gather(matrix, torch.tensor([outputs - 1, 0], device=trial.device)), weight[[-1, 0]])


@pytest.mark.parametrize("finer_rows", [0, 16])
def test_refined_matrices(trial, finer_rows):
    x, weight, bias = trial.random(3, 130), trial.random(37, 130) / 8, trial.random(37)
    weight[0, 5] = 8
    rows, finer = weight.tensor_split([37 - finer_rows])
    matrix = pack_refined(trial.kernels, rows, "int8", finer if finer_rows else None, True)
    assert (matrix.input_scales is None) == bool(finer_rows)
    got, wanted = trial.kernels.linear(trial.put(x), matrix, trial.put(bias)).float().cpu(), x @ weight.T + bias
    assert (got - wanted).norm() < 0.03 * wanted.norm()


@pytest.mark.parametrize("quantization", ["int8", "int4"])
@pytest.mark.parametrize(("tokens", "inputs"), [(1, 300), (17, 130), (129, 64)])
def test_quantised_products_round_only_the_weights(trial, quantization, tokens, inputs):
    from omnizoo.kernels.reference import ReferenceKernels

    x, weight = trial.random(tokens, inputs + 8)[:, :inputs], trial.random(37, inputs) / 8
    bias, residual = trial.random(37), trial.random(tokens, 37)
    rounding = ReferenceKernels(trial.device)  # on the same device, so that ties fall the same way
    rounded = rounding.gather(rounding.pack(weight, quantization), torch.arange(37, device=trial.device)).cpu()
    matrix, dense = trial.kernels.pack(weight, quantization), trial.reference.pack(rounded)
    trial.check(trial.kernels.linear(trial.put(x), matrix), trial.reference.linear(x, dense))
    got = trial.kernels.linear(trial.put(x), matrix, trial.put(bias), "silu", trial.put(residual))
    trial.check(got, trial.reference.linear(x, dense, bias, "silu", residual))
    rows = torch.tensor([36, 0, 5, 5])
    trial.check(trial.kernels.gather(matrix, rows.to(trial.device)), rounded[rows])
    held = sum(part.nbytes for part in vars(matrix).values() if isinstance(part, torch.Tensor))
    assert held == packed_bytes(37, inputs, trial.dtype, quantization)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's about NaN, in the interpreter
@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_padding_changes_no_quantised_product(exact, quantization):
    x, matrix = exact.random(3, 40), exact.kernels.pack(exact.random(16, 40), quantization)
    got = exact.kernels.linear(exact.with_padding(x), matrix)
    assert torch.equal(got[:3], exact.kernels.linear(exact.put(x), matrix))


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_a_product_of_no_tokens_reads_none(trial, quantization):
    """The head gets none in a step that only continues a prompt, and an empty tensor's address is null."""
    matrix = trial.kernels.pack(trial.random(6, 40).to(trial.dtype), quantization)
    assert trial.kernels.linear(trial.put(trial.random(0, 40)), matrix).shape == (0, 6)
