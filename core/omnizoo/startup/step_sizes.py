"""How much a step takes on, where the user has not said. The least suits a CPU, and a GPU idles unless it gets more."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from omnizoo.engine_args import EngineArgs, Unset


class StepSize(NamedTuple):
    sequences: int
    tokens: int
    encoder_cost: int
    """On each rank."""
    feature_rows: int = 0
    """The least that the encoder cache holds. A request is admitted only once its items have room there."""


# By the least memory of the card in GiB, which stands in for its speed.
_BY_CARD = {
    64: StepSize(1024, 8192, 16384),
    32: StepSize(512, 4096, 8192),
    14: StepSize(256, 2048, 8192),
    10: StepSize(128, 1024, 4096),
}
_STEPS_OF_FEATURES = 4  # being prepared, being encoded, waiting their turn, and in the decoder
_COST_OF_A_ROW = 4  # most encoders merge so many patches into a token


def least_step(args: EngineArgs, device: torch.device) -> StepSize:
    return StepSize(args.max_num_seqs, args.max_num_batched_tokens, 1024 if device.type == "cpu" else 4096)


def larger_steps(args: EngineArgs, device: torch.device, length: int, most_sequences: int) -> Iterator[StepSize]:
    """Those that suit the card, the largest first. Sequences have up to `length` tokens, and only so many can run."""
    if device.type == "cpu":
        return
    is_here = (device.index or 0) < torch.cuda.device_count()  # or else its plan is only inspected
    card_bytes, least = torch.cuda.mem_get_info(device)[1] if is_here else args.memory, least_step(args, device)
    for step in (step for size, step in _BY_CARD.items() if size << 30 <= float(card_bytes or 0)):
        most_tokens = step.tokens if isinstance(least.tokens, Unset) else least.tokens
        sequences = _raised(least.sequences, min(step.sequences, most_tokens, most_sequences))
        tokens = _raised(least.tokens, min(step.tokens, sequences * length))
        encoder_cost = max(min(step.encoder_cost, _COST_OF_A_ROW * tokens), least.encoder_cost)
        yield StepSize(sequences, tokens, encoder_cost, _STEPS_OF_FEATURES * min(tokens, step.tokens))


def items_at_once(device: torch.device) -> int:
    """A GPU leaves the host's cores free: while it encodes as many items as there are cores, they prepare the next."""
    return 6 if device.type == "cpu" else min(max(2 * torch.get_num_threads(), 16), 64)


def _raised(value: int, to: int) -> int:
    return max(value, to) if isinstance(value, Unset) else value
