"""A tokenizer as llguidance wants it: the bytes of every token, and a way to tokenise what a grammar forces."""

from collections.abc import Collection

import numpy as np

from omnizoo.prompt.tokenizer import PromptTokenizer
from omnizoo.types import InputError

_ANCHORS = "\n", "a"
"""Text is tokenised after the one that it cannot merge with, which takes the space that some tokenizers put first."""


class Vocabulary:
    bos_token_id = None

    def __init__(self, tokenizer: PromptTokenizer, size: int, markers: Collection[str]) -> None:
        """`size` is that of the logits. `markers` count as text, even where they are special tokens."""
        self.tokenizer = tokenizer
        self.tokens = _read_bytes(tokenizer, size, markers)
        self.textless = np.array([not token for token in self.tokens])
        """Special tokens, stop tokens and ids past the tokenizer's own. No grammar allows them."""
        self.leading_digits = np.array([len(token) - len(token.lstrip(b"0123456789")) for token in self.tokens])
        # Which tokens end an answer differs between requests, so llguidance gets one that no model can choose.
        self.eos_token_id = size
        self.tokens.append(b"\xff<end>")
        self._ids = {token: number for number, token in enumerate(self.tokens) if token}
        self._longest = max(map(len, self._ids))
        self._anchors = [(anchor, len(tokenizer.encode(anchor))) for anchor in _ANCHORS]

    def __call__(self, text: bytes) -> list[int]:
        """The tokenizer's own choice of tokens, unless those are special or spell a normalised form of the text."""
        decoded = text.decode(errors="ignore")
        anchor, length = self._anchors[decoded[:1].isspace()]
        ids = self.tokenizer.encode(anchor + decoded)[length:]
        pieces = [self.tokens[number] if number < self.eos_token_id else b"" for number in ids]
        return ids if all(pieces) and b"".join(pieces) == text else self._longest_first(text)

    def _longest_first(self, text: bytes) -> list[int]:
        ids, start = [], 0
        while start < len(text):
            pieces = (text[start : start + length] for length in range(self._longest, 0, -1))
            if (piece := next((piece for piece in pieces if piece in self._ids), None)) is None:
                break  # a byte that no token has: the mask comes out empty there
            ids.append(self._ids[piece])
            start += len(piece)
        return ids


def _read_bytes(tokenizer: PromptTokenizer, size: int, markers: Collection[str]) -> list[bytes]:
    if not (tokenizer.is_byte_level or tokenizer.is_sentencepiece):
        raise InputError("Structured answers and tools need a byte-level or SentencePiece tokenizer; this is neither.")
    # Token by token, since `get_vocab` holds the interpreter's lock, and so every stream, until it is done.
    tokens = [tokenizer.token_bytes(number) for number in range(size)]
    for number, token in tokenizer.backend.get_added_tokens_decoder().items():
        if number < size:
            is_hidden = number in tokenizer.hidden and token.content not in markers
            # SentencePiece's runs of spaces may be added tokens, and are decoded like any other.
            spelt = token.content.encode() if tokenizer.is_byte_level else tokens[number]
            tokens[number] = b"" if is_hidden else spelt
    # No text has the byte 0xFF, with which llguidance marks its special tokens.
    return [b"" if b"\xff" in token or number in tokenizer.stop_ids else token for number, token in enumerate(tokens)]
