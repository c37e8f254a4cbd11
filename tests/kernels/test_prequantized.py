"""A checkpoint's quantised weights, against their formula worked out column by column."""

import os
from dataclasses import fields, replace

import pytest
import torch

from omnizoo.kernels import ExpertWeights, Kernels, QuantizedWeight, WeightScheme
from omnizoo.kernels.cpu import CpuKernels
from omnizoo.kernels.fusing import FusedGatedMLP, FusedHead, Projection

from .helpers import Sequences, assert_close, fused, int32, random_decoder, random_rotation, random_weight, strided
from .prequantized import SCHEMES, exact, random_quantized, rounded

SHAPES = [(37, 600)]
if os.environ.get("OMNIZOO_TEST_ALL_CASES"):
    SHAPES += [(1, 1), (32, 16), (33, 48), (5, 256), (300, 257), (70, 1536)]

each_scheme = pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)


@pytest.fixture(params=[False, True], ids=["exact", "rounding"])
def native(request, kernels):
    return CpuKernels(rounds_inputs=request.param)


def mixed(outputs, inputs):
    """In a scheme drawn by chance, or as a stack of two."""
    names = [list(SCHEMES)[index] for index in torch.randperm(len(SCHEMES))[: 1 + outputs % 2]]
    sizes = [outputs] if len(names) == 1 else [5, outputs - 5]
    return [random_quantized(SCHEMES[name], size, inputs) for name, size in zip(names, sizes, strict=True)]


@each_scheme
def test_rows_and_columns_keep_their_values(scheme):
    weight = random_quantized(scheme, 5, 600)
    values, rows = exact(weight), torch.tensor([4, 0, 0, 2])
    assert torch.equal(weight.dequantize(), values)
    assert torch.equal(weight.take_rows(rows).dequantize(), values[rows])
    heads = torch.arange(512).view(8, 64)[torch.randperm(8)].flatten()
    for inputs in (slice(256, 600), slice(48, 144), slice(7, 300), heads, torch.randperm(600)):
        cut = weight.take_columns(inputs)
        assert torch.equal(exact(cut), values[:, inputs])
        assert torch.equal(cut.take_columns(slice(3, 50)).dequantize(), values[:, inputs][:, 3:50])


@pytest.mark.parametrize(
    ("name", "alignment"), [("q4_k", 256), ("q4_k", 96), ("awq", 192), ("q6_k", 176), ("q8_0", 40)]
)
def test_a_scheme_foretells_its_cut(name, alignment):
    cut = random_quantized(SCHEMES[name], 2, 3 * alignment).take_columns(slice(alignment, 3 * alignment))
    assert cut.scheme == SCHEMES[name].cut(alignment)


@pytest.mark.parametrize(("name", "file_bytes"), [("q8_0", 272), ("q4_k", 144), ("q5_k", 176), ("q6_k", 210)])
def test_packed_weights_are_hardly_larger_than_the_file(reference, name, file_bytes):
    matrix = reference.pack_quantized([random_quantized(SCHEMES[name], 64, 512)])
    assert matrix.data.nbytes == SCHEMES[name].packed_bytes(64, 512)
    assert 1 <= matrix.data.nbytes / (64 * 2 * file_bytes) < 1.03


@each_scheme
def test_reference_and_the_default_give_the_exact_weights(reference, scheme):
    parts = [random_quantized(scheme, 37, 100), random_weight(3, 100), *(random_quantized(scheme, 2, 100),) * 2]
    values, x, rows = torch.cat([exact(part) for part in parts]), torch.randn(3, 100), torch.randperm(44)
    for matrix in (reference.pack_quantized(parts), Kernels.pack_quantized(reference, parts)):
        assert torch.equal(reference.gather(matrix, rows), values[rows])
        assert_close(reference.linear(x, matrix), x @ values.T)


@pytest.mark.parametrize("shape", SHAPES)
def test_native_products_match_the_formula(native, shape):
    for scheme in SCHEMES.values():
        weight, x = random_quantized(scheme, *shape), strided(15, shape[1])
        matrix, values, rows = native.pack_quantized([weight]), exact(weight), torch.randperm(shape[0])
        assert torch.equal(native.gather(matrix, rows), values[rows]), scheme
        y = native.linear(x, matrix)
        inputs = rounded(x, weight, native.instruction_set) if native.rounds_inputs else x
        assert_close(y, (inputs.double() @ values.double().T).float())
        for alone in (slice(0, 1), slice(3, 9)):
            assert torch.equal(native.linear(x[alone], matrix), y[alone]), scheme


def test_every_fp8_value_is_exact(native):
    levels = torch.arange(256, dtype=torch.uint8)
    levels = levels[levels & 0x7F != 0x7F].view(torch.float8_e4m3fn).view(2, 127)
    weight = QuantizedWeight(scheme=SCHEMES["fp8_channel"], levels=levels, scales=torch.ones(2, 1))
    assert torch.equal(native.linear(torch.eye(127), native.pack_quantized([weight])), levels.float().T)


def test_extreme_levels_and_inputs_do_not_saturate(native):
    for bits in (6, 8):
        levels = torch.tensor([[0], [2**bits - 1]], dtype=torch.uint8).expand(2, 64)
        weight = QuantizedWeight(scheme=WeightScheme(bits=bits), levels=levels, scales=torch.ones(2, 1).half())
        x = torch.tensor([[127.0], [-127.0]]).expand(2, 64)
        assert torch.equal(native.linear(x, native.pack_quantized([weight])), x @ levels.float().T)


def test_nan_reaches_only_its_own_row(native):
    x = torch.randn(3, 64)
    x[1, 40] = torch.nan
    y = native.linear(x, native.pack_quantized([random_quantized(SCHEMES["q8_0"], 4, 64)]))
    assert y.isnan().tolist() == [[False] * 4, [True] * 4, [False] * 4]


def test_a_stack_is_its_parts_side_by_side(native, set_num_threads):
    # Cut from an order, the last part has more columns than inputs.
    scattered = random_quantized(SCHEMES["gptq"], 9, 2048).take_columns(slice(0, 250))
    parts = [random_quantized(SCHEMES["q4_k"], 300, 250), random_weight(7, 250), scattered]
    x, bias, residual = torch.randn(150, 250), torch.randn(316), torch.randn(150, 316)
    apart = torch.cat([native.linear(x, native.pack_quantized([part])) for part in parts], dim=1)
    matrix = native.pack_quantized(parts)
    set_num_threads(2)
    assert torch.equal(native.linear(x, matrix, bias, "relu", residual), (apart + bias).relu() + residual)
    assert torch.equal(native.gather(matrix, torch.arange(316)), torch.cat([exact(part) for part in parts]))


@pytest.mark.parametrize("splits", [(0, 0, 0), (20, 20, 20), (20, 0, 7)])
def test_experts_may_differ_in_scheme(kernels, reference, splits):
    def stack(split):
        sizes = [split, 40 - split] if split else [40]
        return [random_quantized(SCHEMES[name], size, 48) for name, size in zip(("gptq", "q6_k"), sizes, strict=False)]

    gate_up = [stack(split) for split in splits]
    down = [mixed(48, 20), mixed(48, 20), [random_quantized(SCHEMES["gptq"], 48, 4096).take_columns(slice(0, 20))]]
    x, scores, options = torch.randn(9, 48), torch.randn(9, 3), {"num_taken": 2, "renormalizes": True}

    def mix(each):
        packed = [[each.pack_quantized(parts) for parts in matrices] for matrices in (gate_up, down)]
        return each.mix_experts(
            x, scores, ExpertWeights(gate_up=packed[0], down=packed[1], activation="silu", **options)
        )

    assert_close(mix(kernels), mix(reference))


def test_the_native_step_takes_them(kernels):
    def step(pack):
        def projections(record):
            names = [each.name for each in fields(record) if isinstance(getattr(record, each.name), Projection)]
            shapes = {name: getattr(record, name).matrix for name in names}
            packed = {name: pack(mixed(each.num_outputs, each.num_inputs)) for name, each in shapes.items()}
            return replace(record, **{name: replace(getattr(record, name), matrix=packed[name]) for name in names})

        torch.manual_seed(3)
        weights, sequences = projections(random_decoder(kernels, hidden_size=53)), Sequences(2, 16)
        decoder = fused(kernels, replace(weights, layers=[projections(layer) for layer in weights.layers]))
        cache, batch = sequences.new_cache(kernels, 2, 2, 20), sequences.feed([5, 1])
        return decoder(torch.randn(6, 53), [random_rotation(6, 10)], batch, cache, int32([4, 5]))[1]

    assert_close(step(kernels.pack_quantized), step(lambda parts: kernels.pack(torch.cat([*map(exact, parts)]))))


def test_a_stack_that_would_overwrite_its_inputs_is_not_fused(kernels):
    def projection(*shape):
        return Projection(matrix=kernels.pack_quantized(mixed(*shape)))

    norm = {"norm": torch.ones(17), "norm_eps": 1e-6}
    block = FusedGatedMLP(**norm, gate_up=projection(32, 17), down=projection(17, 16), activation="silu")
    head = FusedHead(**norm, output=projection(8, 17))
    assert kernels.fuse_blocks([block], head) is not None
    assert kernels.fuse_blocks([replace(block, post_norm=torch.ones(17))], head) is None


def test_mistakes_are_named(reference):
    weight, floats = random_quantized(SCHEMES["gptq"], 2, 64), random_quantized(SCHEMES["fp8_channel"], 2, 64)
    with pytest.raises(ValueError, match="3 bits"):
        WeightScheme(bits=3)
    with pytest.raises(ValueError, match="groups of 8"):
        WeightScheme(bits=4, group_size=8)
    with pytest.raises(ValueError, match="scales must be"):
        replace(weight, scales=weight.scales[:1])
    for parts, message in [
        ([weight, torch.ones(2, 63)], "one number of inputs"),
        ([replace(weight, levels=weight.levels | 16)], "4 bits cannot be"),
        ([replace(weight, order=weight.order + 1)], "each input once"),
        ([replace(floats, levels=torch.full((2, 64), torch.nan).to(torch.float8_e4m3fn))], "NaN"),
    ]:
        with pytest.raises(ValueError, match=message):
            reference.pack_quantized(parts)
