"""A whole decoder step as one native call. Each kind of block mirrors its header in `csrc`."""

from collections.abc import Iterator, Sequence
from ctypes import POINTER, Structure, addressof, c_bool, c_float, c_int64, c_void_p, pointer

import torch
from torch import Tensor

from omnizoo.kernels.cpu import native
from omnizoo.kernels.cpu.arguments import (
    Arguments,
    activation_code,
    are_stacked_alike,
    check_matrix,
    describe_heads,
    describe_rule,
    new_output,
    part_sizes,
)
from omnizoo.kernels.fusing import (
    FusedAttention,
    FusedBlock,
    FusedCrossAttention,
    FusedDeltaNet,
    FusedExperts,
    FusedGatedMLP,
    FusedHead,
    FusedPlainMLP,
    Projection,
)
from omnizoo.kernels.interface import Cache, PagedBatch, Rotation


class _Branch(Structure):
    _fields_ = (
        ("norm", c_void_p),
        ("norm_eps", c_float),
        ("scale", c_float),
        ("post_norm", c_void_p),
        ("norm_bias", c_void_p),
    )


class _Attention(Structure):
    _fields_ = (
        ("branch", _Branch),
        ("qkv", native.Projection),
        ("output", native.Projection),
        ("heads", native.Heads),
        ("query_norm", c_void_p),
        ("key_norm", c_void_p),
        ("cache", native.KvCache),
        ("has_output_gate", c_bool),
        ("rule", native.AttentionRule),
        ("rotation", c_int64),
    )


class _GatedMlp(Structure):
    _fields_ = (
        ("branch", _Branch),
        ("gate_up", native.Projection),
        ("down", native.Projection),
        ("activation", c_int64),
    )


class _DeltaNet(Structure):
    _fields_ = (
        ("branch", _Branch),
        ("inputs", native.Projection),
        ("gates", native.Projection),
        ("output", native.Projection),
        ("rule", native.DeltaRule),
        ("states", native.StateSlots),
    )


class _SharedExpert(Structure):
    _fields_ = (("gate_up", native.Projection), ("down", native.Projection), ("gate", native.Projection))


class _Experts(Structure):
    _fields_ = (
        ("branch", _Branch),
        ("router", native.Projection),
        ("experts", native.Experts),
        ("shared", POINTER(_SharedExpert)),
    )


class _PlainMlp(Structure):
    _fields_ = (("branch", _Branch), ("up", native.Projection), ("down", native.Projection), ("activation", c_int64))


class _CrossAttention(Structure):
    _fields_ = (
        ("branch", _Branch),
        ("query", native.Projection),
        ("output", native.Projection),
        ("heads", native.Heads),
        ("cache", native.KvCache),
        ("rule", native.AttentionRule),
    )


_KINDS = (_Attention, _GatedMlp, _DeltaNet, _Experts, _PlainMlp, _CrossAttention)


def is_fusable(block: FusedBlock) -> bool:
    if isinstance(block, FusedExperts):
        return are_stacked_alike(block.experts)
    if isinstance(block, FusedGatedMLP | FusedPlainMLP):
        last = block.down
    else:
        assert isinstance(block, FusedAttention | FusedCrossAttention | FusedDeltaNet)
        last = block.output
    # Before a post norm, results replace their inputs, which a second part would still need.
    return block.post_norm is None or len(part_sizes(last.matrix)) == 1


class CpuDecoder:
    def __init__(self, library: native.Library, blocks: Sequence[FusedBlock], head: FusedHead) -> None:
        self._library, self._blocks, self._head = library, blocks, head
        self._latest: _Description | None = None

    def __call__(
        self, embeddings: Tensor, rotations: Sequence[Rotation], batch: PagedBatch, cache: Cache, output_rows: Tensor
    ) -> tuple[Tensor, Tensor]:
        if (described := self._latest) is None or described.cache is not cache:
            described = _Description(self._library, self._blocks, self._head, cache)
            self._latest = described
        hidden_size, vocab_size = self._head.output.matrix.num_inputs, self._head.output.matrix.num_outputs
        arguments = Arguments(self._library)
        inputs = arguments.rows("embeddings", embeddings, ("tokens", hidden_size))
        wanted = arguments.address("output_rows", output_rows, ("rows",), torch.int32)
        num_tokens, num_outputs = embeddings.shape[0], output_rows.shape[0]
        hidden_states, logits = new_output(num_outputs, hidden_size), new_output(num_outputs, vocab_size)
        angles = (native.Rotation * len(rotations))()
        for index, head_size in described.least_head_sizes.items():
            if not 0 <= index < len(rotations):
                raise ValueError(f"a block takes rotations[{index}], but {len(rotations)} are given")
            angles[index] = arguments.rotation(rotations[index], num_tokens, head_size)
        self._library.decode(
            described.decoder,
            inputs,
            angles,
            arguments.batch(batch, num_tokens),
            native.DecoderOutputs(
                wanted,
                num_outputs,
                native.Rows(hidden_states.data_ptr(), hidden_size),
                native.Rows(logits.data_ptr(), vocab_size),
            ),
        )
        return hidden_states, logits


class _Description:
    """The blocks with one cache, checked once for all the steps that use it."""

    def __init__(self, library: native.Library, blocks: Sequence[FusedBlock], head: FusedHead, cache: Cache) -> None:
        num_layers = sum(isinstance(block, FusedAttention | FusedCrossAttention | FusedDeltaNet) for block in blocks)
        if len(cache) != num_layers:
            raise ValueError(f"cache must have {num_layers} layers, but has {len(cache)}")
        self.cache = cache
        self.least_head_sizes: dict[int, int] = {}
        """For each rotation that is taken."""
        self._held = Arguments(library)
        self._hidden_size = size = head.output.matrix.num_inputs
        layers = iter(cache)
        self._blocks = [self._block(f"blocks[{index}]", block, layers) for index, block in enumerate(blocks)]
        listed = [native.Block(_KINDS.index(type(block)), addressof(block)) for block in self._blocks]
        self.decoder = native.Decoder(
            blocks=(native.Block * len(listed))(*listed),
            num_blocks=len(listed),
            final_norm=self._held.address("head.norm", head.norm, (size,)),
            norm_eps=head.norm_eps,
            head=self._held.projection("head", head.output.matrix, head.output.bias),
            max_columns=self._held.max_columns,
        )
        if head.norm_bias is not None:
            self.decoder.final_norm_bias = self._held.address("head.norm_bias", head.norm_bias, (size,))

    def _block(self, name: str, block: FusedBlock, layers: Iterator[Tensor]) -> Structure:
        shape = (self._hidden_size,)
        branch = _Branch(self._held.address(f"{name}.norm", block.norm, shape), block.norm_eps, block.scale)
        if block.post_norm is not None:
            branch.post_norm = self._held.address(f"{name}.post_norm", block.post_norm, shape)
        if block.norm_bias is not None:
            branch.norm_bias = self._held.address(f"{name}.norm_bias", block.norm_bias, shape)
        if isinstance(block, FusedAttention):
            return self._attention(name, block, branch, next(layers))
        if isinstance(block, FusedCrossAttention):
            return self._cross_attention(name, block, branch, next(layers))
        if isinstance(block, FusedPlainMLP):
            return self._plain_mlp(name, block, branch)
        if isinstance(block, FusedDeltaNet):
            return self._delta_net(name, block, branch, next(layers))
        if isinstance(block, FusedExperts):
            return self._experts(name, block, branch)
        assert isinstance(block, FusedGatedMLP)
        return _GatedMlp(branch, *self._mlp(name, block.gate_up, block.down), activation_code(block.activation))

    def _attention(self, name: str, block: FusedAttention, branch: _Branch, cache: Tensor) -> _Attention:
        held, size = self._held, self._hidden_size
        if block.rule.crosses:
            raise ValueError(f"{name} writes keys and values, so its rule cannot cross")
        heads = describe_heads(block.num_heads, block.num_kv_heads, block.head_size)
        queries, keys = block.num_heads * block.head_size, block.num_kv_heads * block.head_size
        norms = [held.address(f"{name}.head_norms", norm, (block.head_size,)) for norm in block.head_norms or ()]
        qkv = self._projection(f"{name}.qkv", block.qkv, queries * (1 + block.output_gate) + 2 * keys, size)
        output = self._projection(f"{name}.output", block.output, size, queries)
        least = self.least_head_sizes.get(block.rotation, block.head_size)
        self.least_head_sizes[block.rotation] = min(least, block.head_size)
        return _Attention(
            branch,
            qkv,
            output,
            heads,
            *norms,
            cache=held.cache(cache, heads),
            has_output_gate=block.output_gate,
            rule=describe_rule(block.rule, block.head_size),
            rotation=block.rotation,
        )

    def _cross_attention(
        self, name: str, block: FusedCrossAttention, branch: _Branch, cache: Tensor
    ) -> _CrossAttention:
        heads = describe_heads(block.num_heads, block.num_kv_heads, block.head_size)
        size, width = self._hidden_size, block.num_heads * block.head_size
        return _CrossAttention(
            branch=branch,
            query=self._projection(f"{name}.query", block.query, width, size),
            output=self._projection(f"{name}.output", block.output, size, width),
            heads=heads,
            cache=self._held.cache(cache, heads),
            rule=describe_rule(block.rule, block.head_size),
        )

    def _plain_mlp(self, name: str, block: FusedPlainMLP, branch: _Branch) -> _PlainMlp:
        size, width = self._hidden_size, block.down.matrix.num_inputs
        up = self._projection(f"{name}.up", block.up, width, size)
        down = self._projection(f"{name}.down", block.down, size, width)
        return _PlainMlp(branch, up, down, activation_code(block.activation))

    def _delta_net(self, name: str, block: FusedDeltaNet, branch: _Branch, states: Tensor) -> _DeltaNet:
        rule, size = block.rule, self._hidden_size
        width = rule.num_value_heads * rule.value_size
        return _DeltaNet(
            branch=branch,
            rule=self._held.rule(f"{name}.rule", rule),
            inputs=self._projection(f"{name}.inputs", block.inputs, rule.num_channels + width, size),
            gates=self._projection(f"{name}.gates", block.gates, 2 * rule.num_value_heads, size),
            output=self._projection(f"{name}.output", block.output, size, width),
            states=self._held.states(states, rule),
        )

    def _experts(self, name: str, block: FusedExperts, branch: _Branch) -> _Experts:
        size = self._hidden_size
        experts = self._held.experts(f"{name}.experts", block.experts, size)
        router = self._projection(f"{name}.router", block.router, experts.num_experts, size)
        if (shared := block.shared) is None:
            return _Experts(branch, router, experts)
        gate = self._projection(f"{name}.shared.gate", shared.gate, 1, size)
        mlp = self._mlp(f"{name}.shared", shared.gate_up, shared.down)
        return _Experts(branch, router, experts, pointer(_SharedExpert(*mlp, gate)))

    def _mlp(self, name: str, gate_up: Projection, down: Projection) -> tuple[native.Projection, native.Projection]:
        size, width = self._hidden_size, down.matrix.num_inputs
        return (
            self._projection(f"{name}.gate_up", gate_up, 2 * width, size),
            self._projection(f"{name}.down", down, size, width),
        )

    def _projection(self, name: str, projection: Projection, num_outputs: int, num_inputs: int) -> native.Projection:
        check_matrix(name, projection.matrix, num_outputs, num_inputs)
        return self._held.projection(name, projection.matrix, projection.bias)
