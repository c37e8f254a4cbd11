"""The sizes to which steps on a GPU are padded, each of which is captured as a CUDA graph."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from omnizoo.kernels import Kernels
from omnizoo.startup.config import EngineConfig, longest_draft
from omnizoo.startup.working_memory import logit_rows, step_tokens

_DECODING = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 32), *range(256, 513, 64))
# Beyond these the device takes longer over a step than the host does to launch it.
_TOKENS = (32, *range(64, 512, 64), *range(512, 1025, 128))
_ROWS = (16, 64, 256)


class GraphShape(NamedTuple):
    tokens: int
    rows: int
    """Sequences, and also rows of logits."""

    @property
    def only_decodes(self) -> bool:
        return self.tokens == self.rows


def graph_shapes(config: EngineConfig, kernels: Kernels) -> list[GraphShape]:
    """In rising order. Only the Triton back end runs a step without reading values back."""
    args = config.args
    if args.enforce_eager or args.tensor_parallel_size > 1 or (kernels.name, kernels.device.type) != ("triton", "cuda"):
        return []
    sequences = min(args.max_num_seqs, args.max_num_batched_tokens)
    shapes = [GraphShape(size, size) for size in _enough(_DECODING, sequences)]
    if config.blueprint.architecture.pads_prompts:
        all_rows = _enough(_ROWS, logit_rows(args) if longest_draft(config, kernels) else sequences)
        all_tokens = _enough(_TOKENS, step_tokens(args, config.sizing.planned_span))
        shapes += [GraphShape(tokens, rows) for rows in all_rows for tokens in all_tokens if tokens > rows]
    return sorted(shapes)


def _enough(sizes: Sequence[int], most: int) -> Sequence[int]:
    return sizes[: bisect_left(sizes, most) + 1]
