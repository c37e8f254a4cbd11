"""How sure the model was of an answer: the lowest probability among the tokens of each value."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator

from omnizoo.outputs import CompletionOutput

WHOLE = None
"""Stands for the whole answer, among its fields' names."""
_JSON_PIECE = re.compile(rb'(?P<string>"(?:[^"\\]|\\.)*")(?P<colon>\s*:)?|\[\s*\]|\{\s*\}|[^\s,"{}\[\]]+|[{}\[\]]')


def lowest_probabilities(answer: CompletionOutput, is_json: bool) -> dict[str | None, float]:
    """Of the whole answer, and of each field of a JSON object. Keys and punctuation are the grammar's, so left out."""
    steps = [step[token] for token, step in zip(answer.token_ids, answer.logprobs or (), strict=True)]
    written = b"".join(step.token_bytes or b"" for step in steps)
    by_byte = [step.logprob for step in steps for _ in step.token_bytes or b""]
    text = answer.text.strip().encode()
    start = written.rfind(text)  # after the thoughts, and before the stop token
    if start < 0 or not text:  # a token within it is not shown, or the model stopped at once
        return {WHOLE: _probability(min(step.logprob for step in steps[answer.num_reasoning_tokens :]))}
    lowest: dict[str | None, float] = defaultdict(float)
    for field, begin, end in _values(text) if is_json else [(WHOLE, 0, len(text))]:
        for name in (field, WHOLE):
            lowest[name] = min(lowest[name], *by_byte[start + begin : start + end])
    return {name: _probability(logprob) for name, logprob in lowest.items()}


def _values(text: bytes) -> Iterator[tuple[str | None, int, int]]:
    """The span of each string, number or other leaf, with the outermost field that holds it."""
    field, depth = WHOLE, 0
    for piece in _JSON_PIECE.finditer(text):
        if piece[0] in (b"{", b"[", b"}", b"]"):
            depth += 1 if piece[0] in b"{[" else -1
        elif piece["colon"]:
            field = json.loads(piece["string"]) if depth == 1 else field
        else:
            quotes = len(piece["string"] or b"") > 2  # an empty string has nothing else to be judged by
            yield field, piece.start() + quotes, piece.end() - quotes


def _probability(logprob: float) -> float:
    return float(f"{math.exp(logprob):.4g}")
