"""Checks what callers pass, and describes it to native code, which trusts every shape and address that it is given."""

import math
from collections.abc import Collection, Sequence
from ctypes import Array, addressof, c_float, pointer
from dataclasses import dataclass
from typing import get_args

import numpy as np
import torch
from torch import Tensor

from omnizoo.kernels.cpu import native
from omnizoo.kernels.interface import (
    PAGE_SIZE,
    Activation,
    AttentionRule,
    DeltaRule,
    ExpertWeights,
    Matrix,
    PagedBatch,
    RotaryStyle,
    Rotation,
    Window,
)
from omnizoo.kernels.packed_weight import PANEL_WIDTH, STEP, PackedWeight
from omnizoo.kernels.quantization import packed_bytes
from omnizoo.kernels.refined import RefinedMatrix

_LARGE_OUTPUT, _LINE_FLOATS = 1 << 17, 16

Shape = tuple[int | str, ...]
"""For each axis, the size that it must have, or a name for a size that is free."""


@dataclass(frozen=True, kw_only=True, eq=False)
class PanelMatrix(Matrix):
    """`data` is `[panels, values]`, bytes if quantised. The order within a panel depends on the instruction set."""

    instruction_set: str
    encoding: str
    """A key of `native.ENCODINGS`."""
    source_dtype: torch.dtype


@dataclass(frozen=True, kw_only=True, eq=False)
class PrequantizedMatrix(Matrix):
    """Parts that are stacked by rows. `data` is that of the first."""

    parts: Sequence[PackedWeight | PanelMatrix]
    rounds_inputs: bool


def part_sizes(matrix: Matrix) -> tuple[int, ...]:
    """The outputs of each product that native code makes of a matrix."""
    parts = matrix.parts if isinstance(matrix, PrequantizedMatrix | RefinedMatrix) else [matrix]
    return tuple(part.num_outputs for part in parts)


def are_stacked_alike(experts: ExpertWeights) -> bool:
    """Whether native code can multiply all experts of a round part by part."""
    return all(len({part_sizes(matrix)[:-1] for matrix in each}) <= 1 for each in (experts.gate_up, experts.down))


def panel_layout(
    num_outputs: int, num_inputs: int, dtype: torch.dtype, encoding: str
) -> tuple[tuple[int, int], torch.dtype]:
    """The shape and the type of a packed matrix's data."""
    num_panels = -(-num_outputs // PANEL_WIDTH)
    for quantization in ("int8", "int4"):
        if encoding == quantization:
            return (num_panels, packed_bytes(PANEL_WIDTH, num_inputs, dtype, quantization)), torch.uint8
    padding = num_inputs % 2 if encoding == "bfloat16_pairs" else 0
    return (num_panels, (num_inputs + padding) * PANEL_WIDTH), dtype


def check(name: str, tensor: Tensor, shape: Shape, dtypes: Collection[torch.dtype] = (torch.float32,)) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, but is a {type(tensor).__name__}")
    if tensor.dtype not in dtypes or not tensor.is_cpu:
        expected = " or ".join(map(str, dtypes))
        raise TypeError(f"{name} must be {expected} on the cpu, but is {tensor.dtype} on {tensor.device}")
    sizes = tensor.shape
    if len(sizes) != len(shape) or any(
        size != wanted and not isinstance(wanted, str) for size, wanted in zip(sizes, shape, strict=True)
    ):
        raise ValueError(f"{name} must have shape [{', '.join(map(str, shape))}], but has {list(sizes)}")


def check_matrix(name: str, matrix: Matrix, num_outputs: int, num_inputs: int) -> None:
    shape = [matrix.num_outputs, matrix.num_inputs]
    if shape != [num_outputs, num_inputs]:
        raise ValueError(f"{name} must have shape {[num_outputs, num_inputs]}, but has {shape}")


def has_contiguous_rows(tensor: Tensor) -> bool:
    """Whether only the first axis is strided."""
    return tensor.is_contiguous() or tensor[0].is_contiguous()


def activation_code(activation: Activation | None) -> int:
    if activation not in native.ACTIVATIONS:
        raise ValueError(f"unknown activation {activation!r}; choose from {', '.join(get_args(Activation))}")
    return native.ACTIVATIONS[activation]


def describe_heads(num_heads: int, num_kv_heads: int, head_size: int) -> native.Heads:
    if min(num_heads, num_kv_heads, head_size) < 1 or num_heads % num_kv_heads:
        raise ValueError(f"{num_heads} query heads cannot share {num_kv_heads} KV heads of size {head_size}")
    return native.Heads(num_heads, num_kv_heads, head_size)


def describe_rule(rule: AttentionRule, head_size: int) -> native.AttentionRule:
    for name, value in (("soft_cap", rule.soft_cap), ("window", rule.window)):
        if value is not None and not 0 < value < math.inf:
            raise ValueError(f"a rule's {name} must be finite and above 0, or None, but is {value}")
    scale = 1 / c_float(math.sqrt(head_size)).value if rule.scale is None else rule.scale  # as float32 computes it
    return native.AttentionRule(scale, rule.soft_cap or 0, rule.window or 0, rule.sees_ahead, rule.crosses)


class Arguments:
    """Describes tensors for native calls. Their addresses, and those of any copies, are valid while this lives."""

    def __init__(self, library: native.Library) -> None:
        self._instruction_set = library.instruction_set
        self._tensors: list[Tensor] = []
        self._stacks: list[Array[native.Matrix]] = []
        self.max_columns = 0
        """Of the grouped matrices described so far."""

    def address(self, name: str, tensor: Tensor, shape: Shape, dtype: torch.dtype = torch.float32) -> int:
        check(name, tensor, shape, (dtype,))
        return self._hold(tensor.contiguous())

    def rows(self, name: str, tensor: Tensor, shape: Shape) -> native.Rows:
        check(name, tensor, shape)
        if not has_contiguous_rows(tensor):
            tensor = tensor.contiguous()
        return native.Rows(self._hold(tensor), tensor.stride(0))

    def matrix(self, name: str, matrix: Matrix) -> native.Matrix:
        if isinstance(matrix, PrequantizedMatrix | RefinedMatrix):
            return self._stack(name, matrix)
        if not isinstance(matrix, PanelMatrix) or matrix.instruction_set != self._instruction_set:
            raise TypeError(f"{name} must come from `pack` of the cpu kernels for {self._instruction_set}")
        shape, dtype = panel_layout(matrix.num_outputs, matrix.num_inputs, matrix.source_dtype, matrix.encoding)
        return native.Matrix(
            self.address(name, matrix.data, shape, dtype),
            native.FORMATS[matrix.source_dtype],
            matrix.num_outputs,
            matrix.num_inputs,
            native.ENCODINGS[matrix.encoding],
            shape[1] * dtype.itemsize,
            num_parts=1,
        )

    def projection(self, name: str, matrix: Matrix, bias: Tensor | None) -> native.Projection:
        described = self.matrix(name, matrix)
        bias_address = None if bias is None else self.address(f"the bias of {name}", bias, (matrix.num_outputs,))
        return native.Projection(described, bias_address)

    def attention_inputs(
        self, queries: Tensor, keys: Tensor, values: Tensor
    ) -> tuple[native.Heads, native.Rows, native.Rows, native.Rows]:
        query_rows = self.rows("queries", queries, ("tokens", "heads", "head_size"))
        _, num_heads, head_size = queries.shape
        key_rows = self.rows("keys", keys, ("tokens", "kv_heads", head_size))
        value_rows = self.rows("values", values, tuple(keys.shape))
        return describe_heads(num_heads, keys.shape[1], head_size), query_rows, key_rows, value_rows

    def rotation(self, rotation: Rotation, num_tokens: int, head_size: int) -> native.Rotation:
        if rotation.style not in get_args(RotaryStyle):
            raise ValueError(f"unknown rotary style {rotation.style!r}; choose from {', '.join(get_args(RotaryStyle))}")
        cos = self.address("rotation.cos", rotation.cos, (num_tokens, "pairs"))
        num_pairs = rotation.cos.shape[1]
        sin = self.address("rotation.sin", rotation.sin, (num_tokens, num_pairs))
        if 2 * num_pairs > head_size:
            raise ValueError(f"{num_pairs} rotary pairs do not fit in a head of size {head_size}")
        return native.Rotation(cos, sin, num_pairs, rotation.style == "interleaved")

    def windows(self, windows: Sequence[Window], num_queries: int, num_keys: int) -> tuple[int, int]:
        """The address and the number of the windows."""
        num_covered = 0
        for window in sorted(windows):
            query_start, query_stop, key_start, key_stop = window
            if not 0 <= key_start <= key_stop <= num_keys:
                raise ValueError(f"{window} must lie within the {num_keys} keys")
            if not num_covered == query_start <= query_stop:
                raise ValueError(f"every query must lie in exactly one window, but {window} follows {num_covered}")
            num_covered = query_stop
        if num_covered != num_queries:
            raise ValueError(f"the windows cover {num_covered} queries, but there are {num_queries}")
        return self._hold(torch.tensor(windows, dtype=torch.int64, device="cpu")), len(windows)

    def batch(self, batch: PagedBatch, num_tokens: int) -> native.PagedBatch:
        """Native code checks the indices themselves."""
        page_table = self.address("page_table", batch.page_table, ("sequences", "pages"), torch.int32)
        num_sequences, table_width = batch.page_table.shape
        query_starts = self.address("query_starts", batch.query_starts, (num_sequences + 1,), torch.int32)
        lengths = self.address("lengths", batch.lengths, (num_sequences,), torch.int32)
        slots = self.address("slots", batch.slots, (num_tokens,), torch.int32)
        described = native.PagedBatch(query_starts, lengths, page_table, slots, num_sequences, num_tokens, table_width)
        if batch.state_sources is not None and batch.state_targets is not None:
            described.state_sources = self.address("state_sources", batch.state_sources, (num_sequences,), torch.int32)
            described.state_targets = self.address("state_targets", batch.state_targets, (num_tokens,), torch.int32)
        if batch.horizons is not None:
            described.horizons = self.address("horizons", batch.horizons, (num_tokens,), torch.int32)
        if (table := batch.window_page_table) is not None and batch.window_slots is not None:
            described.window_page_table = self.address(
                "window_page_table", table, (num_sequences, "pages"), torch.int32
            )
            described.window_slots = self.address("window_slots", batch.window_slots, (num_tokens,), torch.int32)
            described.window_table_width = table.shape[1]
        if (table := batch.cross_page_table) is not None and batch.cross_lengths is not None:
            described.cross_page_table = self.address("cross_page_table", table, (num_sequences, "pages"), torch.int32)
            described.cross_lengths = self.address("cross_lengths", batch.cross_lengths, (num_sequences,), torch.int32)
            described.cross_table_width = table.shape[1]
        return described

    def cache(self, cache: Tensor, heads: native.Heads) -> native.KvCache:
        check("cache", cache, (2, "pages", heads.num_kv_heads, PAGE_SIZE * heads.head_size), native.FORMATS)
        if not cache.is_contiguous():
            raise ValueError("cache must be contiguous, as `allocate_cache` makes it")
        return native.KvCache(self._hold(cache), native.FORMATS[cache.dtype], cache.shape[-3])

    def rule(self, name: str, rule: DeltaRule) -> native.DeltaRule:
        sizes = key_heads, heads, key_size, size = (
            rule.num_key_heads,
            rule.num_value_heads,
            rule.key_size,
            rule.value_size,
        )
        if min(sizes) < 1 or heads % key_heads:
            raise ValueError(
                f"{heads} value heads of size {size} cannot share {key_heads} key heads of size {key_size}"
            )
        convolution = self.address(f"{name}.convolution", rule.convolution, ("taps", rule.num_channels))
        if not len(rule.convolution):
            raise ValueError(f"{name}.convolution must have at least one tap")
        return native.DeltaRule(
            *sizes,
            len(rule.convolution),
            convolution,
            self.address(f"{name}.decay_rates", rule.decay_rates, (heads,)),
            self.address(f"{name}.decay_biases", rule.decay_biases, (heads,)),
            self.address(f"{name}.norm", rule.norm, (size,)),
            rule.norm_eps,
        )

    def states(self, states: Tensor, rule: DeltaRule) -> native.StateSlots:
        check("states", states, ("slots", rule.state_size))
        if not states.is_contiguous():
            raise ValueError("states must be contiguous")
        return native.StateSlots(native.Rows(self._hold(states), states.shape[1]), len(states))

    def experts(self, name: str, experts: ExpertWeights, hidden_size: int) -> native.Experts:
        count = len(experts.gate_up)
        if len(experts.down) != count:
            raise ValueError(f"{name} has {count} matrices in gate_up, but {len(experts.down)} in down")
        if not 1 <= experts.num_taken <= count:
            raise ValueError(f"a token cannot take {experts.num_taken} of {count} experts")
        width = experts.down[0].num_inputs
        return native.Experts(
            self._alike(f"{name}.gate_up", experts.gate_up, 2 * width, hidden_size),
            self._alike(f"{name}.down", experts.down, hidden_size, width),
            count,
            experts.num_taken,
            activation_code(experts.activation),
            experts.renormalizes,
            None if experts.scales is None else self.address(f"{name}.scales", experts.scales, (count,)),
            self.max_columns,
        )

    def _alike(self, name: str, matrices: Sequence[Matrix], *shape: int) -> "Array[native.Projection]":
        described = (native.Projection * len(matrices))()
        for index, matrix in enumerate(matrices):
            check_matrix(f"{name}[{index}]", matrix, *shape)
            described[index] = self.projection(f"{name}[{index}]", matrix, None)
            formats = {(m.encoding, m.data.dtype) for m in (matrices[0], matrix) if isinstance(m, PanelMatrix)}
            if len(formats) > 1:
                raise ValueError(f"{name}[{index}] must have the same type and quantisation as {name}[0]")
        return described

    def _stack(self, name: str, matrix: PrequantizedMatrix | RefinedMatrix) -> native.Matrix:
        parts, num_outputs = (native.Matrix * len(matrix.parts))(), 0
        for index, part in enumerate(matrix.parts):
            if isinstance(part, PackedWeight):
                parts[index] = self._grouped(part, isinstance(matrix, PrequantizedMatrix) and matrix.rounds_inputs)
            else:
                parts[index] = self.matrix(name, part)
            if isinstance(matrix, RefinedMatrix) and matrix.input_scales is not None:
                parts[index].input_scales = self.address("input_scales", matrix.input_scales, (matrix.num_inputs,))
            parts[index].first_output = num_outputs
            num_outputs += part.num_outputs
        check_matrix(name, matrix, num_outputs, parts[0].num_inputs)
        self._stacks.append(parts)
        return native.Matrix(
            num_outputs=num_outputs, num_inputs=matrix.num_inputs, parts=addressof(parts), num_parts=len(parts)
        )

    def _grouped(self, weight: PackedWeight, rounds_inputs: bool) -> native.Matrix:
        scheme, columns, levels = weight.scheme, weight.num_columns, weight.tensors["levels"]
        group_size = scheme.group_size or columns + -columns % STEP
        self.max_columns = max(self.max_columns, columns)
        groups = native.Groups(
            **{name: self._hold(tensor) for name, tensor in weight.tensors.items() if name != "levels"},
            order=None if weight.order is None else self._hold(weight.order),
            bits=scheme.bits,
            num_columns=columns,
            group_size=group_size,
            num_groups=-(-columns // group_size),
            groups_per_block=(scheme.block_size or group_size) // group_size,
            num_blocks=weight.tensors["scales"].shape[1],
            zero=scheme.zero or 0,
            is_float=scheme.is_float,
            rounds_inputs=rounds_inputs,
        )
        return native.Matrix(
            self._hold(levels),
            native.FORMATS[scheme.scale_dtype],
            weight.num_outputs,
            weight.num_inputs,
            native.ENCODINGS["grouped"],
            levels.nbytes // len(levels),
            pointer(groups),
            num_parts=1,
        )

    def _hold(self, tensor: Tensor) -> int:
        self._tensors.append(tensor)
        return tensor.data_ptr()


def new_output(num_rows: int, width: int) -> Tensor:
    """A large one comes from NumPy. PyTorch asks glibc for aligned blocks, and a freed one is then too small for the
    next of its size, so that an encoder's heap would grow to three times what it uses."""
    if (size := num_rows * width) < _LARGE_OUTPUT:
        return torch.empty(num_rows, width, dtype=torch.float32, device="cpu")
    block = torch.from_numpy(np.empty(size + _LINE_FLOATS, np.float32))
    start = -(block.data_ptr() // block.itemsize) % _LINE_FLOATS
    return block[start : start + size].view(num_rows, width)
