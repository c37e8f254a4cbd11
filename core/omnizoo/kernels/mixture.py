"""A mixture of experts from a back end's other operations: its definition, and what runs without a kernel for it."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from omnizoo.kernels.interface import ExpertWeights, Kernels


def run(kernels: "Kernels", x: Tensor, scores: Tensor, experts: "ExpertWeights") -> Tensor:
    taken = scores.argsort(dim=1, descending=True, stable=True)[:, : experts.num_taken]
    shares = scores.float().softmax(dim=1).gather(1, taken)
    if experts.renormalizes:
        shares = shares / shares.sum(dim=1, keepdim=True)
    if experts.scales is not None:
        shares = shares * experts.scales[taken]
    y = torch.zeros_like(x, dtype=torch.float32)
    for expert in taken.unique().tolist():
        rows, places = torch.where(taken == expert)
        gated = kernels.gated_activation(kernels.linear(x[rows], experts.gate_up[expert]), experts.activation)
        y[rows] += kernels.linear(gated, experts.down[expert]) * shares[rows, places, None]
    return y.to(x.dtype)
