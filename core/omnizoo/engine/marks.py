"""Where another prompt may part from a sequence, so that what it takes to go on from there is worth keeping."""

from collections.abc import Collection

from omnizoo.engine.sequence import Sequence
from omnizoo.kernels import PAGE_SIZE

_QUESTION_TOKENS = 128


def find_marks(sequence: Sequence, message_ends: Collection[int], is_growing: bool) -> list[int]:
    """After an item, after a message and before the answer: in order, and each where its page starts."""
    tokens, start, length = sequence.token_ids, sequence.num_computed, sequence.prompt_length
    ends = [index + 1 for index in range(start, length) if tokens[index] in message_ends]
    if is_growing and ends:  # the last message goes on, and its last token may change then
        ends.append(ends[-1] - 2)
    ends += {span.item: span.stop for span in sequence.spans_within(start, length)}.values()
    if length - max((end for end in ends if end < length - _QUESTION_TOKENS), default=start) > 2 * _QUESTION_TOKENS:
        ends.append(length - _QUESTION_TOKENS)  # a long text, and perhaps a question about it in the same message
    return sorted(mark for mark in {page_start(end) for end in (*ends, length - 1)} if mark > start)


def page_start(position: int) -> int:
    return position - position % PAGE_SIZE
