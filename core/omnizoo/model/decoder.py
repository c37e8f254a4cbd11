"""One step of the language model, for any spec and any mix of adapters."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from omnizoo.kernels import Kernels, PagedBatch, Rotation
from omnizoo.layers import RMSNorm, StackedLinear
from omnizoo.model.decoder_weights import DecoderModules
from omnizoo.model.rotations import Rotations

_BIASES: WeakKeyDictionary[StackedLinear, bytes] = WeakKeyDictionary()


class Group(NamedTuple):
    """Consecutive tokens of a step that share an adapter, and their part of the step's outputs."""

    modules: DecoderModules
    token_ids: Tensor
    tokens: slice
    outputs: slice


@dataclass(frozen=True, kw_only=True, eq=False)
class Step:
    media_rows: Sequence[tuple[int, Tensor]]
    """Features that replace the embeddings from the given token on; any further levels join after their layers."""
    positions: Sequence[int]
    """Each token's axes in turn."""
    long_rotary: Sequence[bool]
    """Whether each token's sequence uses the long rotary table."""
    batch: PagedBatch
    output_rows: Tensor
    """The tokens whose logits are wanted."""
    groups: Sequence[Group]
    rotation: Rotation | None = None
    """The angles of `positions` and `long_rotary`, if they are already on the device."""
    states: list[Tensor] | None = None
    """If given, the final norm's output for the output rows is appended to it."""


class Decoder:
    def __init__(self, base: DecoderModules, kernels: Kernels) -> None:
        self.spec = spec = base.spec
        self._base = base
        self._kernels = kernels
        self._fused = kernels.fuse_decoder(base.for_fusing())
        self._rotations = Rotations(spec.rotary, kernels.device)

    def __call__(self, step: Step, cache: Tensor) -> Tensor:
        """Float32 logits for the step's output rows. Keys and values go into `cache`."""
        x = _join([group.modules.embedding(group.token_ids) for group in step.groups])
        for start, rows in step.media_rows:
            x[start : start + len(rows)] = rows[:, : self.spec.hidden_size]
        rotation = step.rotation or self._rotations(step.positions, step.long_rotary)
        adds_levels = self.spec.feature_levels and step.media_rows
        if self._fused and not adds_levels and all(group.modules is self._base for group in step.groups):
            states, logits = self._fused(x, rotation, step.batch, cache, step.output_rows)
        else:
            states, logits = self._run_by_operation(x, rotation, step, cache)
        if step.states is not None:
            step.states.append(states)
        logits = logits if logits.dtype is torch.float32 else logits.float()
        return logits if self.spec.logit_scale == 1 else logits.mul_(self.spec.logit_scale)

    def _run_by_operation(self, x: Tensor, rotation: Rotation, step: Step, cache: Tensor) -> tuple[Tensor, Tensor]:
        spec, kernels = self.spec, self._kernels
        rows = [group.tokens for group in step.groups]
        head_counts = [spec.num_heads, spec.num_kv_heads, spec.num_kv_heads]
        for index, layers in enumerate(zip(*(group.modules.layers for group in step.groups), strict=True)):
            y = _normalize(x, [layer.attention_norm for layer in layers], rows)
            heads = _project(y, [layer.qkv for layer in layers], rows).view(len(x), -1, spec.head_size)
            queries, keys, values = heads.split(head_counts, dim=1)
            if spec.qk_norm:
                _normalize_heads_(queries, [layer.head_norms[0] for layer in layers], rows)
                _normalize_heads_(keys, [layer.head_norms[1] for layer in layers], rows)
            kernels.rotate_(heads[:, : spec.num_heads + spec.num_kv_heads], rotation)
            y = kernels.paged_attention(queries, keys, values, step.batch, cache[index])
            x.add_(_project(y, [layer.output for layer in layers], rows), alpha=spec.branch_scale)
            y = _normalize(x, [layer.mlp_norm for layer in layers], rows)
            y = kernels.gated_activation(_project(y, [layer.gate_up for layer in layers], rows), spec.activation)
            x.add_(_project(y, [layer.down for layer in layers], rows), alpha=spec.branch_scale)
            if index < spec.feature_levels:
                for start, features in step.media_rows:
                    x[start : start + len(features)] += features.split(spec.hidden_size, dim=1)[1 + index].to(x)
        rows = [group.outputs for group in step.groups]
        x = _normalize(x[step.output_rows], [group.modules.final_norm for group in step.groups], rows)
        return x, _project(x, [group.modules.head for group in step.groups], rows)


def _normalize(x: Tensor, norms: Sequence[RMSNorm], rows: Sequence[slice]) -> Tensor:
    if all(norm.weight is norms[0].weight for norm in norms):
        return norms[0](x)
    return _apart(x, norms, rows)


def _normalize_heads_(heads: Tensor, norms: Sequence[RMSNorm], rows: Sequence[slice]) -> None:
    for norm, own in zip(norms, rows, strict=True):
        heads[own] = norm(heads[own].flatten(0, 1)).unflatten(0, (-1, heads.shape[1]))


def _project(x: Tensor, linears: Sequence[StackedLinear], rows: Sequence[slice]) -> Tensor:
    """Read the base weights once for all adapters, unless one has replaced them."""
    first = linears[0]
    if not all(linear.matrix is first.matrix and _same_bias(linear, first) for linear in linears):
        return _apart(x, linears, rows)
    y = first.kernels.linear(x, first.matrix, first.bias)
    for linear, own in zip(linears, rows, strict=True):
        linear.add_updates_(y[own], x[own])
    return y


def _same_bias(a: StackedLinear, b: StackedLinear) -> bool:
    return a.bias is b.bias or _bias_bytes(a) == _bias_bytes(b)


def _bias_bytes(linear: StackedLinear) -> bytes:
    """Read once, since a GPU would be waited for in every layer of every step."""
    if linear not in _BIASES:
        _BIASES[linear] = b"" if linear.bias is None else linear.bias.float().cpu().numpy().tobytes()
    return _BIASES[linear]


def _apart(x: Tensor, modules: Sequence[Callable[[Tensor], Tensor]], rows: Sequence[slice]) -> Tensor:
    return _join([module(x[own]) for module, own in zip(modules, rows, strict=True)])


def _join(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
