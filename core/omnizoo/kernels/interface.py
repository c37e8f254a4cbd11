"""What a kernel back end implements. Kernels know nothing of models.

Activations have the back end's `dtype` and lie on its `device`. Their last axis is contiguous; the others may be
strided, as slices of a fused projection are. No operation changes an argument unless it says so.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor

from omnizoo.kernels import delta_rule, masking, mixture
from omnizoo.kernels.prequantized import QuantizedWeight

if TYPE_CHECKING:
    from omnizoo.kernels.fusing import DecoderWeights, FusedBlock, FusedHead

Cache: TypeAlias = Tensor | Sequence[Tensor]
"""For each block with a state, a layer from `allocate_cache` or its slots. Layers that are all alike are one tensor."""
Activation = Literal["gelu", "gelu_tanh", "quick_gelu", "relu", "silu"]
Quantization = Literal["int8", "int4"]
RotaryStyle = Literal["neox", "interleaved"]

PAGE_SIZE = 16
"""Tokens in one page of the KV cache."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Matrix:
    """A weight matrix, laid out as the back end that packed it likes."""

    data: Tensor
    num_outputs: int
    num_inputs: int
    quantization: Quantization | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class Rotation:
    """Each token's rotary angles: float32 `[tokens, pairs]`. The first `2 * pairs` channels of a head rotate.

    Pair j is channels (j, j + pairs) in the neox style and (2j, 2j + 1) in the interleaved one.
    """

    cos: Tensor
    sin: Tensor
    style: RotaryStyle = "neox"


class Window(NamedTuple):
    """A range of queries, and the range of keys that they all see."""

    query_start: int
    query_stop: int
    key_start: int
    key_stop: int


@dataclass(frozen=True, kw_only=True, eq=False)
class PagedBatch:
    """Where a step's tokens lie in their sequences and in the KV cache. All tensors are contiguous int32."""

    query_starts: Tensor
    """`[sequences + 1]`: sequence s feeds rows `query_starts[s]:query_starts[s + 1]`, its newest, one or more."""
    lengths: Tensor
    """`[sequences]`: cached tokens plus those being fed."""
    page_table: Tensor
    """`[sequences, pages]`: token i of sequence s lies in page `page_table[s, i // PAGE_SIZE]`."""
    slots: Tensor
    """`[tokens]`: `page * PAGE_SIZE + offset` of each token being fed."""
    state_sources: Tensor | None = None
    """`[sequences]`: the slot with each one's recurrent state before this step, or -1 for zeros."""
    state_targets: Tensor | None = None
    """`[tokens]`: the slot for the state after each token, or -1. None is a source, so a step can be run again."""
    horizons: Tensor | None = None
    """`[tokens]`: the end of what each one sees by a rule that sees ahead, from just past itself to its length."""
    window_page_table: Tensor | None = None
    window_slots: Tensor | None = None
    """In place of `page_table` and `slots` by a rule with a window, unless None. Pages out of sight are given as 0."""
    cross_page_table: Tensor | None = None
    cross_lengths: Tensor | None = None
    """In place of `page_table` and `lengths` by a rule that crosses: where the rows of each sequence's item lie."""

    def under(self, rule: "AttentionRule") -> "PagedBatch":
        """As a layer with this rule reads it: with that layer's pages, and horizons only if it sees ahead."""
        if rule.crosses:
            if self.cross_page_table is None or self.cross_lengths is None:
                raise ValueError("a rule that crosses needs cross_page_table and cross_lengths")
            return replace(self, page_table=self.cross_page_table, lengths=self.cross_lengths, horizons=None)
        batch = self if rule.sees_ahead or self.horizons is None else replace(self, horizons=None)
        if rule.window is None or self.window_page_table is None or self.window_slots is None:
            return batch
        return replace(batch, page_table=self.window_page_table, slots=self.window_slots)


@dataclass(frozen=True, kw_only=True)
class AttentionRule:
    """Which keys a query sees, and how they are scored. The default is plain causal attention."""

    scale: float | None = None
    """Of the scores. None: `head_size ** -0.5`."""
    soft_cap: float | None = None
    """A scaled score s becomes `cap * tanh(s / cap)`."""
    window: int | None = None
    """Token i sees token j only if `i - j < window`."""
    sees_ahead: bool = False
    """A token also sees the later ones up to its horizon, whatever the window."""
    crosses: bool = False
    """Every query sees all of its sequence's `cross_lengths` keys, and brings none. No window or horizon applies."""

    def __post_init__(self) -> None:
        if self.crosses and (self.window is not None or self.sees_ahead):
            raise ValueError("a rule that crosses sees every key, so it takes neither window nor sees_ahead")

    def scale_for(self, head_size: int) -> float:
        return head_size**-0.5 if self.scale is None else self.scale


@dataclass(frozen=True, kw_only=True, eq=False)
class DeltaRule:
    """A gated delta net between its projections. Its tensors are contiguous float32.

    Consecutive value heads share a key head. Its `channels` are all queries, then all keys, then all values.
    """

    num_key_heads: int
    num_value_heads: int
    key_size: int
    value_size: int
    convolution: Tensor
    """`[taps, channels]`. The last tap is for the token itself."""
    decay_rates: Tensor
    decay_biases: Tensor
    """`[value heads]`: the state is multiplied by `exp(-rate * softplus(input + bias))`."""
    norm: Tensor
    """`[value_size]`: of the RMS norm that each head's output passes."""
    norm_eps: float

    @property
    def num_channels(self) -> int:
        return 2 * self.num_key_heads * self.key_size + self.num_value_heads * self.value_size

    @property
    def state_size(self) -> int:
        """The values in a slot: each head's matrix, and the inputs that the convolution still needs."""
        matrices = self.num_value_heads * self.key_size * self.value_size
        return matrices + (len(self.convolution) - 1) * self.num_channels


@dataclass(frozen=True, kw_only=True, eq=False)
class ExpertWeights:
    """Gated MLPs of one shape, without biases, of which each token takes a few. Those from `pack` share a format."""

    gate_up: Sequence[Matrix]
    """Rows: the gate, then the values that it gates."""
    down: Sequence[Matrix]
    activation: Activation
    num_taken: int
    renormalizes: bool
    """Whether the shares of those taken are scaled to sum to 1."""
    scales: Tensor | None = None
    """Float32 `[experts]`: multiplies each one's share, after that."""


class FusedStep(Protocol):
    def __call__(
        self, embeddings: Tensor, rotations: Sequence[Rotation], batch: PagedBatch, cache: Cache, output_rows: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Run all blocks on `[tokens, hidden]`, writing their states into `cache`.

        For the rows listed in `output_rows` (int32, perhaps none), return the final norm's output and the head's.
        """


class FusedDecoder(Protocol):
    def __call__(
        self, embeddings: Tensor, rotation: Rotation, batch: PagedBatch, cache: Cache, output_rows: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The same for layers that are all alike, and so take one rotation."""


class Kernels(ABC):
    """A back end. Attention is scaled by `head_size ** -0.5` unless a rule says otherwise. Any head size must work."""

    name: str
    device: torch.device
    dtype: torch.dtype
    fusable: Mapping[str, Collection[str]] = MappingProxyType({})
    """The kinds of block that `fuse_blocks` takes, and the "head", each with the optional fields that it applies."""
    _knows_all_matrices: bool = False
    """Whether `linear` takes more than `pack` makes, such as a `RefinedMatrix`. If not, all rows round alike."""
    _choose_tokens: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None
    """Sampling as one call that waits for nothing, from contiguous float32 logits, settings and penalties.

    A float64 row of settings has: place in the logits, draw, slot in the penalties or -1, repetition_penalty,
    temperature or 0, min_p, top_k, top_p. The penalties are infinite for tokens that were not seen, and are applied in
    place. Returns int64 `[2, rows]`: the tokens, and 1 or 2 if no finite logit leads before or after the penalties.
    """

    @abstractmethod
    def pack(self, weight: Tensor, quantization: Quantization | None = None) -> Matrix:
        """Prepare `[outputs, inputs]` weights, given on the CPU in float32, float16 or bfloat16, keeping that type.

        With `quantization` they are rounded instead, as is the input of each product: see `quantization.py`.
        """

    def pack_quantized(self, parts: Sequence[QuantizedWeight | Tensor]) -> Matrix:
        """One matrix of a checkpoint's quantised weights, and perhaps plain ones, stacked by rows. Given on the CPU.

        The parts may differ in scheme. Their levels are never rounded again. By default they are widened to `dtype`.
        """
        slabs = (slab for part in parts for slab in ([part] if isinstance(part, Tensor) else part.slabs()))
        return self.pack(torch.cat([(s if isinstance(s, Tensor) else s.dequantize()).to(self.dtype) for s in slabs]))

    @abstractmethod
    def gather(self, matrix: Matrix, rows: Tensor) -> Tensor:
        """The given rows (int64) of a matrix, so that a tied embedding needs no second copy."""

    @abstractmethod
    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        bias: Tensor | None = None,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """`activation(x @ matrix.T + bias) + residual`, for x of `[tokens, inputs]`."""

    @abstractmethod
    def activation(self, x: Tensor, activation: Activation) -> Tensor:
        """The activation of each value of `[tokens, width]`."""

    @abstractmethod
    def gated_activation(self, x: Tensor, activation: Activation) -> Tensor:
        """`activation(first half) * second half` of each row of `[tokens, 2 * width]`."""

    @abstractmethod
    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Normalise each row of `[tokens, width]` by its root mean square."""

    @abstractmethod
    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        """Normalise each row of `[tokens, width]` by its mean and variance."""

    @abstractmethod
    def rotate_(self, x: Tensor, rotation: Rotation) -> None:
        """Apply rotary positions to `[tokens, heads, head_size]`, in place."""

    @abstractmethod
    def attention(self, queries: Tensor, keys: Tensor, values: Tensor, windows: Sequence[Window]) -> Tensor:
        """Unmasked attention inside each window, without building a window's whole score matrix.

        Inputs are `[tokens, heads, head_size]`; queries and keys may differ in number. Every query lies in exactly
        one window, while ranges of keys may overlap. Returns `[queries, heads * head_size]`.
        """

    @abstractmethod
    def paged_attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, batch: PagedBatch, cache: Tensor
    ) -> Tensor:
        """Write the new keys and values into `cache`, one layer of `allocate_cache`'s, then attend causally.

        Queries are `[tokens, heads, head_size]`, keys and values `[tokens, kv_heads, head_size]`; consecutive query
        heads share a KV head. Returns `[tokens, heads * head_size]`.
        """

    def masked_attention(
        self,
        queries: Tensor,
        keys: Tensor | None,
        values: Tensor | None,
        batch: PagedBatch,
        cache: Tensor,
        rule: AttentionRule,
    ) -> Tensor:
        """`paged_attention` by a rule. Without keys and values it reads those that an earlier layer wrote there.

        A layer of the cache is used by one of the two operations, never by both, so each may have its own order.
        Pages that none of a sequence's new tokens sees may hold NaN, and are not read.
        """
        return masking.run(queries, keys, values, batch.under(rule), cache, rule)

    def write_cache(self, keys: Tensor, values: Tensor, slots: Tensor, cache: Tensor) -> None:
        """Write `[tokens, kv_heads, head_size]` to int32 `slots`, in the order that `masked_attention` reads."""
        masking.write(keys, values, slots, cache)

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        """`x * sigmoid(gate)`, for x of `[tokens, width]` and a gate of that shape or of `[tokens, 1]`."""
        return x * torch.sigmoid(gate)

    def gated_delta_rule(self, x: Tensor, gates: Tensor, rule: DeltaRule, batch: PagedBatch, states: Tensor) -> Tensor:
        """Run each sequence on from its source in `states`, and write the batch's targets there.

        A row of x is the rule's channels and then the output's gate. One of `gates` is each value head's input for
        its strength of writing and then each one's for its decay. `states` is float32 `[slots, state_size]`, not
        cleared, and a slot's inner order is the back end's own. Returns `[tokens, value heads * value_size]`.
        """
        return delta_rule.run(x, gates, rule, batch, states)

    def mix_experts(self, x: Tensor, scores: Tensor, experts: ExpertWeights) -> Tensor:
        """For each row, the sum of the experts with its highest `scores`, weighted by the softmax of all scores.

        Of equal scores the first is taken. An expert that no row takes is not read. Every field of `experts` applies.
        """
        return mixture.run(self, x, scores, experts)

    def allocate_cache(
        self, num_layers: int, num_pages: int, num_kv_heads: int, head_size: int, dtype: torch.dtype
    ) -> Tensor:
        """Keys and values of all layers, in float32, float16 or bfloat16. A page's inner order is the back end's own.

        The memory is not cleared, so that unused pages cost nothing; slots past a sequence's end may hold NaN.
        """
        shape = (num_layers, 2, num_pages, num_kv_heads, PAGE_SIZE * head_size)
        return torch.empty(shape, dtype=dtype, device=self.device)

    def fuse_blocks(self, blocks: Sequence["FusedBlock"], head: "FusedHead") -> FusedStep | None:
        """A whole step as one call, or None to have the core run it operation by operation."""
        return None

    def fuse_decoder(self, weights: "DecoderWeights") -> FusedDecoder | None:
        """The same for a back end without `fusable`, which is offered only dense layers that are all alike."""
        return None

    def release_threads(self) -> None:
        """The calling thread is done computing for now, and another takes over."""
        return
