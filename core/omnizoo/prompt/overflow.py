"""Refusing text that is far too long without tokenising all of it."""

from collections.abc import Iterator, Mapping
from typing import Any

from omnizoo.prompt.inputs import PromptInput
from omnizoo.prompt.tokenizer import PromptTokenizer, without_marks
from omnizoo.types import InputError

_SLICE_CHARACTERS = 1 << 15
_MOST_TOKENS_COUNTED = 1 << 19
"""Counting is also how users learn by how much a prompt is too long, so it goes further."""


def refuse_endless_text(given: PromptInput, tokenizer: PromptTokenizer, max_model_len: int, *, counting: bool) -> None:
    """Slices tokenise a little differently from the whole, so only twice the context counts as certainly too long."""
    most = max(2 * max_model_len, _MOST_TOKENS_COUNTED if counting else _SLICE_CHARACTERS)
    texts = list(_strings([given.text, given.chat.template_variables, *([m.parts, m.fields] for m in given.messages)]))
    total = sum(map(len, texts))
    if total <= 2 * most:
        return
    text, num_tokens = "".join(texts), 0
    for stop in range(_SLICE_CHARACTERS, total, _SLICE_CHARACTERS):
        num_tokens += len(tokenizer.encode(without_marks(text[stop - _SLICE_CHARACTERS : stop])))
        if num_tokens > most:
            raise InputError(
                f"The first {stop} of {total} characters already take {num_tokens} tokens, and max_model_len is "
                f"{max_model_len}. Shorten the text."
            )


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for entry in value.items() if isinstance(value, Mapping) else value:
            yield from _strings(entry)
