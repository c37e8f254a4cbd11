"""`scan` on any layout of a step, against a running sum."""

import random
from itertools import accumulate, pairwise

import pytest
import torch

from omnizoo.blocks.recurrence import scan
from omnizoo.plugin import PagedBatch

SLOTS = 40


def running_sum(x, state):
    sums = state[:, None] + x.cumsum(1)
    return sums, sums[:, -1]


def batch_of(starts, sources, targets):
    given = {"query_starts": starts, "state_sources": sources, "state_targets": targets}
    unused = dict.fromkeys(("lengths", "page_table", "slots"))
    return PagedBatch(**unused, **{name: torch.tensor(own, dtype=torch.int32) for name, own in given.items()})


@pytest.mark.parametrize("longest", [1, 6])
def test_it_writes_the_targets_and_nothing_else(longest):
    for seed in range(60):
        chance = random.Random(seed)
        starts = [*accumulate((chance.randint(1, longest) for _ in range(chance.randint(1, 4))), initial=0)]
        slots = chance.sample(range(SLOTS), SLOTS) if seed % 2 else list(range(SLOTS))[::-1]
        targets = [slots.pop() if chance.random() < 0.5 else -1 for _ in range(starts[-1])]
        sources = [chance.choice([-1, *slots[:2]]) for _ in starts[1:]]  # sequences may share a snapshot
        x, states = torch.arange(starts[-1] * 3.0).view(-1, 3), torch.full((SLOTS, 3), torch.nan)
        states[slots[:2]] = torch.tensor([[1e3], [2e3]])
        sums, after = x.clone(), states.clone()
        for source, (start, stop) in zip(sources, pairwise(starts), strict=True):
            sums[start:stop] = x[start:stop].cumsum(0) + (states[source] if source >= 0 else 0)
        for token, target in enumerate(targets):
            if target >= 0:
                after[target] = sums[token]
        for _ in range(2):  # a failed step is run again
            assert torch.equal(scan(running_sum, x, batch_of(starts, sources, targets), states), sums)
            torch.testing.assert_close(states, after, rtol=0, atol=0, equal_nan=True)
