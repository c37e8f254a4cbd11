"""The word error rate, as LibriSpeech's labels suggest it: without case, and without punctuation but apostrophes."""

import re
from collections.abc import Sequence


def words_of(text: str) -> list[str]:
    return re.findall(r"[\w']+", text.lower())


def edit_distance(wanted: Sequence[str], got: Sequence[str]) -> int:
    row = list(range(len(got) + 1))
    for count, word in enumerate(wanted, 1):
        above, row = row, [count]
        for index, other in enumerate(got):
            row.append(min(above[index] + (word != other), above[index + 1] + 1, row[index] + 1))
    return row[-1]


def word_error_rate(labels: Sequence[str], texts: Sequence[str]) -> float:
    """Words that were replaced, left out or added, for each word of the labels."""
    pairs = [(words_of(label), words_of(text)) for label, text in zip(labels, texts, strict=True)]
    return sum(edit_distance(*pair) for pair in pairs) / sum(len(wanted) for wanted, _ in pairs)
