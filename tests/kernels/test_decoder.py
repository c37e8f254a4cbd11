from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from omnizoo.kernels.cpu import CpuKernels

from .helpers import Sequences, assert_close, fused, int32, random_decoder, random_rotation, strided


def decode_op_by_op(kernels, weights, x, rotations, batch, cache, output_rows):
    def project(x, projection):
        return kernels.linear(x, projection.matrix, projection.bias)

    for layer, layer_cache in zip(weights.layers, cache, strict=True):
        qkv = project(kernels.rms_norm(x, layer.attention_norm, weights.norm_eps), layer.qkv)
        heads = qkv.unflatten(1, (-1, weights.head_size))
        queries, keys, values = heads.split([weights.num_heads, weights.num_kv_heads, weights.num_kv_heads], dim=1)
        kernels.rotate_(queries, rotations[0])
        kernels.rotate_(keys, rotations[0])
        attended = kernels.paged_attention(queries, keys, values, batch, layer_cache)
        x = x + weights.branch_scale * project(attended, layer.output)
        gate_up = project(kernels.rms_norm(x, layer.mlp_norm, weights.norm_eps), layer.gate_up)
        x = x + weights.branch_scale * project(kernels.gated_activation(gate_up, weights.activation), layer.down)
    hidden_states = kernels.rms_norm(x[output_rows], weights.final_norm, weights.norm_eps)
    return hidden_states, project(hidden_states, weights.head)


def random_steps(sequences, hidden_size, num_pairs, style="neox"):
    """Prefills, decodes and mixtures, which ask for no rows, some rows, or one row twice."""
    for counts, rows in [((5, 140, 0), []), ((1, 1, 33), [0, 1, 34]), ((0, 1, 0), [0, 0]), ((1, 1, 1), [2, 0, 1])]:
        rotation = random_rotation(sum(counts), num_pairs, style)
        yield strided(sum(counts), hidden_size), [rotation], sequences.feed(counts), int32(rows)


@pytest.mark.parametrize(
    ("options", "num_pairs", "style"),
    [
        ({}, 10, "neox"),
        ({"dtype": torch.float16, "activation": "gelu_tanh", "branch_scale": 0.3}, 5, "interleaved"),
        (
            {"dtype": torch.float32, "biased": False, "hidden_size": 288, "mlp_size": 530, "heads": (3, 3, 64)},
            32,
            "neox",
        ),
    ],
)
def test_fused_decoder_matches_reference(kernels, reference, options, num_pairs, style):
    decoder, weights = fused(kernels, random_decoder(kernels, **options)), random_decoder(reference, **options)
    sequences = Sequences(3, 150)
    cache, expected_cache = (sequences.new_cache(kernels, 2, weights.num_kv_heads, weights.head_size) for _ in range(2))
    for *inputs, rows in random_steps(sequences, len(weights.final_norm), num_pairs, style):
        assert_close(decoder(*inputs, cache, rows), decode_op_by_op(reference, weights, *inputs, expected_cache, rows))


@pytest.mark.parametrize("cache_dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_fusing_changes_no_bit(kernels, cache_dtype):
    weights = random_decoder(kernels, branch_scale=0.7)
    decoder, sequences = fused(kernels, weights), Sequences(3, 150)
    cache, expected_cache = (sequences.new_cache(kernels, 2, 2, 20, cache_dtype) for _ in range(2))
    for *inputs, rows in random_steps(sequences, 52, 10):
        assert_close(decoder(*inputs, cache, rows), decode_op_by_op(kernels, weights, *inputs, expected_cache, rows), 0)


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_fusing_changes_no_bit_of_approximate_products(kernels, quantization):
    kernels = CpuKernels(is_approximate=True)
    weights = random_decoder(kernels, quantization=quantization)
    decoder, sequences = fused(kernels, weights), Sequences(3, 150)
    cache, expected_cache = (sequences.new_cache(kernels, 2, 2, 20) for _ in range(2))
    for *inputs, rows in random_steps(sequences, 52, 10):
        assert_close(decoder(*inputs, cache, rows), decode_op_by_op(kernels, weights, *inputs, expected_cache, rows), 0)


def test_threads_can_share_a_decoder(kernels):
    decoder, sequences = fused(kernels, random_decoder(kernels)), Sequences(3, 150)
    steps = list(random_steps(sequences, 52, 10))

    def run(_):
        cache = sequences.new_cache(kernels, 2, 2, 20)
        return torch.cat([decoder(*inputs, cache, rows)[1] for *inputs, rows in steps])

    expected = run(None)
    with ThreadPoolExecutor(3) as pool:
        assert all(torch.equal(logits, expected) for logits in pool.map(run, range(24)))
