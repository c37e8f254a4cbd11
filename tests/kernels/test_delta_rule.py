import random
from dataclasses import replace

import pytest
import torch

from .helpers import RecurrentSequences, assert_close, int32, random_rule, random_rule_inputs

# Key heads, value heads, key size, value size and taps.
SIZES = [(2, 4, 32, 16, 4), (1, 1, 128, 128, 4), (2, 6, 19, 63, 5), (3, 3, 5, 3, 2), (1, 2, 1, 1, 1)]


def run_whole(kernels, rule, x, gates):
    """One new sequence, which needs no slot."""
    batch = replace(RecurrentSequences(1, len(x)).feed([len(x)]), state_targets=int32([-1] * len(x)))
    return kernels.gated_delta_rule(x, gates, rule, batch, torch.empty(0, rule.state_size))


@pytest.mark.parametrize("sizes", SIZES)
def test_delta_rule_matches_reference(kernels, reference, sizes):
    rule, sequences = random_rule(*sizes), RecurrentSequences(3, 50)
    states, expected_states = sequences.new_states(rule), sequences.new_states(rule)
    for counts in [(1, 40, 0), (1, 1, 2), (7, 0, 1), (1, 1, 1)]:
        inputs = (*random_rule_inputs(rule, sum(counts)), rule, sequences.feed(counts))
        assert_close(kernels.gated_delta_rule(*inputs, states), reference.gated_delta_rule(*inputs, expected_states))


def test_extreme_gates_match_reference(kernels, reference):
    rule = random_rule()
    x, gates = random_rule_inputs(rule, 30)
    assert_close(run_whole(kernels, rule, x, gates * 200), run_whole(reference, rule, x, gates * 200))


@pytest.mark.parametrize("sizes", SIZES)
def test_chunks_batch_mates_and_threads_change_no_bit(kernels, set_num_threads, sizes):
    rule, sequences, chance = random_rule(*sizes), RecurrentSequences(3, 20), random.Random(0)
    inputs, states = [random_rule_inputs(rule, 20) for _ in range(3)], sequences.new_states(rule)
    whole = [(*each, run_whole(kernels, rule, *each)) for each in inputs]
    while min(sequences.lengths) < 20:
        set_num_threads(chance.randint(1, 3))
        counts = [min(chance.choice([0, 1, 1, 2, 6]), 20 - length) for length in sequences.lengths]
        fed = [slice(length, length + count) for length, count in zip(sequences.lengths, counts, strict=True)]
        x, gates, expected = (torch.cat([part[s][fed[s]] for s in range(3)]) for part in zip(*whole, strict=True))
        assert torch.equal(kernels.gated_delta_rule(x, gates, rule, sequences.feed(counts), states), expected)


@pytest.mark.parametrize("sizes", SIZES)
def test_sequences_go_on_from_snapshots(kernels, sizes):
    rule = random_rule(*sizes)
    (x, gates), states = random_rule_inputs(rule, 9), torch.full((5, rule.state_size), torch.nan)
    batch = replace(RecurrentSequences(1, 9).feed([9]), state_targets=int32([3, 0, -1, -1, -1, 1, -1, -1, 4]))
    expected = kernels.gated_delta_rule(x, gates, rule, batch, states)
    assert torch.equal(expected, run_whole(kernels, rule, x, gates))
    assert states[2].isnan().all()

    before, rows = states.clone(), [*range(1, 9), *range(2, 9), *range(6, 9), 6]
    batch = RecurrentSequences(4, 9).feed([8, 7, 3, 1])
    batch = replace(batch, state_sources=int32([3, 0, 1, 1]), state_targets=int32([-1] * 17 + [2, -1]))
    assert torch.equal(kernels.gated_delta_rule(x[rows], gates[rows], rule, batch, states), expected[rows])
    assert torch.equal(states, before[[0, 1, 4, 3, 4]])
