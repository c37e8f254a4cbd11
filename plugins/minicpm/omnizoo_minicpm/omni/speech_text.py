"""The text to be spoken: tokenised as its words are completed, and cut into segments that fit the decoder."""

import re

from tokenizers import Tokenizer

_HAN = "\u4e00-\u9fff"
_UP_TO_LAST_BREAK = re.compile(rf".*[\s{_HAN}。！？，]", re.DOTALL)  # noqa: RUF001
_SENTENCE_ENDS = {*".!?。！？"}  # noqa: RUF001
_ENGLISH_DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_CHINESE_DIGITS = "零一二三四五六七八九"
_LEAST_SEGMENT = 120
_LONGEST_WORD = 20


class Script:
    """Tokens are only ever appended, so what is spoken does not depend on how the text was cut into pieces."""

    def __init__(self, tokenizer: Tokenizer, num_slots: int) -> None:
        self.token_ids: list[int] = []
        self.is_complete = False
        self._tokenizer, self._num_slots = tokenizer, num_slots
        self._tokens: list[str] = []
        self._open_word = ""
        self._han_lead = 0
        """Chinese characters less Latin letters, so far."""
        self._least_segment = _LEAST_SEGMENT

    def set_whole(self, text: str) -> None:
        """Taken as it is, and in one segment if it fits."""
        self._tokenize(text)
        self.is_complete = True
        if len(self.token_ids) < self._num_slots:
            self._least_segment = self._num_slots

    def add(self, text: str) -> None:
        """Asterisks are dropped, and digits are spelled out in the language of the text before them."""
        text = self._open_word + "".join(map(self._spoken, text))
        closed = match.end() if (match := _UP_TO_LAST_BREAK.match(text)) else 0
        self._tokenize(text[:closed])
        self._open_word = text[closed:]

    def close(self) -> None:
        self._tokenize(self._open_word)
        self.is_complete = True

    def segment_end(self, start: int) -> int | None:
        """After the first sentence that makes it long enough, or between words when the slots run out."""
        tokens, last = self._tokens, start + self._num_slots - 1
        first_resort = max(last - _LONGEST_WORD, start + self._least_segment)
        for end in range(min(start + self._least_segment, last), min(last, len(tokens)) + 1):
            after_digit = tokens[end - 2][-1].isdigit() or tokens[end - 2] in (*_ENGLISH_DIGITS, *_CHINESE_DIGITS)
            ends_sentence = tokens[end - 1] in _SENTENCE_ENDS and not (tokens[end - 1] == "." and after_digit)
            ends_word = end == len(tokens) or not tokens[end].startswith("##")
            if ends_sentence or end == last or (ends_word and end >= first_resort):
                return end
        return len(tokens) if self.is_complete else None

    def _spoken(self, character: str) -> str:
        self._han_lead += (_HAN[0] <= character <= _HAN[-1]) - (character.isascii() and character.isalpha())
        if character.isdecimal():
            return _CHINESE_DIGITS[int(character)] if self._han_lead > 0 else f" {_ENGLISH_DIGITS[int(character)]} "
        return "" if character == "*" else character

    def _tokenize(self, text: str) -> None:
        encoding = self._tokenizer.encode(text, add_special_tokens=False)
        self.token_ids += encoding.ids
        self._tokens += encoding.tokens
