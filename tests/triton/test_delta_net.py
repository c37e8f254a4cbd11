"""The gated delta rule, over slots that hold NaN until they are written."""

import mmap
from dataclasses import replace
from itertools import accumulate

import pytest
import torch

from omnizoo.kernels import PagedBatch

SLOTS = 7


def recurrent_batch(feeds, device="cpu", first_slot=0):
    """For each sequence's (source, tokens fed, {token: target})."""

    def slot(number):
        return -1 if number is None else first_slot + number

    fields = {
        "query_starts": list(accumulate((fed for _, fed, _ in feeds), initial=0)),
        "lengths": [fed for _, fed, _ in feeds],
        "page_table": [],
        "slots": [],
        "state_sources": [slot(source) for source, _, _ in feeds],
        "state_targets": [slot(targets.get(token)) for _, fed, targets in feeds for token in range(fed)],
    }
    return PagedBatch(**{name: torch.tensor(x, dtype=torch.int32, device=device) for name, x in fields.items()})


def random_inputs(trial, rule, tokens):
    width, heads = rule.num_channels + rule.num_value_heads * rule.value_size, rule.num_value_heads
    return trial.random(tokens, width + 3)[:, :width], trial.random(tokens, 2 * heads + 1)[:, 1:] * 2


def check_steps(trial, rule, steps, inputs=random_inputs, states=None, slots=SLOTS):
    wanted = torch.full((slots, rule.state_size), torch.nan)
    states = wanted.to(trial.device, copy=True) if states is None else states
    first_slot = len(states) - slots
    for feeds in steps:
        x, gates = inputs(trial, rule, sum(fed for _, fed, _ in feeds))
        batch = recurrent_batch(feeds, trial.device, first_slot)
        got = trial.kernels.gated_delta_rule(trial.put(x), trial.put(gates), trial.placed(rule), batch, states)
        trial.check(got, trial.reference.gated_delta_rule(x, gates, rule, recurrent_batch(feeds), wanted))
    for ours, theirs in zip(states[first_slot:], wanted, strict=True):
        assert torch.equal(ours.isnan().cpu(), theirs.isnan())
        trial.check(ours.nan_to_num().to(trial.dtype), theirs.nan_to_num())


def test_snapshots_then_a_mixed_step_then_decoding(trial):
    steps = [
        [(None, 35, {0: 0, 31: 1, 34: 2})],
        [(0, 2, {1: 3}), (1, 1, {0: 4})],  # both shorter than the convolution
        [(3, 1, {0: 5}), (None, 1, {})],  # the second is a graph's padding
    ]
    check_steps(trial, trial.delta_rule(1, 1, 32, 16, 4), steps)


@pytest.mark.parametrize(
    "sizes", [(2, 4, 5, 3, 2), (1, 1, 16, 19, 1), (1, 1, 128, 128, 4)], ids=["shared keys", "one tap", "published"]
)
def test_any_sizes(exact, sizes):
    check_steps(exact, exact.delta_rule(*sizes), [[(None, 3, {2: 1})], [(1, 1, {0: 0})]])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's about NaN, in the interpreter
def test_a_padded_step_with_a_prompt(exact):
    rule, batch = exact.delta_rule(1, 1, 16, 16, 4), recurrent_batch([(None, 3, {2: 1}), (None, 1, {0: 2})])
    inputs, wanted = random_inputs(exact, rule, 4), torch.ones(4, rule.state_size)
    states = exact.put(wanted)
    got = exact.kernels.gated_delta_rule(
        *(exact.with_padding(x) for x in inputs), exact.placed(rule), exact.padded(batch), states
    )
    exact.check(got[:4], exact.reference.gated_delta_rule(*inputs, rule, batch, wanted))
    exact.check(states, wanted)


def test_a_profile_run_has_no_slots(exact):
    check_steps(exact, exact.delta_rule(1, 1, 16, 16, 4), [[(None, 3, {})], [(None, 1, {})]], slots=0)


def test_one_token_repeated_and_never_forgotten(trial):
    """As in a blank picture. It makes the chunk's system as far from diagonal as it can be."""

    def repeated(trial, rule, tokens):
        return random_inputs(trial, rule, 1)[0].repeat(tokens, 1), torch.tensor([[8.0, -12.0]]).repeat(tokens, 1)

    check_steps(trial, trial.delta_rule(1, 1, 16, 16, 4), [[(None, 40, {39: 0})]], repeated)


def test_slow_decays_after_a_very_fast_one(exact):
    def forgetting(trial, rule, tokens):
        x, gates = random_inputs(trial, rule, tokens)
        gates[:, 1], gates[2, 1] = -10, 96
        return x, gates

    rule = replace(exact.delta_rule(1, 1, 16, 16, 4), decay_rates=torch.tensor([100.0]))
    check_steps(exact, rule, [[(None, 15, {14: 0})]], forgetting)


def test_slots_beyond_32_bits(exact):
    rule = exact.delta_rule(1, 1, 16, 16, 4)
    shape = (2**31 // rule.state_size + 1 + SLOTS, rule.state_size)
    size = torch.Size(shape).numel() * 4
    try:
        if exact.device == "cuda":
            states = torch.empty(shape, device="cuda")
        else:  # only the slots that are touched take memory
            states = torch.frombuffer(mmap.mmap(-1, size), dtype=torch.float32).view(shape)
    except (OSError, torch.OutOfMemoryError):
        pytest.skip(f"no room for {size >> 30} GiB of states")
    states[-SLOTS:] = torch.nan
    check_steps(exact, rule, [[(None, 1, {0: 0})], [(0, 2, {1: 1})], [(1, 1, {0: 2})]], states=states)
