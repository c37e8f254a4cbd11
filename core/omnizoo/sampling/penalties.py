"""What a completion's own past does to its next token."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from omnizoo.sampling.completion import Completion


def penalties(completion: Completion) -> dict[int, float]:
    """What the presence and frequency penalties add to each token."""
    params = completion.params
    if not (params.presence_penalty or params.frequency_penalty):
        return {}
    counts = Counter(completion.token_ids)
    return {token: -params.presence_penalty - params.frequency_penalty * n for token, n in counts.items()}


def banned_tokens(completion: Completion) -> list[int]:
    """By `bad_words`, and the stop tokens while it may not end."""
    written = completion.token_ids
    banned = [word[-1] for word in completion.bad_words if len(word) == 1 or written[1 - len(word) :] == word[:-1]]
    return banned if completion.may_stop else [*banned, *completion.stop_ids]


def repeating_tokens(token_ids: Sequence[int], size: int) -> list[int]:
    """Those that would complete a run of `size` that has occurred before. None for a size of 0."""
    if size <= 1:
        return list(set(token_ids)) if size else []
    found, recent, end = set(), token_ids[1 - size :], size - 2
    with suppress(ValueError):  # raised once the latest token has no further occurrence
        while True:
            end = token_ids.index(recent[-1], end, -1) + 1
            if token_ids[end - len(recent) : end] == recent:
                found.add(token_ids[end])
    return list(found)
