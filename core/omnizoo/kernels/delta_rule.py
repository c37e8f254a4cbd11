"""The gated delta rule in plain PyTorch: its definition, and what a back end without a kernel for it runs."""

from itertools import pairwise
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

if TYPE_CHECKING:
    from omnizoo.kernels.interface import DeltaRule, PagedBatch

UNIT_EPS = 1e-6
"""Added to the sum of squares of each query and key, which are then scaled to length 1."""


def run(x: Tensor, gates: Tensor, rule: "DeltaRule", batch: "PagedBatch", states: Tensor) -> Tensor:
    assert batch.state_sources is not None and batch.state_targets is not None
    inputs, output_gate = x.float().tensor_split([rule.num_channels], dim=1)
    strengths, decays = gates.float().chunk(2, dim=1)
    strengths, decays = strengths.sigmoid(), torch.exp(-rule.decay_rates * F.softplus(decays + rule.decay_biases))
    outputs = inputs.new_zeros(len(x), rule.num_value_heads, rule.value_size)
    targets = batch.state_targets.tolist()
    for source, (start, stop) in zip(batch.state_sources.tolist(), pairwise(batch.query_starts.tolist()), strict=True):
        state = states[source] if source >= 0 else states.new_zeros(rule.state_size)
        matrices, earlier = state.tensor_split([rule.num_value_heads * rule.key_size * rule.value_size])
        matrices = matrices.view(-1, rule.key_size, rule.value_size)
        seen = torch.cat([earlier.view(-1, rule.num_channels), inputs[start:stop]])
        queries, keys, values = _heads(seen, rule)
        for index, token in enumerate(range(start, stop)):
            matrices = matrices * decays[token, :, None, None]
            error = values[index] - keys[index] @ matrices
            matrices.addcmul_(keys[index].mT, error * strengths[token, :, None, None])
            outputs[token] = (queries[index] @ matrices)[:, 0]
            if targets[token] >= 0:
                kept = seen[index + 1 : index + len(rule.convolution)]
                states[targets[token]] = torch.cat([matrices.flatten(), kept.flatten()])
    normed = outputs * torch.rsqrt(outputs.square().mean(dim=2, keepdim=True) + rule.norm_eps) * rule.norm
    return (normed.flatten(1) * F.silu(output_gate)).to(x.dtype)


def _heads(seen: Tensor, rule: "DeltaRule") -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values as `[tokens, value heads, 1, size]`, from the tokens' inputs and those before them."""
    mixed = F.silu((seen.unfold(0, len(rule.convolution), 1) * rule.convolution.T).sum(dim=2))
    both, values = mixed.tensor_split([2 * rule.num_key_heads * rule.key_size], dim=1)
    both = both.unflatten(1, (-1, 1, rule.key_size))
    both = both * torch.rsqrt(both.square().sum(dim=3, keepdim=True) + UNIT_EPS)
    queries, keys = both.repeat_interleave(rule.num_value_heads // rule.num_key_heads, dim=1).chunk(2, dim=1)
    return queries * rule.key_size**-0.5, keys, values.unflatten(1, (-1, 1, rule.value_size))
