"""Tokenising, in which users' text stays text.

`guard` puts a mark inside every special token or placeholder that a user typed, so that nothing matches it. Ordinary
text is left as it is, and so gets exactly the ids that the authors' code gives. Only text with marks takes another
road: a second tokenizer, which knows the special tokens by unguessable names, reads it.
"""

import json
import re
import secrets
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tokenizers import AddedToken, Encoding, Tokenizer

from omnizoo.plugin import SPLIT, PromptFormat
from omnizoo.types import CheckpointError, InputError

# Lone surrogates are in no valid text.
MARK = "\ud800"
_SURROGATE = re.compile("[\ud800-\udfff]")
# `ByteLevel` spells a byte as its Latin-1 character or, if that is invisible, as the next free one from 256 on.
_INVISIBLE = {256 + index: byte for index, byte in enumerate((*range(33), *range(127, 161), 173))}
_FALLBACK_BYTE = re.compile("<0x([0-9A-F]{2})>")
_LONG_TEXT = 1 << 14
_WORD_START = re.compile(r"(?<=\S) \w|(?<=\S\n)\w")


def require_unicode(text: str) -> str:
    if match := _SURROGATE.search(text):
        raise InputError(
            f"The text has the lone surrogate {match[0]!a} at character {match.start()}, so it is not valid Unicode. "
            "Check how it was decoded."
        )
    return text


def without_marks(text: str) -> str:
    return _SURROGATE.sub("", text)


def without_tags(tags: Sequence[str], text: str) -> str:
    """Break up these tags in users' text, and one that it ends in the middle of, so that none becomes its token."""
    for tag in tags:
        text = text.replace(tag, tag[0] + SPLIT + tag[1:])
    beginnings = tuple(tag[:length] for tag in tags for length in range(1, len(tag)))
    return text + SPLIT if text.endswith(beginnings) else text


def map_strings(change: Callable[[str], str], value: Any) -> Any:
    """Nested lists and dicts with every string changed, keys included."""
    if isinstance(value, dict):
        return {map_strings(change, key): map_strings(change, entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(change, entry) for entry in value]
    return change(value) if isinstance(value, str) else value


class PromptTokenizer:
    def __init__(
        self, prompt_format: PromptFormat, stop_tokens: Iterable[str | int], placeholders: Iterable[str]
    ) -> None:
        self.backend = backend = prompt_format.load_tokenizer()
        backend.no_padding()
        backend.no_truncation()
        _add_listed_tokens(backend, prompt_format)
        added = backend.get_added_tokens_decoder()
        self._added_ids = {token.content: number for number, token in added.items()}
        stops = (token if isinstance(token, int) else backend.token_to_id(token) for token in stop_tokens)
        self.stop_ids = frozenset(number for number in stops if number is not None)
        placeholders = [placeholder.partition("{n}")[0] for placeholder in placeholders]
        special = {token.content: number for number, token in added.items() if token.special}
        self.answer_tokens = frozenset(prompt_format.answer_tokens(special.keys()))
        self.hidden = {number: token for token, number in special.items() if token not in self.answer_tokens}
        """What `skip_special_tokens` leaves out."""
        self._special = {
            token.content
            for number, token in added.items()
            if token.special or number in self.stop_ids or any(token.content in text for text in placeholders)
        } - {*prompt_format.typed_tokens, *self.answer_tokens}
        self._special = {token for token in self._special if len(token) > 1}
        self._guarded = {*self._special, *placeholders}
        self._guarded_lengths = sorted({len(text) for text in self._guarded})
        self._guarded_prefixes = {text[:length] for text in self._guarded for length in range(1, len(text))}
        first_characters = re.escape("".join({text[0] for text in self._guarded}))
        self._guarded_start = re.compile(f"[{first_characters}]" if first_characters else "(?!)")
        decoder = json.dumps(json.loads(backend.decoder.__getstate__())) if backend.decoder else ""
        self.is_byte_level, self.is_sentencepiece = "ByteLevel" in decoder, "\\u2581" in decoder
        self._disguised = _DisguisedTokenizer(backend, self._special)
        self.reach = max([64, *map(len, self._added_ids)])
        """The characters on each side of a place that decide whether a word ends there."""
        probe = backend.encode("a")
        own = [index for index, added_here in enumerate(probe.special_tokens_mask) if not added_here] or [len(probe)]
        self.prefix: list[int] = probe.ids[: own[0]]
        self.suffix: list[int] = probe.ids[own[-1] + 1 :]
        """What the tokenizer puts round a raw prompt."""

    def added_token_id(self, token: str) -> int:
        if token not in self._added_ids:
            raise CheckpointError(f"The tokenizer has no added token {token!r}. Check that it belongs to this model.")
        return int(self._added_ids[token])

    def guard(self, text: str) -> str:
        """Mark a user's text, also where it ends in the start of a token that the next part could complete."""
        end = len(require_unicode(text).rstrip())
        longest = max(self._guarded_lengths, default=0)

        def marked(match: re.Match[str]) -> str:
            start = match.start()
            whole = any(text[start : start + length] in self._guarded for length in self._guarded_lengths)
            begun = end - start < longest and text[start:end] in self._guarded_prefixes
            return match[0] + MARK if whole or begun else match[0]

        return self._guarded_start.sub(marked, text)

    def guard_all(self, value: Any) -> Any:
        return map_strings(self.guard, value)

    def encode(self, text: str) -> list[int]:
        """The ids of text that may hold marks and `SPLIT`, with no prefix or suffix."""
        return [number for stretch in text.split(SPLIT) for number in self.encode_stretch(stretch, MARK in stretch)]

    def encode_stretch(self, text: str, marked: bool) -> list[int]:
        """Of text without `SPLIT`. `marked` says whether it, or the stretch that it was cut from, has marks."""
        return self._disguised.encode(text) if marked else list(self._encoding(text, marked).ids)

    def find_cut(self, text: str, marked: bool) -> int | None:
        """A place, `reach` or more from both ends, whose two sides get the same ids apart as together.

        No token crosses from one of the tokenizer's words into the next. Where those end is for it to say: some take
        all the text between two special tokens as one word, and some write a space before any text.
        """
        for pattern in (self._disguised.pattern, _WORD_START):
            if match := pattern.search(text, self.reach, len(text) - self.reach):
                cut = match.start()
                left, right = text[cut - self.reach : cut], text[cut : cut + self.reach]
                first, second, both = (self._encoding(side, marked) for side in (left, right, left + right))
                words = both.word_ids[len(first) - 1 : len(first) + 1]
                if first.ids + second.ids == both.ids and len(set(words)) == 2:
                    return cut
        return None

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool) -> str:
        """Ids that the tokenizer lacks decode to nothing."""
        shown = [token for token in token_ids if token not in self.hidden] if skip_special_tokens else token_ids
        return str(self.backend.decode(shown, skip_special_tokens=False))

    def token_bytes(self, token: int) -> bytes:
        """What an ordinary token adds to a text, which may be part of a character."""
        spelling = self.backend.id_to_token(token) or ""
        if self.is_byte_level:
            return spelling.translate(_INVISIBLE).encode("latin-1", "ignore")
        if match := _FALLBACK_BYTE.fullmatch(spelling):
            return bytes.fromhex(match[1])
        return spelling.replace("\u2581", " ").encode()

    def _encoding(self, text: str, marked: bool) -> Encoding:
        return self._disguised.encoding(text) if marked else _encode(self.backend, text)


class _DisguisedTokenizer:
    """Its special tokens have secret names, so that their usual spellings are ordinary text to it.

    It shares the original's vocabulary, which would take a second to copy.
    """

    def __init__(self, original: Tokenizer, special: set[str]) -> None:
        secret = secrets.token_hex(12)
        self._names = {token: f"\x00{secret}{index}\x00" for index, token in enumerate(special)}
        self.pattern = re.compile("|".join(map(re.escape, sorted(special, key=len, reverse=True))) or "(?!)")
        self._tokenizer = twin = Tokenizer(original.model)
        twin.normalizer, twin.pre_tokenizer = original.normalizer, original.pre_tokenizer
        flags = ("single_word", "lstrip", "rstrip", "normalized", "special")
        added = {
            number: AddedToken(self._names.get(token.content, token.content), **{f: getattr(token, f) for f in flags})
            for number, token in sorted(original.get_added_tokens_decoder().items())
        }
        twin.add_tokens(list(added.values()))
        self._original_ids = {twin.token_to_id(token.content): number for number, token in added.items()}

    def encode(self, text: str) -> list[int]:
        return [self._original_ids.get(number, number) for number in self.encoding(text).ids]

    def encoding(self, text: str) -> Encoding:
        """With its own ids for the added tokens."""
        return _encode(self._tokenizer, self.pattern.sub(lambda match: self._names[match[0]], text).replace(MARK, ""))


def _encode(tokenizer: Tokenizer, text: str) -> Encoding:
    """Only the call for batches lets other threads run meanwhile, but it starts a pool of its own."""
    if len(text) < _LONG_TEXT:
        return tokenizer.encode(text, add_special_tokens=False)
    return tokenizer.encode_batch([text], add_special_tokens=False)[0]


def _add_listed_tokens(tokenizer: Tokenizer, prompt_format: PromptFormat) -> None:
    known = tokenizer.get_added_tokens_decoder()
    # A pad token that is an ordinary character must not split text, although transformers lists it as special.
    listed = sorted(prompt_format.added_tokens().items())
    missing = [(number, token) for number, token in listed if number not in known and len(token.content) > 1]
    tokenizer.add_tokens([token for _, token in missing])
    for number, token in missing:
        if tokenizer.token_to_id(token.content) != number:
            raise CheckpointError(
                f"tokenizer_config.json gives {token.content!r} the id {number}, but after the tokenizer's own tokens "
                f"it gets {tokenizer.token_to_id(token.content)}. Check that the two files belong together."
            )
