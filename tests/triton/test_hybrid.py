"""The fused step with a delta net, gated attention and experts."""

import torch

from omnizoo.kernels import ExpertWeights, PagedBatch, Rotation
from omnizoo.kernels.fusing import (
    FusedAttention,
    FusedDeltaNet,
    FusedExperts,
    FusedHead,
    Projection,
    SharedExpert,
    fuse,
)

HIDDEN, SIZE = 40, 24


def random_blocks(trial, kernels, put, placed):
    """The same ones on each call."""
    trial.reseed()

    def matrix(outputs, inputs):
        return kernels.pack((trial.random(outputs, inputs) / 8).to(kernels.dtype))

    def projection(outputs, inputs=HIDDEN):
        return Projection(matrix=matrix(outputs, inputs))

    def norm():
        return {"norm": put(trial.random(HIDDEN)), "norm_eps": 1e-5}

    delta_net = FusedDeltaNet(
        **norm(), scale=0.5, inputs=projection(64), gates=projection(2), output=projection(HIDDEN, 16),
        rule=placed(trial.delta_rule(1, 1, 16, 16, 4)),
    )  # fmt: skip
    attention = FusedAttention(
        **norm(), qkv=projection(6 * SIZE), output=projection(HIDDEN, 2 * SIZE), output_gate=True,
        num_heads=2, num_kv_heads=1, head_size=SIZE, head_norms=(put(trial.random(SIZE)), put(trial.random(SIZE))),
    )  # fmt: skip
    routed = ExpertWeights(
        gate_up=[matrix(32, HIDDEN) for _ in range(2)], down=[matrix(HIDDEN, 16) for _ in range(2)],
        activation="silu", num_taken=2, renormalizes=True,
    )  # fmt: skip
    shared = SharedExpert(gate_up=projection(24), down=projection(HIDDEN, 12), gate=projection(1))
    experts = FusedExperts(**norm(), router=projection(2), experts=routed, shared=shared)
    return [delta_net, experts, attention], FusedHead(**norm(), output=projection(50))


def run_by_operation(kernels, blocks, head, x, rotation, batch, cache):
    def project(x, projection):
        return kernels.linear(x, projection.matrix)

    (net, mixture, attention), (states, pages) = blocks, cache
    y = kernels.rms_norm(x, net.norm, 1e-5)
    y = kernels.gated_delta_rule(project(y, net.inputs), project(y, net.gates), net.rule, batch, states)
    x = x + 0.5 * project(y, net.output)

    y = kernels.rms_norm(x, mixture.norm, 1e-5)
    shared = project(kernels.gated_activation(project(y, mixture.shared.gate_up), "silu"), mixture.shared.down)
    x = x + shared * project(y, mixture.shared.gate).sigmoid()
    x = x + kernels.mix_experts(y, project(y, mixture.router), mixture.experts)

    stored = project(kernels.rms_norm(x, attention.norm, 1e-5), attention.qkv).view(len(x), 6, SIZE)
    heads, gate = stored[:, [0, 2, 4, 5]], stored[:, [1, 3]].flatten(1)
    for index, norm in enumerate(attention.head_norms[:1] + attention.head_norms):
        heads[:, index] = kernels.rms_norm(heads[:, index], norm, 1e-5)
    kernels.rotate_(heads[:, :3], rotation)
    y = kernels.paged_attention(*heads.split([2, 1, 1], 1), batch, pages)
    return project(kernels.rms_norm(x + project(y * gate.sigmoid(), attention.output), head.norm, 1e-5), head.output)


def new_cache(kernels, rule):
    states = torch.empty(2, rule.state_size, device=kernels.device)
    return [states.fill_(torch.nan), kernels.allocate_cache(1, 1, 1, SIZE, kernels.dtype)[0].fill_(torch.nan)]


def test_a_prompt_and_then_a_token(trial):
    trial.tiling.busy_programs = 1
    decoder = fuse(trial.kernels, *random_blocks(trial, trial.kernels, trial.put, trial.placed))
    blocks, head = random_blocks(trial, trial.reference, torch.clone, lambda rule: rule)
    cache, reference_cache = (new_cache(kernels, blocks[0].rule) for kernels in (trial.kernels, trial.reference))
    for slots, source, targets in [([0, 1, 2], -1, [-1, -1, 0]), ([3], 0, [1])]:
        fields = {"query_starts": [0, len(slots)], "lengths": [slots[-1] + 1], "page_table": [[0]], "slots": slots}
        fields |= {"state_sources": [source], "state_targets": targets}
        batch = PagedBatch(**{name: torch.tensor(x, dtype=torch.int32) for name, x in fields.items()})
        x, angles = trial.random(len(slots), HIDDEN), trial.random(len(slots), 3)
        rotation, rows = Rotation(cos=angles.cos(), sin=angles.sin()), torch.arange(len(x), dtype=torch.int32)
        _, logits = decoder(trial.put(x), [trial.placed(rotation)], trial.placed(batch), cache, rows.to(trial.device))
        trial.check(logits, run_by_operation(trial.reference, blocks, head, x, rotation, batch, reference_cache))
