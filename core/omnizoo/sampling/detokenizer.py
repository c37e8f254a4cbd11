"""Tokens into text, one at a time, without ever splitting a character."""

from collections.abc import Sequence

from omnizoo.prompt.builder import Prompt
from omnizoo.prompt.tokenizer import PromptTokenizer

_INCOMPLETE = "\ufffd"
_CONTEXT_TOKENS = 5


class Detokenizer:
    """Decodes each token after its predecessors, because its leading space and its first bytes depend on them.

    `tokenizers`' DecodeStream cannot give up the bytes that it holds when a completion ends, which would lose text.
    """

    def __init__(self, tokenizer: PromptTokenizer, prompt: Prompt, skip_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._lead = prompt.answer_lead
        self._skip_special_tokens = skip_special_tokens
        self._context = prompt.token_ids[-_CONTEXT_TOKENS:]
        self._pending: list[int] = []
        self._num_given = len(self._decode().rstrip(_INCOMPLETE))
        """Characters of the context and the pending tokens that were returned already."""

    def add(self, token: int) -> str:
        """The whole characters that this token completes."""
        self._pending.append(token)
        text = self._decode()
        new = text.rstrip(_INCOMPLETE)[self._num_given :]
        self._num_given += len(new)
        if new and not text.endswith(_INCOMPLETE):
            alone = self._tokenizer.decode(self._pending, self._skip_special_tokens)
            if not alone.endswith(_INCOMPLETE):  # or else the character began in the prompt
                self._context, self._pending, self._num_given = self._pending, [], len(alone)
        if new and self._lead:
            new, self._lead = new.removeprefix(self._lead), ""
        return new

    def extend(self, tokens: list[int]) -> str:
        """What `add` gives for each in turn. Where no character is broken, that takes one decoding."""
        tokens = list(filter(self._tokenizer.backend.id_to_token, tokens))  # a model's vocabulary may be the larger
        if len(tokens) > 1 and not self._lead:
            text, last = self._decode(tokens), self._tokenizer.decode(tokens[-1:], self._skip_special_tokens)
            if last and _INCOMPLETE not in text + last:
                new = text[self._num_given :]
                self._context, self._pending, self._num_given = tokens[-1:], [], len(last)
                return new
        return "".join(map(self.add, tokens))

    def rest(self) -> str:
        """Bytes that never became a character, as replacement characters."""
        return self._decode()[self._num_given :] if self._pending else ""

    def _decode(self, more: Sequence[int] = ()) -> str:
        return self._tokenizer.decode([*self._context, *self._pending, *more], self._skip_special_tokens)


class TokenTexts(dict[int, tuple[str, bytes]]):
    """Each token's own text and bytes, with the leading space that some tokenizers drop at the start of a string."""

    def __init__(self, tokenizer: PromptTokenizer) -> None:
        self._tokenizer = tokenizer
        self._anchor = tokenizer.encode("a")
        self._anchor_length = len(tokenizer.decode(self._anchor, False))

    def __missing__(self, token: int) -> tuple[str, bytes]:
        text = self._tokenizer.decode([*self._anchor, token], False)[self._anchor_length :]
        self[token] = text, self._tokenizer.token_bytes(token) if _INCOMPLETE in text else text.encode()
        return self[token]
