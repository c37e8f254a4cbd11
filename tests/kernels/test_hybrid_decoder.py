"""Every kind of block, with every field, inside the one native step."""

from dataclasses import replace

import pytest
import torch

from omnizoo.kernels import AttentionRule
from omnizoo.kernels.cpu import CpuKernels
from omnizoo.kernels.fusing import (
    FusedAttention,
    FusedDeltaNet,
    FusedExperts,
    FusedGatedMLP,
    FusedHead,
    Projection,
    SharedExpert,
    fuse,
)

from .helpers import (
    RecurrentSequences,
    int32,
    random_experts,
    random_rotation,
    random_rule,
    random_weight,
    strided,
    with_horizons,
    with_window_pages,
)

HIDDEN = 52


def random_blocks(kernels, quantization=None):
    """Of each kind, some that can share a plan and one that cannot."""

    def projection(num_outputs, num_inputs=HIDDEN, quantization=quantization):
        matrix = kernels.pack(random_weight(num_outputs, num_inputs), quantization)
        return Projection(matrix=matrix, bias=torch.randn(num_outputs))

    def branch():
        return {"norm": torch.rand(HIDDEN) + 0.5, "norm_eps": 1e-5, "scale": 0.7}

    def delta_net(*sizes):
        rule = random_rule(*sizes)
        width, gates = rule.num_value_heads * rule.value_size, projection(2 * rule.num_value_heads, quantization=None)
        inputs, output = projection(rule.num_channels + width), projection(HIDDEN, width)
        return FusedDeltaNet(**branch(), inputs=inputs, gates=gates, rule=rule, output=output)

    def attention(size, head_norms):
        heads = {"num_heads": 6, "num_kv_heads": 2, "head_size": size, "head_norms": head_norms, "output_gate": True}
        return FusedAttention(**branch(), **heads, qkv=projection(16 * size), output=projection(HIDDEN, 6 * size))

    def experts(count, shared_width):
        shared = None
        if shared_width:
            gate_up, down = projection(2 * shared_width), projection(HIDDEN, shared_width)
            shared = SharedExpert(gate_up=gate_up, down=down, gate=projection(1, quantization=None))
        weights = random_experts(kernels, count, quantization=quantization)
        return FusedExperts(**branch(), router=projection(count, quantization=None), experts=weights, shared=shared)

    def mlp(width):
        return FusedGatedMLP(
            **branch(), gate_up=projection(2 * width), down=projection(HIDDEN, width), activation="gelu"
        )

    mixers = [delta_net(), attention(20, tuple(torch.rand(2, 20) + 0.5)), delta_net(1, 3, 32, 9, 2)]
    mixers += [attention(13, None), delta_net(1, 2, 41, 35, 3)]
    mlps = [experts(7, 75), experts(7, 0), experts(20, 5), experts(7, 0), experts(3, 0)]
    windowed, capped = AttentionRule(window=21, sees_ahead=True), AttentionRule(scale=0.4, soft_cap=1.5)
    mixers += [
        replace(attention(20, None), rule=windowed, rotation=1),
        replace(attention(20, None), rule=capped, rotation=2),
    ]
    mlps += [mlp(70), mlp(9)]
    head = FusedHead(norm=torch.rand(HIDDEN) + 0.5, norm_eps=1e-5, output=projection(101))
    blocks = [block for layer in zip(mixers, mlps, strict=True) for block in layer]
    for index in (0, 1, 10, 11, 13):  # one of each kind, and an MLP narrower than the stream
        blocks[index] = replace(blocks[index], post_norm=torch.rand(HIDDEN) + 0.5)
    return blocks, head


def new_cache(kernels, blocks, sequences):
    return [
        sequences.new_states(block.rule)
        if isinstance(block, FusedDeltaNet)
        else sequences.new_cache(kernels, 1, block.num_kv_heads, block.head_size)[0]
        for block in blocks[::2]
    ]


def decode_op_by_op(kernels, blocks, head, x, rotations, batch, cache):
    def project(x, projection):
        return kernels.linear(x, projection.matrix, projection.bias)

    def delta_net(block, x):
        inputs, gates = project(x, block.inputs), project(x, block.gates)
        return project(kernels.gated_delta_rule(inputs, gates, block.rule, batch, next(layers)), block.output)

    def attention(block, x):
        paired, keys, values = project(x, block.qkv).unflatten(1, (-1, block.head_size)).split([12, 2, 2], dim=1)
        queries, gate = paired[:, ::2].contiguous(), paired[:, 1::2].flatten(1)
        for heads, norm in zip((queries, keys), block.head_norms or (), strict=False):
            heads[:] = kernels.rms_norm(heads.flatten(0, 1), norm, block.norm_eps).view_as(heads)
        kernels.rotate_(queries, rotations[block.rotation])
        kernels.rotate_(keys, rotations[block.rotation])
        attended = kernels.masked_attention(queries, keys, values, batch, next(layers), block.rule)
        return project(kernels.sigmoid_gate(attended, gate), block.output)

    def experts(block, x):
        y = kernels.mix_experts(x, project(x, block.router), block.experts)
        if shared := block.shared:
            gated = kernels.gated_activation(project(x, shared.gate_up), block.experts.activation)
            y += kernels.sigmoid_gate(project(gated, shared.down), project(x, shared.gate))
        return y

    def gated_mlp(block, x):
        return project(kernels.gated_activation(project(x, block.gate_up), block.activation), block.down)

    layers, branches = iter(cache), {branch.__name__: branch for branch in (delta_net, attention, experts, gated_mlp)}
    for block in blocks:
        y = branches[block.kind](block, kernels.rms_norm(x, block.norm, block.norm_eps))
        x = x + block.scale * (y if block.post_norm is None else kernels.rms_norm(y, block.post_norm, block.norm_eps))
    return project(kernels.rms_norm(x, head.norm, head.norm_eps), head.output)


def random_step(sequences, counts):
    rotations = [random_rotation(sum(counts), *table) for table in [(3, "neox"), (10, "interleaved"), (0, "neox")]]
    batch = with_window_pages(sequences.feed(counts), sequences.num_pages)
    return strided(sum(counts), HIDDEN), rotations, with_horizons(batch, [(2, 5), (20, 140)])


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_fusing_changes_no_bit(kernels, quantization):
    kernels = CpuKernels(is_approximate=True)
    (blocks, head), sequences = random_blocks(kernels, quantization), RecurrentSequences(3, 150)
    decoder = fuse(kernels, blocks, head)
    cache, expected_cache = (new_cache(kernels, blocks, sequences) for _ in range(2))
    for counts in [(5, 140, 0), (1, 1, 33), (0, 1, 0), (1, 1, 1)]:
        inputs = random_step(sequences, counts)
        _, logits = decoder(*inputs, cache, int32(range(sum(counts))))
        assert torch.equal(logits, decode_op_by_op(kernels, blocks, head, *inputs, expected_cache))


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_dropping_unread_rows_changes_no_bit(kernels, quantization):
    """The decoder ends in experts with a norm after them, in an MLP with one, in two such blocks, or in a mixer."""
    kernels = CpuKernels(is_approximate=True)
    blocks, head = random_blocks(kernels, quantization)
    steps = [((5, 20, 0), []), ((1, 1, 30), [31, 0, 31, 1]), ((0, 2, 0), [1, 1, 0]), ((1, 1, 6), [2])]
    for ending in (blocks[1:2], blocks[13:], [blocks[3], blocks[13]], []):
        chosen, sequences = [blocks[0], *ending], RecurrentSequences(3, 150)
        decoder = fuse(kernels, chosen, head)
        cache, expected_cache = (new_cache(kernels, chosen[:1], sequences) for _ in range(2))
        for counts, rows in steps:
            inputs = random_step(sequences, counts)
            _, logits = decoder(*inputs, cache, int32(rows))
            assert torch.equal(logits, decode_op_by_op(kernels, chosen, head, *inputs, expected_cache)[rows])


def test_a_norm_after_a_branch_of_many_slabs(kernels):
    """The last product's results replace its inputs, a slab of rows at a time."""
    (blocks, head), x = random_blocks(kernels), torch.randn(1100, HIDDEN)
    inputs = (x, [], RecurrentSequences(1, 1100).feed([1100]), [])
    _, logits = fuse(kernels, blocks[-1:], head)(*inputs, int32(range(1100)))
    assert torch.equal(logits, decode_op_by_op(kernels, blocks[-1:], head, *inputs))


def test_workers_that_fall_behind_change_no_bit(kernels, set_num_threads):
    """With more threads than cores, some come to a layer's loops after later layers have chosen their experts."""
    (blocks, head), sequences = random_blocks(kernels), RecurrentSequences(2, 64)
    decoder = fuse(kernels, blocks, head)
    inputs = (*random_step(sequences, (60, 3)), new_cache(kernels, blocks, sequences), int32([59, 62]))
    set_num_threads(1)
    _, expected = decoder(*inputs)
    set_num_threads(16)
    assert all(torch.equal(decoder(*inputs)[1], expected) for _ in range(5))


def test_mistakes_leave_the_cache_alone(kernels):
    (blocks, head), sequences = random_blocks(kernels), RecurrentSequences(1, 16)
    inputs, cache = random_step(sequences, [3]), new_cache(kernels, blocks, sequences)
    delta_net, experts, attention, *others = blocks
    mistakes = {
        "cache must have 7 layers": (blocks, cache[1:]),
        "states must have shape": (blocks, cache[::-1]),
        "state_targets must be slots": (blocks, [*cache[:2], cache[2][:0], *cache[3:]]),
        "post_norm must have shape": ([replace(delta_net, post_norm=torch.ones(3)), *blocks[1:]], cache),
        "10 rotary pairs do not fit": ([*blocks[:6], replace(blocks[6], rotation=1), *blocks[7:]], cache),
        "gates must have shape": ([replace(delta_net, gates=experts.router), *blocks[1:]], cache),
        "router must have shape": ([delta_net, replace(experts, router=delta_net.gates), *blocks[2:]], cache),
        "qkv must have shape": ([delta_net, experts, replace(attention, output_gate=False), *others], cache),
    }
    for message, (given_blocks, given_cache) in mistakes.items():
        with pytest.raises(ValueError, match=message):
            fuse(kernels, given_blocks, head)(*inputs, given_cache, int32([2]))
    assert all(layer.isnan().all() for layer in cache)
