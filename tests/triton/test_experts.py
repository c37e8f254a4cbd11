import weakref
from dataclasses import replace

import pytest
import torch

from omnizoo.kernels import ExpertWeights
from omnizoo.kernels.reference import ReferenceKernels


def random_weights(trial, count, hidden, width):
    """Stored transposed, as some checkpoints have them."""
    return trial.random(count, hidden, 2 * width).mT / 8, trial.random(count, width, hidden).mT / 4


def both_experts(trial, weights, quantization=None, stored=None, **settings):
    """The back end's, and the reference's with the same rounded weights."""
    rounding = ReferenceKernels(trial.device)  # on the same device, so that ties fall the same way

    def ours(weight):
        return trial.kernels.pack(weight.to(stored or trial.dtype), quantization)

    def theirs(weight):
        matrix = rounding.pack(weight.to(stored or trial.dtype), quantization)
        return trial.reference.pack(rounding.gather(matrix, torch.arange(len(weight), device=trial.device)).cpu())

    settings = {"activation": "silu", "num_taken": 2, "renormalizes": True} | settings
    return [
        ExpertWeights(gate_up=[*map(pack, weights[0])], down=[*map(pack, weights[1])], **settings)
        for pack in (ours, theirs)
    ]


def check(trial, experts, x, scores):
    got = trial.kernels.mix_experts(trial.put(x), trial.put(scores), experts[0])
    trial.check(got, trial.reference.mix_experts(x, scores, experts[1]))


@pytest.mark.parametrize(("quantization", "tokens", "hidden"), [(None, 9, 41), ("int8", 25, 24), ("int4", 1, 130)])
def test_experts_of_any_size_and_format(trial, quantization, tokens, hidden):
    experts = both_experts(trial, random_weights(trial, 3, hidden, 19), quantization)
    check(trial, experts, trial.random(tokens, hidden + 3)[:, :hidden], trial.random(tokens, 4)[:, :3])


def test_experts_whose_matrices_are_padded(exact):
    check(
        exact,
        both_experts(exact, random_weights(exact, 1, 515, 8), num_taken=1),
        exact.random(1, 515),
        torch.ones(1, 1),
    )


def test_a_scale_for_each_expert(exact):
    ours, theirs = both_experts(exact, random_weights(exact, 3, 16, 8), scales=exact.random(3))
    check(exact, (exact.placed(ours), theirs), exact.random(4, 16), exact.random(4, 3))


def test_weights_of_another_type_and_shares_that_are_not_scaled(trial):
    settings = {"activation": "gelu", "num_taken": 3, "renormalizes": False}
    experts = both_experts(trial, random_weights(trial, 5, 16, 16), stored=torch.bfloat16, **settings)
    check(trial, experts, trial.random(2, 16), trial.random(2, 5))


@pytest.mark.parametrize(("count", "tokens"), [(4, 17), (130, 2)], ids=["sorted", "a tile each"])
def test_ties_go_to_the_first_and_no_other_expert_is_read(exact, count, tokens):
    weights, scores = random_weights(exact, count, 16, 8), torch.zeros(tokens, count)
    scores[:, -1] = 1
    for weight in weights:
        weight[1:-1] = torch.nan
    check(exact, both_experts(exact, weights), exact.random(tokens, 16), scores)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter
def test_a_row_of_nan_changes_no_other(exact):
    ours, theirs = both_experts(exact, random_weights(exact, 3, 16, 8))
    x, scores = exact.random(3, 16), exact.random(3, 3)
    x[0], scores[0] = torch.nan, torch.nan
    got = exact.kernels.mix_experts(exact.put(x), exact.put(scores), ours)
    assert got[0].isnan().all()
    exact.check(got[1:], exact.reference.mix_experts(x[1:], scores[1:], theirs))


def test_addresses_are_uploaded_once_and_keep_no_weights_alive(exact):
    from omnizoo.kernels.triton.experts import addresses

    experts, _ = both_experts(exact, random_weights(exact, 2, 16, 8))
    assert addresses(experts) is addresses(experts)
    mixed = replace(experts, down=[experts.down[0], exact.kernels.pack(exact.random(16, 8), "int8")])
    with pytest.raises(ValueError, match="one shape, type and quantization"):
        addresses(mixed)
    held = weakref.ref(experts.down[1].data), weakref.ref(addresses(experts)[0][None])
    del experts, mixed
    assert [reference() for reference in held] == [None, None]
