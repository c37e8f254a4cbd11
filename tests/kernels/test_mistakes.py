"""A caller's mistake must raise, not reach native code."""

from dataclasses import replace

import pytest
import torch

from omnizoo.kernels import AttentionRule, Window

from .helpers import (
    RecurrentSequences,
    Sequences,
    fused,
    int32,
    random_decoder,
    random_experts,
    random_rotation,
    random_rule,
    random_rule_inputs,
    random_weight,
)


def test_wrong_types(kernels, reference):
    weight, x = random_weight(5, 8), torch.randn(2, 8)
    with pytest.raises(TypeError, match=r"x must be torch\.float32"):
        kernels.linear(x.half(), kernels.pack(weight))
    with pytest.raises(TypeError, match="on meta"):
        kernels.activation(x.to("meta"), "relu")
    with pytest.raises(TypeError, match="must be a tensor"):
        kernels.layer_norm(x, torch.ones(8), None, 1e-5)
    with pytest.raises(TypeError, match="must come from `pack`"):
        kernels.linear(x, reference.pack(weight))
    with pytest.raises(TypeError, match="weight must be"):
        kernels.pack(weight.double())


def test_wrong_shapes_and_values(kernels):
    matrix, x, heads = kernels.pack(random_weight(5, 8)), torch.randn(2, 8), torch.randn(2, 3, 8)
    mistakes = {
        r"x must have shape \[tokens, 8\], but has \[2, 7\]": lambda: kernels.linear(x[:, 1:], matrix),
        "bias of matrix must have shape": lambda: kernels.linear(x, matrix, torch.randn(4)),
        "residual must have shape": lambda: kernels.linear(x, matrix, residual=torch.randn(1, 5)),
        "matrix must have shape": lambda: kernels.linear(x, replace(matrix, num_outputs=500)),
        "unknown activation 'swish'.*silu": lambda: kernels.activation(x, "swish"),
        "equal width": lambda: kernels.gated_activation(x[:, 1:], "silu"),
        "width of 1 or 8": lambda: kernels.sigmoid_gate(x, x[:, :2]),
        "gate must have shape": lambda: kernels.sigmoid_gate(x, x[:1]),
        "weight must have shape": lambda: kernels.rms_norm(x, torch.ones(7), 1e-5),
        "must not be empty": lambda: kernels.pack(torch.empty(4, 0)),
        "inside the matrix": lambda: kernels.gather(matrix, torch.tensor([0, 5])),
        "rows must lie inside": lambda: kernels.gather(matrix, torch.tensor([-1])),
        "do not fit": lambda: kernels.rotate_(heads, random_rotation(2, 5)),
        "cos must have shape": lambda: kernels.rotate_(heads, random_rotation(1, 4)),
        "unknown rotary style": lambda: kernels.rotate_(heads, random_rotation(2, 4, "gptj")),
        "cannot share": lambda: kernels.attention(heads, heads[:, :2], heads[:, :2], [Window(0, 2, 0, 2)]),
        "values must have shape": lambda: kernels.attention(heads, heads, heads[:1], [Window(0, 2, 0, 2)]),
        "within the 2 keys": lambda: kernels.attention(heads, heads, heads, [Window(0, 2, 0, 3)]),
        "exactly one window": lambda: kernels.attention(heads, heads, heads, [Window(0, 2, 0, 2), Window(1, 2, 0, 2)]),
        "cover 3 queries": lambda: kernels.attention(heads, heads, heads, [Window(0, 3, 0, 2)]),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(ValueError, match=message):
            mistake()


@pytest.mark.parametrize(
    ("field", "values"),
    [
        ("query_starts", [0, 2, 4]),
        ("query_starts", [0, -1, 3]),
        ("lengths", [1, 1]),
        ("lengths", [2]),
        ("page_table", [[0], [2]]),
        ("page_table", [[-1], [0]]),
        ("page_table", [[], []]),
        ("slots", [0, 1, 32]),
        ("slots", [0, 1]),
    ],
)
def test_a_wrong_batch_leaves_the_cache_alone(kernels, field, values):
    sequences, x = Sequences(2, 16), torch.randn(3, 2, 20)
    cache, batch = sequences.new_cache(kernels, 2, 2, 20), replace(sequences.feed([2, 1]), **{field: int32(values)})
    decoder = fused(kernels, random_decoder(kernels))
    with pytest.raises(ValueError, match=field):
        kernels.paged_attention(x, x, x, batch, cache[0])
    with pytest.raises(ValueError, match=field):
        decoder(torch.randn(3, 52), [random_rotation(3, 10)], batch, cache, int32([2]))
    assert cache.isnan().all()


def test_wrong_masked_attention_leaves_the_cache_alone(kernels):
    sequences, x, rule = Sequences(2, 16), torch.randn(3, 2, 20), AttentionRule(window=2, sees_ahead=True)
    cache, batch = sequences.new_cache(kernels, 1, 2, 20)[0], sequences.feed([2, 1])
    batch = replace(batch, window_page_table=batch.page_table, window_slots=batch.slots)
    right = {"queries": x, "keys": x, "values": x, "batch": batch, "cache": cache, "rule": rule}
    mistakes = [
        ("both be None", "values", None),
        ("window must be finite and above 0", "rule", replace(rule, window=0)),
        ("soft_cap must be finite and above 0", "rule", replace(rule, soft_cap=torch.inf)),
        ("horizons must have shape", "batch", replace(batch, horizons=int32([2, 2]))),
        ("horizons must include", "batch", replace(batch, horizons=int32([2, 1, 1]))),
        ("horizons must include", "batch", replace(batch, horizons=int32([2, 2, 2]))),
        ("slots must lie inside", "batch", replace(batch, window_slots=int32([0, 1, 32]))),
        ("page_table must name", "batch", replace(batch, window_page_table=int32([[0], [2]]))),
        ("page_table must have a page", "batch", replace(batch, window_page_table=int32([[], []]))),
    ]
    for message, name, value in mistakes:
        with pytest.raises(ValueError, match=message):
            kernels.masked_attention(**right | {name: value})
    assert cache.isnan().all()


def test_a_wrong_delta_rule_leaves_the_states_alone(kernels):
    rule, sequences = random_rule(), RecurrentSequences(2, 16)
    (x, gates), batch, states = random_rule_inputs(rule, 3), sequences.feed([2, 1]), sequences.new_states(rule)
    right = {"x": x, "gates": gates, "rule": rule, "batch": batch, "states": states}
    mistakes = [
        ("x must have shape", "x", x[:, 1:]),
        ("gates must have shape", "gates", gates[1:]),
        ("cannot share", "rule", replace(rule, num_key_heads=3)),
        ("convolution must have shape", "rule", replace(rule, key_size=8)),
        ("at least one tap", "rule", replace(rule, convolution=rule.convolution[:0])),
        ("decay_rates must have shape", "rule", replace(rule, decay_rates=torch.ones(2))),
        ("states must have shape", "states", states[:, 1:]),
        ("states must be contiguous", "states", states[::2]),
        ("needs state_sources", "batch", replace(batch, state_sources=None)),
        ("query_starts must not decrease", "batch", replace(batch, query_starts=int32([0, 4, 3]))),
        ("state_sources must be slots", "batch", replace(batch, state_sources=int32([-1, 4]))),
        ("state_sources must be slots", "batch", replace(batch, state_sources=int32([-2, -1]))),
        ("state_targets must have shape", "batch", replace(batch, state_targets=int32([0, 1]))),
        ("state_targets must be slots", "batch", replace(batch, state_targets=int32([-1, 0, 4]))),
        ("state_targets must differ", "batch", replace(batch, state_targets=int32([-1, 1, 1]))),
        ("state_targets must differ", "batch", replace(batch, state_sources=int32([2, -1]))),
    ]
    for message, name, value in mistakes:
        with pytest.raises(ValueError, match=message):
            kernels.gated_delta_rule(**right | {name: value})
    assert states.isnan().all()


def test_wrong_experts(kernels):
    experts, x, scores = random_experts(kernels), torch.randn(2, 52), torch.randn(2, 7)
    right, others = {"x": x, "scores": scores, "experts": experts}, experts.down[1:]
    mistakes = [
        ("x must have shape", "x", x[:, 1:]),
        ("scores must have shape", "scores", scores[:, 1:]),
        ("cannot take 8 of 7", "experts", replace(experts, num_taken=8)),
        ("cannot take 0 of 7", "experts", replace(experts, num_taken=0)),
        ("cannot take 3 of 0", "experts", replace(experts, gate_up=[], down=[])),
        ("scales must have shape", "experts", replace(experts, scales=torch.ones(6))),
        ("but 6 in down", "experts", replace(experts, down=others)),
        (r"down\[6\] must have shape", "experts", replace(experts, down=[*others, kernels.pack(torch.ones(52, 20))])),
        ("the same type", "experts", replace(experts, down=[*others, kernels.pack(torch.ones(52, 19))])),
    ]
    for message, name, value in mistakes:
        with pytest.raises(ValueError, match=message):
            kernels.mix_experts(**right | {name: value})


def test_wrong_decoder_arguments(kernels):
    weights, sequences = random_decoder(kernels), Sequences(1, 16)
    decoder, cache = fused(kernels, weights), sequences.new_cache(kernels, 2, 2, 20)
    inputs = (torch.randn(3, 52), [random_rotation(3, 10)], sequences.feed([3]))
    with pytest.raises(ValueError, match="output_rows"):
        decoder(*inputs, cache, int32([3]))
    with pytest.raises(ValueError, match=r"takes rotations\[0\], but 0 are given"):
        decoder(inputs[0], [], inputs[2], cache, int32([2]))
    with pytest.raises(ValueError, match="cache must have 2 layers"):
        decoder(*inputs, cache[:1], int32([2]))
    with pytest.raises(ValueError, match="cache must be contiguous"):
        decoder(*inputs, cache.transpose(0, 1), int32([2]))
    with pytest.raises(ValueError, match=r"blocks\[0\]\.qkv must have shape"):
        fused(kernels, replace(weights, num_heads=8))(*inputs, cache, int32([2]))
