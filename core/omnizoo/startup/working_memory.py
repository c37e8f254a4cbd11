"""What encoders and the decoder hold while they run, worked out from the layers that they are built of."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from omnizoo.engine_args import EngineArgs
from omnizoo.kernels import Matrix
from omnizoo.layers.weights import BlockSize
from omnizoo.model.backends import Precision
from omnizoo.model.loading.store import MetaWeights
from omnizoo.plugin import Family, Layout, Rows
from omnizoo.prompt.limits import WorstCase
from omnizoo.types import AudioSize, ImageSize, Kind, Size

SCORED_TOKENS_PER_STEP = 64
"""Prompt logprobs need a row of logits for every token, and a row is as long as the vocabulary."""
# Of a block's width: its input, the residual, the norm's output and the branch's, keys and values as attention packs
# them, and one that the encoder keeps beside its blocks.
_ROWS_IN_A_BLOCK = 7
_FLOAT_BYTES = 4
_PIXEL_BYTES = 9  # while a JPEG or a PNG is decoded
_RESIZED_COPIES = 3
_SPECTROGRAM_BYTES = 24 << 20  # of 30 s, in double precision
_MOST_LOADING_BYTES = 2 << 30  # what a video's decoded frames may take by default
_MOST_SCRATCH_BYTES = 32 << 20  # what a CPU's kernels keep between operations
_GRAPH_TOKENS, _GRAPH_ROWS = 1024, 512
_GRAPH_BYTES_PER_LOGIT = 6  # the head's output in 16 bits, and the place where graphs leave it


@dataclass(frozen=True, kw_only=True)
class MediaCost:
    """The memory that one kind of media takes, for a context of `length` tokens."""

    worst: WorstCase
    step_cost: int
    token_bytes: int
    """What the encoder holds for each token that it works on."""
    input_bytes: int
    """What a prepared piece holds for each."""
    keeps_scratch: bool
    """Not on a GPU, where cuBLAS's workspace is counted apart."""

    @classmethod
    def of(cls, worst: WorstCase, encoder: MetaWeights, step_cost: int, on: Precision, native: bool) -> "MediaCost":
        inputs = next((part.num_inputs for part in encoder.parts if isinstance(part, Matrix)), 0)
        return cls(
            worst=worst,
            step_cost=step_cost,
            token_bytes=(inputs + _encoder_values(encoder, native)) * on.activations.itemsize,
            input_bytes=inputs * _FLOAT_BYTES,
            keeps_scratch=on.device.type == "cpu",
        )

    def batch_cost(self, length: int) -> int:
        """The most tokens that are encoded at once. No piece has more rows than the context."""
        return max(self.step_cost, *(_piece_within(layout, length) for layout in self.worst.layouts.values()))

    def encoder_bytes(self, length: int) -> int:
        held = self.batch_cost(length) * self.token_bytes
        return held + min(held, _MOST_SCRATCH_BYTES) * self.keeps_scratch

    def preparing_bytes(self, size: Size, piece_costs: Sequence[int]) -> int:
        """What a family holds beside the decoded item as it cuts that up: resized copies, and the next pieces."""
        pieces = 2 * min(sum(piece_costs), self.step_cost + max(piece_costs, default=0)) * self.input_bytes
        if isinstance(size, ImageSize):
            # Pillow takes four bytes for three colours, and resizes one axis at a time.
            return pieces + _RESIZED_COPIES * 4 * sum(piece_costs) * self.input_bytes // (3 * _FLOAT_BYTES)
        return pieces + (_SPECTROGRAM_BYTES if isinstance(size, AudioSize) else 0)

    def costliest_bytes(self, length: int) -> int:
        """To decode and cut up the costliest item, from a file that is no larger than its family can use."""
        most = 0
        for dummy, layout in self.worst.layouts.items():
            size, rows = self.worst.sizes[dummy], length if self.worst.is_open_ended else min(layout.num_rows, length)
            if isinstance(size, ImageSize):
                loading = _PIXEL_BYTES * size.width * size.height
            elif isinstance(size, AudioSize):
                loading = 2 * _FLOAT_BYTES * size.num_samples
            else:  # frames shrink as they are decoded
                loading = 2 * sum(layout.piece_costs) * self.input_bytes // _FLOAT_BYTES
            share, preparing = rows / max(layout.num_rows, 1), self.preparing_bytes(size, layout.piece_costs)
            most = max(most, math.ceil(min(loading * share, _MOST_LOADING_BYTES) + preparing * min(share, 1)))
        return most


def longest_whole_span(family: Family, worst_cases: Mapping[Kind, WorstCase]) -> int:
    """Among the runs of rows that see ahead, in the costliest items."""
    parts = (
        part
        for modality in family.modalities
        if modality.kind in worst_cases
        for layout in worst_cases[modality.kind].layouts.values()
        for part in modality.replace(layout, 0)
    )
    return max((part.count for part in parts if isinstance(part, Rows) and part.sees_ahead), default=0)


def step_tokens(args: EngineArgs, whole_span: int) -> int:
    """The most in one step. The budget yields to a span that sees ahead, while the other sequences go on decoding."""
    return max(args.max_num_batched_tokens, whole_span + min(args.max_num_seqs, args.max_num_batched_tokens) - 1)


def logit_rows(args: EngineArgs) -> int:
    """The most in one step. Drafts take those that neither decoding nor prompt logprobs do."""
    return args.max_num_seqs + SCORED_TOKENS_PER_STEP


def logit_bytes(args: EngineArgs, vocab_size: int) -> int:
    """On each rank, in the largest step."""
    copies = 1 if args.tensor_parallel_size == 1 else 3  # a rank's own, everyone's as gathered, and those joined
    return copies * logit_rows(args) * vocab_size * _FLOAT_BYTES


def penalty_bytes(args: EngineArgs, vocab_size: int) -> int:
    """The sampler's table of the tokens that each sequence has seen."""
    return args.max_num_seqs * vocab_size * _FLOAT_BYTES


def graph_bytes(num_tokens: int, num_rows: int, token_bytes: int, vocab_size: int) -> int:
    """CUDA graphs keep the working memory of their largest step in a pool that nothing else can use."""
    logits = min(num_rows, _GRAPH_ROWS) * vocab_size
    return min(num_tokens, _GRAPH_TOKENS) * token_bytes + logits * _GRAPH_BYTES_PER_LOGIT


def _encoder_values(encoder: MetaWeights, native: bool) -> int:
    """For each token, the peak of the widest block, or of the products that follow the last one."""
    peak = width = 0
    products: list[Matrix] = []
    for part in encoder.parts:
        if isinstance(part, BlockSize):
            # Other back ends apply an activation in steps, each with a result of its own.
            copies = (3 if part.gated else 1) if native else (4 if part.gated else 3)
            peak, width, products = max(peak, _ROWS_IN_A_BLOCK * part.width + copies * part.mlp_width), part.width, []
        else:
            products.append(part)
    if not width:  # an encoder with blocks of its own making: assume the dearest kind
        return max(
            (_ROWS_IN_A_BLOCK * min(p.num_inputs, p.num_outputs) + 3 * p.num_outputs for p in products), default=0
        )
    # A projector whose input is several times the width has merged that many tokens into one.
    merged = max(products[0].num_inputs // width, 1) if products else 1
    for product in products:
        values = 2 * product.num_inputs + product.num_outputs * (3 if native else 5) // 2
        peak = max(peak, 2 * width + values // merged)
    return peak


def _piece_within(layout: Layout, length: int) -> int:
    cost, count = max(layout.piece_costs), len(layout.piece_costs)
    return min(cost, -(-cost * length * count // max(layout.num_rows, 1)))
