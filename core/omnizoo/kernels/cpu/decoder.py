"""A whole decoder step as one native call. Each kind of block mirrors its header in `csrc`."""

from collections.abc import Iterator, Sequence
from ctypes import Structure, addressof, c_float, c_int64, c_void_p

import torch
from torch import Tensor

from omnizoo.kernels.cpu import native
from omnizoo.kernels.cpu.arguments import Arguments, activation_code, describe_heads, new_output
from omnizoo.kernels.fusing import FusedAttention, FusedBlock, FusedGatedMLP, FusedHead, Projection
from omnizoo.kernels.interface import Cache, PagedBatch, Rotation


class _Branch(Structure):
    _fields_ = (("norm", c_void_p), ("norm_eps", c_float), ("scale", c_float))


class _Attention(Structure):
    _fields_ = (
        ("branch", _Branch),
        ("qkv", native.Projection),
        ("output", native.Projection),
        ("heads", native.Heads),
        ("query_norm", c_void_p),
        ("key_norm", c_void_p),
        ("cache", native.KvCache),
    )


class _GatedMlp(Structure):
    _fields_ = (
        ("branch", _Branch),
        ("gate_up", native.Projection),
        ("down", native.Projection),
        ("activation", c_int64),
    )


_KINDS = (_Attention, _GatedMlp)


class CpuDecoder:
    def __init__(
        self, library: native.Library, blocks: Sequence[FusedBlock], head: FusedHead, is_approximate: bool
    ) -> None:
        self._library, self._blocks, self._head, self._is_approximate = library, blocks, head, is_approximate
        self._latest: _Description | None = None

    def __call__(
        self, embeddings: Tensor, rotation: Rotation, batch: PagedBatch, cache: Cache, output_rows: Tensor
    ) -> tuple[Tensor, Tensor]:
        if (described := self._latest) is None or described.cache is not cache:
            described = _Description(self._library, self._blocks, self._head, cache, self._is_approximate)
            self._latest = described
        hidden_size, vocab_size = self._head.output.matrix.num_inputs, self._head.output.matrix.num_outputs
        arguments = Arguments(self._library)
        inputs = arguments.rows("embeddings", embeddings, ("tokens", hidden_size))
        wanted = arguments.address("output_rows", output_rows, ("rows",), torch.int32)
        num_tokens, num_outputs = embeddings.shape[0], output_rows.shape[0]
        hidden_states, logits = new_output(num_outputs, hidden_size), new_output(num_outputs, vocab_size)
        self._library.decode(
            described.decoder,
            inputs,
            arguments.rotation(rotation, num_tokens, described.least_head_size),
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

    def __init__(
        self, library: native.Library, blocks: Sequence[FusedBlock], head: FusedHead, cache: Cache, is_approximate: bool
    ) -> None:
        head_sizes = [block.head_size for block in blocks if isinstance(block, FusedAttention)]
        if len(cache) != len(head_sizes):
            raise ValueError(f"cache must have {len(head_sizes)} layers, but has {len(cache)}")
        self.cache, self.least_head_size = cache, min(head_sizes, default=1 << 30)
        self._held, self._is_approximate = Arguments(library), is_approximate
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
        )

    def _block(self, name: str, block: FusedBlock, layers: Iterator[Tensor]) -> Structure:
        held, size = self._held, self._hidden_size
        branch = _Branch(held.address(f"{name}.norm", block.norm, (size,)), block.norm_eps, block.scale)
        if isinstance(block, FusedAttention):
            heads = describe_heads(block.num_heads, block.num_kv_heads, block.head_size, self._is_approximate)
            queries, keys = block.num_heads * block.head_size, block.num_kv_heads * block.head_size
            norms = [held.address(f"{name}.head_norms", norm, (block.head_size,)) for norm in block.head_norms or ()]
            qkv = self._projection(f"{name}.qkv", block.qkv, queries + 2 * keys, size)
            output = self._projection(f"{name}.output", block.output, size, queries)
            return _Attention(branch, qkv, output, heads, *norms or (None, None), held.cache(next(layers), heads))
        assert isinstance(block, FusedGatedMLP)
        width = block.down.matrix.num_inputs
        gate_up = self._projection(f"{name}.gate_up", block.gate_up, 2 * width, size)
        down = self._projection(f"{name}.down", block.down, size, width)
        return _GatedMlp(branch, gate_up, down, activation_code(block.activation))

    def _projection(self, name: str, projection: Projection, num_outputs: int, num_inputs: int) -> native.Projection:
        shape = [projection.matrix.num_outputs, projection.matrix.num_inputs]
        if shape != [num_outputs, num_inputs]:
            raise ValueError(f"{name} must have shape {[num_outputs, num_inputs]}, but has {shape}")
        return self._held.projection(name, projection.matrix, projection.bias)
