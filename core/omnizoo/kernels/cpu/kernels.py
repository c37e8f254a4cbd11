"""The operations of the native back end."""

import os
from collections.abc import Sequence
from types import MappingProxyType
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from omnizoo.kernels import mixture
from omnizoo.kernels.cpu import native
from omnizoo.kernels.cpu.arguments import (
    Arguments,
    PanelMatrix,
    PrequantizedMatrix,
    activation_code,
    are_stacked_alike,
    check,
    describe_heads,
    describe_rule,
    has_contiguous_rows,
    new_output,
    panel_layout,
)
from omnizoo.kernels.cpu.decoder import CpuDecoder, is_fusable
from omnizoo.kernels.fusing import FusedBlock, FusedHead
from omnizoo.kernels.interface import (
    Activation,
    AttentionRule,
    DeltaRule,
    ExpertWeights,
    FusedStep,
    Kernels,
    Matrix,
    PagedBatch,
    Quantization,
    Rotation,
    Window,
)
from omnizoo.kernels.packed_weight import PackedWeight
from omnizoo.kernels.prequantized import QuantizedWeight, joined
from omnizoo.kernels.quantization import check_quantization

# A sum of more int8 products than this could overflow 32 bits.
_MAX_QUANTIZED_INPUTS = 1 << 17
_CAUSAL = AttentionRule()


class CpuKernels(Kernels):
    """Uses the best instruction set that is available, or the one that `OMNIZOO_CPU_ISA` names.

    `is_approximate` allows BF16 dot products where the CPU has them: in encoder attention, and for bfloat16 matrices.
    `rounds_inputs` allows integer products with a checkpoint's integers, for which inputs are rounded block by block.
    `rounds_attention` allows encoder attention in int8, where the CPU has integer dot products.
    """

    name = "cpu"
    device = torch.device("cpu")
    dtype = torch.float32
    _knows_all_matrices = True
    fusable = MappingProxyType(
        {
            "attention": ("scale", "post_norm", "norm_bias", "head_norms", "output_gate", "rule", "rotation"),
            "delta_net": ("scale", "post_norm"),
            "experts": ("scale", "post_norm", "shared"),
            "gated_mlp": ("scale", "post_norm", "norm_bias"),
            "plain_mlp": ("scale", "post_norm", "norm_bias"),
            "cross_attention": ("scale", "post_norm", "norm_bias"),
            "head": ("norm_bias",),
        }
    )

    def __init__(
        self, is_approximate: bool = False, rounds_inputs: bool = False, rounds_attention: bool = False
    ) -> None:
        self.is_approximate, self.rounds_inputs, self.rounds_attention = is_approximate, rounds_inputs, rounds_attention
        self.instruction_set = _choose_instruction_set()
        self._library = native.load_library(self.instruction_set)
        # Checking hundreds of matrices would take longer than a call does.
        self._experts: WeakKeyDictionary[ExpertWeights, tuple[native.Experts, Arguments]] = WeakKeyDictionary()

    def pack(self, weight: Tensor, quantization: Quantization | None = None) -> PanelMatrix:
        check("weight", weight, ("outputs", "inputs"), native.FORMATS)
        num_outputs, num_inputs = weight.shape
        if weight.numel() == 0:
            raise ValueError(f"weight must not be empty, but has shape {list(weight.shape)}")
        if not has_contiguous_rows(weight):
            weight = weight.contiguous()
        if quantization is not None:
            check_quantization(quantization)
            if num_inputs > _MAX_QUANTIZED_INPUTS:
                raise ValueError(f"a quantised matrix takes at most {_MAX_QUANTIZED_INPUTS} inputs, not {num_inputs}")
        uses_pairs = self.is_approximate and self.instruction_set == "avx512_bf16" and weight.dtype == torch.bfloat16
        encoding = quantization or ("bfloat16_pairs" if uses_pairs else "widened")
        shape, dtype = panel_layout(num_outputs, num_inputs, weight.dtype, encoding)
        matrix = PanelMatrix(
            data=weight.new_empty(shape, dtype=dtype),
            quantization=quantization,
            num_outputs=num_outputs,
            num_inputs=num_inputs,
            instruction_set=self.instruction_set,
            encoding=encoding,
            source_dtype=weight.dtype,
        )
        self._library.pack(weight.data_ptr(), weight.stride(0), Arguments(self._library).matrix("weight", matrix))
        return matrix

    def pack_quantized(self, parts: Sequence[QuantizedWeight | Tensor]) -> Matrix:
        packed: list[PackedWeight | PanelMatrix] = [
            self.pack(part) if isinstance(part, Tensor) else PackedWeight.of(part, self.device)
            for part in joined(parts)
        ]
        return PrequantizedMatrix(
            data=packed[0].data,
            num_outputs=sum(part.num_outputs for part in packed),
            num_inputs=packed[0].num_inputs,
            parts=packed,
            rounds_inputs=self.rounds_inputs,
        )

    def gather(self, matrix: Matrix, rows: Tensor) -> Tensor:
        arguments = Arguments(self._library)
        panels = arguments.matrix("matrix", matrix)
        indices = arguments.address("rows", rows, ("rows",), torch.int64)
        output = new_output(len(rows), matrix.num_inputs)
        self._library.gather(panels, indices, len(rows), output.data_ptr())
        return output

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        bias: Tensor | None = None,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        arguments = Arguments(self._library)
        projection = arguments.projection("matrix", matrix, bias)
        rows = arguments.rows("x", x, ("tokens", matrix.num_inputs))
        shape = (x.shape[0], matrix.num_outputs)
        added = native.Rows() if residual is None else arguments.rows("residual", residual, shape)
        output = new_output(*shape)
        self._library.linear(rows, shape[0], projection, activation_code(activation), added, output.data_ptr())
        return output

    def activation(self, x: Tensor, activation: Activation) -> Tensor:
        arguments = Arguments(self._library)
        rows = arguments.rows("x", x, ("tokens", "width"))
        output = new_output(*x.shape)
        self._library.activation(rows, *output.shape, activation_code(activation), output.data_ptr())
        return output

    def gated_activation(self, x: Tensor, activation: Activation) -> Tensor:
        arguments = Arguments(self._library)
        rows = arguments.rows("x", x, ("tokens", "2 * width"))
        if x.shape[1] % 2:
            raise ValueError(f"x must hold a gate and values of equal width, but its width is {x.shape[1]}")
        output = new_output(x.shape[0], x.shape[1] // 2)
        self._library.gated_activation(rows, *output.shape, activation_code(activation), output.data_ptr())
        return output

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        arguments = Arguments(self._library)
        rows = arguments.rows("x", x, ("tokens", "width"))
        scales = arguments.address("weight", weight, (x.shape[1],))
        output = new_output(*x.shape)
        self._library.rms_norm(rows, *output.shape, scales, eps, output.data_ptr())
        return output

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        arguments = Arguments(self._library)
        rows = arguments.rows("x", x, ("tokens", "width"))
        scales = arguments.address("weight", weight, (x.shape[1],))
        offsets = arguments.address("bias", bias, (x.shape[1],))
        output = new_output(*x.shape)
        self._library.layer_norm(rows, *output.shape, scales, offsets, eps, output.data_ptr())
        return output

    def rotate_(self, x: Tensor, rotation: Rotation) -> None:
        check("x", x, ("tokens", "heads", "head_size"))
        num_tokens, num_heads, head_size = x.shape
        is_direct = has_contiguous_rows(x) and x.stride(0) >= num_heads * head_size
        rotated = x if is_direct else x.contiguous()
        arguments = Arguments(self._library)
        angles = arguments.rotation(rotation, num_tokens, head_size)
        self._library.rotate(native.Rows(rotated.data_ptr(), rotated.stride(0)), *x.shape, angles)
        if rotated is not x:
            x.copy_(rotated)

    def attention(self, queries: Tensor, keys: Tensor, values: Tensor, windows: Sequence[Window]) -> Tensor:
        arguments = Arguments(self._library)
        heads, *inputs = arguments.attention_inputs(queries, keys, values)
        arithmetic = "int8" if self.rounds_attention else "bfloat16" if self.is_approximate else "float32"
        heads.arithmetic = native.ARITHMETICS[arithmetic]
        num_queries, num_heads, head_size = queries.shape
        output = new_output(num_queries, num_heads * head_size)
        spans = arguments.windows(windows, num_queries, keys.shape[0])
        self._library.attention(heads, *inputs, *spans, output.data_ptr())
        return output

    def paged_attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, batch: PagedBatch, cache: Tensor
    ) -> Tensor:
        return self.masked_attention(queries, keys, values, batch, cache, _CAUSAL)

    def masked_attention(
        self,
        queries: Tensor,
        keys: Tensor | None,
        values: Tensor | None,
        batch: PagedBatch,
        cache: Tensor,
        rule: AttentionRule,
    ) -> Tensor:
        arguments = Arguments(self._library)
        query_rows, written = arguments.rows("queries", queries, ("tokens", "heads", "head_size")), [native.Rows()] * 2
        num_tokens, num_heads, head_size = queries.shape
        if keys is not None and values is not None:
            key_rows = arguments.rows("keys", keys, (num_tokens, "kv_heads", head_size))
            written, num_kv_heads = [key_rows, arguments.rows("values", values, tuple(keys.shape))], keys.shape[1]
        elif keys is None and values is None:
            check("cache", cache, (2, "pages", "kv_heads", "values"), native.FORMATS)
            num_kv_heads = cache.shape[2]
        else:
            raise ValueError("keys and values must both be given, or both be None")
        heads = describe_heads(num_heads, num_kv_heads, head_size)
        paged, pages = arguments.batch(batch, num_tokens), arguments.cache(cache, heads)
        output = new_output(num_tokens, num_heads * head_size)
        self._library.masked_attention(
            heads, query_rows, *written, paged, pages, describe_rule(rule, head_size), output.data_ptr()
        )
        return output

    def write_cache(self, keys: Tensor, values: Tensor, slots: Tensor, cache: Tensor) -> None:
        arguments = Arguments(self._library)
        key_rows = arguments.rows("keys", keys, ("tokens", "kv_heads", "head_size"))
        value_rows = arguments.rows("values", values, tuple(keys.shape))
        num_tokens, num_heads, head_size = keys.shape
        heads = describe_heads(num_heads, num_heads, head_size)
        places = native.PagedBatch(
            slots=arguments.address("slots", slots, (num_tokens,), torch.int32), num_tokens=num_tokens
        )
        self._library.write_cache(heads, key_rows, value_rows, places, arguments.cache(cache, heads))

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        arguments = Arguments(self._library)
        rows = arguments.rows("x", x, ("tokens", "width"))
        gates = arguments.rows("gate", gate, (x.shape[0], "width"))
        if gate.shape[1] not in (1, x.shape[1]):
            raise ValueError(f"gate must have a width of 1 or {x.shape[1]}, but has {gate.shape[1]}")
        output = new_output(*x.shape)
        self._library.sigmoid_gate(rows, *output.shape, gates, gate.shape[1], output.data_ptr())
        return output

    def gated_delta_rule(self, x: Tensor, gates: Tensor, rule: DeltaRule, batch: PagedBatch, states: Tensor) -> Tensor:
        arguments = Arguments(self._library)
        described, width = arguments.rule("rule", rule), rule.num_value_heads * rule.value_size
        rows = arguments.rows("x", x, ("tokens", rule.num_channels + width))
        num_tokens = x.shape[0]
        gate_rows = arguments.rows("gates", gates, (num_tokens, 2 * rule.num_value_heads))
        paged, slots = arguments.batch(batch, num_tokens), arguments.states(states, rule)
        output = new_output(num_tokens, width)
        self._library.gated_delta_rule(rows, gate_rows, described, paged, slots, output.data_ptr())
        return output

    def mix_experts(self, x: Tensor, scores: Tensor, experts: ExpertWeights) -> Tensor:
        if (known := self._experts.get(experts)) is None:
            if not are_stacked_alike(experts):
                return mixture.run(self, x, scores, experts)
            held = Arguments(self._library)
            hidden_size = experts.gate_up[0].num_inputs if experts.gate_up else 0
            known = self._experts[experts] = held.experts("experts", experts, hidden_size), held
        described, arguments = known[0], Arguments(self._library)
        rows = arguments.rows("x", x, ("tokens", described.gate_up[0].matrix.num_inputs))
        score_rows = arguments.rows("scores", scores, (x.shape[0], described.num_experts))
        output = new_output(*x.shape)
        self._library.mix_experts(rows, x.shape[0], score_rows, described, output.data_ptr())
        return output

    def fuse_blocks(self, blocks: Sequence[FusedBlock], head: FusedHead) -> FusedStep | None:
        return CpuDecoder(self._library, blocks, head) if all(map(is_fusable, blocks)) else None

    def release_threads(self) -> None:
        """End the calling thread's idle helpers, before another thread takes over the work. They return when needed.

        OpenMP keeps a team for each thread that has computed. Once all teams together outnumber the cores, it has
        helpers sleep between operations, and every operation then pays for waking them.
        """
        native.release_threads()


def _choose_instruction_set() -> str:
    available = native.available_instruction_sets()
    forced = os.environ.get("OMNIZOO_CPU_ISA")
    if forced and forced not in available:
        valid = ", ".join(available) or "none, since the native kernels were not built"
        raise ValueError(f"OMNIZOO_CPU_ISA is {forced!r}, but the instruction sets available here are: {valid}")
    if not available:
        raise RuntimeError("the native cpu kernels were not built; install a C++17 compiler, then reinstall omnizoo")
    return forced or available[0]
