"""Whisper's tokens: text, the end, the tokens that set a task, and last the timestamps."""

import re
from collections.abc import Callable, Sequence
from functools import cached_property

from tokenizers import Tokenizer

from omnizoo.plugin import CheckpointError

START = "<|startoftranscript|>"


def _token(*names: str) -> "cached_property[int]":
    def find(words: "Vocabulary") -> int:
        for name in names:
            if (token := words.tokenizer.token_to_id(name)) is not None:
                return int(token)
        raise CheckpointError(f"The tokenizer has no token {names[0]!r}. Check that it belongs to this model.")

    return cached_property(find)


class Vocabulary:
    """The tokenizer is read at first use, since planning memory needs none."""

    end, start = _token("<|endoftext|>"), _token(START)
    translate, transcribe = _token("<|translate|>"), _token("<|transcribe|>")
    earlier_text, no_timestamps = _token("<|startofprev|>"), _token("<|notimestamps|>")
    no_speech = _token("<|nospeech|>", "<|nocaptions|>")

    def __init__(self, load_tokenizer: Callable[[], Tokenizer]) -> None:
        self._load_tokenizer = load_tokenizer

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self._load_tokenizer()

    @property
    def first_timestamp(self) -> int:
        """Older tokenizers do not list the timestamps."""
        return self.no_timestamps + 1

    @cached_property
    def languages(self) -> dict[str, int]:
        tokens = range(self.start + 1, self.translate)
        return {str(self.tokenizer.id_to_token(token)).strip("<|>"): token for token in tokens}

    def encode(self, text: str) -> list[int]:
        """Whatever looks like a special token or a timestamp stays text."""
        return [token for part in re.split(r"(?<=<)(?=\|)", text) for token in self.tokenizer.encode(part).ids]

    def decode(self, tokens: Sequence[int]) -> str:
        """The text among them."""
        return str(self.tokenizer.decode([token for token in tokens if token < self.end]))
