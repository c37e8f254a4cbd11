"""Choosing a token from logits, and reporting log-probabilities, row by row on the CPU."""

import math
from collections import Counter
from contextlib import suppress

import torch
from torch import Tensor

from omnizoo.engine.sequence import Sequence
from omnizoo.outputs import Logprob, Logprobs
from omnizoo.sampling.detokenizer import TokenTexts
from omnizoo.sampling_params import SamplingParams
from omnizoo.types import EngineError, InputError

GREEDY_BELOW = 1e-5
_NUCLEUS_GUESS = 256
"""Sorting a vocabulary is slow, and top-p is nearly always met within this many tokens."""


class RowSampler:
    """One step's. `BatchSampler` gives the same answers on a GPU."""

    def __init__(self, logits: Tensor) -> None:
        self._logits = logits
        self._likeliest = likeliest_tokens(logits)

    def token(self, row: int, sequence: Sequence) -> int:
        return choose_token(self._logits[row], self._likeliest[row], sequence)

    def logprobs(self, row: int, token: int, count: int, texts: TokenTexts | None) -> Logprobs:
        """Of this token, and of the `count` likeliest."""
        logprobs = self._logits[row].log_softmax(0)
        values, tokens = logprobs.topk(len(logprobs) if count < 0 else min(count, len(logprobs)))
        own = float(logprobs[token]), int((logprobs > logprobs[token]).sum()) + 1
        return as_logprobs({token: own}, tokens.tolist(), values.tolist(), texts)


def broken_logits() -> Exception:
    return EngineError('The model\'s logits hold NaN or infinity. Check the weights, or try dtype="float32".')


def nothing_left() -> Exception:
    return InputError("The sampling options leave no token to choose. Loosen them.")


def nothing_continues() -> Exception:
    return InputError(
        "No token can continue the structured answer. Remove bad_words, stop_token_ids or no_repeat_ngram_size."
    )


def likeliest_tokens(logits: Tensor) -> list[int | None]:
    """For each row; None where it holds NaN or infinity."""
    rows = logits.numpy()  # NumPy's argmax is vectorised and PyTorch's is not. Both find a NaN first.
    tokens = rows.argmax(1).tolist()
    return [token if math.isfinite(rows.item(row, token)) else None for row, token in enumerate(tokens)]


def choose_token(logits: Tensor, likeliest: int | None, sequence: Sequence) -> int:
    """Randomness comes from the sequence alone, so its batch-mates cannot change the choice."""
    if likeliest is None:
        raise broken_logits()
    params = sequence.request.params
    if (adjusted := _adjusted(logits, sequence)) is not logits:
        logits, (likeliest,) = adjusted, likeliest_tokens(adjusted[None])
        if likeliest is None:
            raise nothing_left()
    if constraint := sequence.completion.constraint:
        allowed = torch.from_numpy(constraint.allowed(sequence.completion.stop_ids))
        logits = torch.where(allowed, logits, -math.inf)
        if (likeliest := likeliest_tokens(logits[None])[0]) is None:
            raise nothing_continues()
    if params.temperature < GREEDY_BELOW:
        return likeliest
    weights = (logits - logits[likeliest]).div_(params.temperature).exp_()  # the likeliest weighs 1
    weights, tokens = _truncated(weights, params)
    cumulative = weights.cumsum(0, dtype=torch.float64)
    index = torch.searchsorted(cumulative, cumulative[-1] * sequence.random.random(), right=True)
    return int(index if tokens is None else tokens[index])


def as_logprobs(
    ranked: dict[int, tuple[float, int]], best_tokens: list[int], values: list[float], texts: TokenTexts | None
) -> Logprobs:
    """`ranked` has the value and rank of the token that comes first."""
    ranked.update(zip(best_tokens, zip(values, range(1, len(values) + 1), strict=True), strict=True))
    return {t: Logprob(value, rank, *(() if texts is None else texts[t])) for t, (value, rank) in ranked.items()}


def banned_tokens(sequence: Sequence) -> list[int]:
    answer = sequence.completion
    banned = [
        word[-1]
        for word in sequence.request.banned_sequences
        if answer.token_ids[-len(word) + 1 :] == word[:-1] or len(word) == 1
    ]
    if len(answer.token_ids) < sequence.request.params.min_tokens:
        banned += answer.stop_ids
    if size := sequence.request.params.no_repeat_ngram_size:
        banned += _repeating(sequence.token_ids, size)
    return banned


def _repeating(token_ids: list[int], size: int) -> set[int]:
    """The tokens that would complete a run of `size` that has occurred before."""
    if size == 1:
        return set(token_ids)
    found, recent, end = set(), token_ids[1 - size :], size - 2
    with suppress(ValueError):  # raised once the latest token has no further occurrence
        while True:
            end = token_ids.index(recent[-1], end, -1) + 1
            if token_ids[end - len(recent) : end] == recent:
                found.add(token_ids[end])
    return found


def penalties(sequence: Sequence) -> dict[int, float]:
    """What the presence and frequency penalties add to each token."""
    params = sequence.request.params
    if not (params.presence_penalty or params.frequency_penalty):
        return {}
    counts = Counter(sequence.completion.token_ids)
    return {token: -params.presence_penalty - params.frequency_penalty * n for token, n in counts.items()}


def _adjusted(logits: Tensor, sequence: Sequence) -> Tensor:
    """With biases, penalties and bans. The same tensor where there are none."""
    params, banned, additions = sequence.request.params, banned_tokens(sequence), penalties(sequence)
    if not (banned or additions or params.logit_bias or params.allowed_token_ids or params.repetition_penalty != 1):
        return logits
    logits = logits.clone()
    if params.logit_bias:
        logits[list(params.logit_bias)] += logits.new_tensor(list(params.logit_bias.values()))
    if params.repetition_penalty != 1:
        seen = torch.tensor(list(set(sequence.token_ids)))
        values = logits[seen]
        logits[seen] = torch.where(values > 0, values / params.repetition_penalty, values * params.repetition_penalty)
    if additions:
        logits[list(additions)] += logits.new_tensor(list(additions.values()))
    if params.allowed_token_ids:
        allowed, logits = logits[params.allowed_token_ids], torch.full_like(logits, -math.inf)
        logits[params.allowed_token_ids] = allowed
    if banned:
        logits[banned] = -math.inf
    return logits


def _truncated(weights: Tensor, params: SamplingParams) -> tuple[Tensor, Tensor | None]:
    """The weights that min-p, top-k and top-p leave, and their tokens unless those are simply all."""
    if params.min_p:
        weights.masked_fill_(weights < params.min_p, 0)
    tokens = None
    if 0 < params.top_k < len(weights):
        weights, tokens = weights.topk(params.top_k)
    if params.top_p < 1:
        wanted = params.top_p * weights.sum(dtype=torch.float64)
        if tokens is None:
            best = weights.topk(min(_NUCLEUS_GUESS, len(weights)))
            weights, tokens = best if best.values.sum() >= wanted else weights.sort(descending=True)
        weights = weights[: int((weights.cumsum(0, dtype=torch.float64) < wanted).sum()) + 1]
    return weights, tokens
