"""Telling an answer's thoughts from what follows them, token by token, and closing them at their budget."""

from collections.abc import Sequence
from typing import Literal

from omnizoo.plugin import ReasoningFormat
from omnizoo.prompt.tokenizer import PromptTokenizer
from omnizoo.sampling.detokenizer import Detokenizer

_FIRST_SIGN = 0xD900
"""Of the lone surrogates, which no decoded text holds."""


class ThoughtTags:
    """A format in one tokenizer's terms.

    An added token within a tag is read as a sign of its own, so thoughts that merely spell `</think>` go on.
    """

    def __init__(self, form: ReasoningFormat, tokenizer: PromptTokenizer) -> None:
        self.opening, self.closing = form.opening.strip(), form.closing.strip()
        """With those signs."""
        self.opening_ids, self.closing_ids = tokenizer.encode(self.opening), tokenizer.encode(form.closing)
        if not tokenizer.decode(self.opening_ids[:1], False).strip():  # the space that some tokenizers begin with
            del self.opening_ids[0]
        self.answer_ids = [tokenizer.added_token_id(form.answer_opening)] if form.answer_opening else []
        self.line_breaks = {tokenizer.encode(text)[-1] for text in ("\n", "\n\n")}
        self.signs: dict[int, str] = {}
        self.spellings: dict[int, str] = {}
        added = tokenizer.backend.get_added_tokens_decoder()
        for number, token in enumerate({*self.opening_ids, *self.closing_ids} & added.keys(), _FIRST_SIGN):
            if (content := added[token].content).strip():
                self.signs[token], self.spellings[number] = chr(number), content
                self.opening, self.closing = (tag.replace(content, chr(number)) for tag in (self.opening, self.closing))


class Thoughts:
    """Each token of a completion passes through here first."""

    def __init__(
        self, tags: ThoughtTags, detokenizer: Detokenizer, *, is_open: bool, budget: int | None, before_grammar: bool
    ) -> None:
        """`before_grammar`: a grammar binds the answer from its first token, so no token can wait for the next."""
        self.text = ""
        self.num_tokens = 0
        """Between the tags."""
        self.is_cut = False
        """Whether the budget closed them."""
        self.before_grammar = before_grammar
        self._tags, self._detokenizer, self._budget = tags, detokenizer, budget
        self._stage: Literal["before", "within", "after", "answer"] = "before"
        self._held = ""
        """White space, and what may begin a tag."""
        self._held_ids: list[int] = []
        self._forced: list[int] = []
        self._may_break_line = True
        self._answer_ids = tags.answer_ids
        """The answer's own opening, for as long as that may come."""
        if is_open:
            self._open()

    @property
    def is_open(self) -> bool:
        return self._stage == "within"

    @property
    def is_closed(self) -> bool:
        """Whether the answer follows a tag: the thoughts' closing, or its own opening."""
        return self._stage == "after"

    @property
    def forced_token(self) -> int | None:
        return self._forced[0] if self._forced else None

    @property
    def beside_grammar(self) -> list[int]:
        """The tokens that may come next whatever the answer's grammar says: an opening, and a line break by a tag."""
        opening = self._tags.opening_ids[:1] if self._stage == "before" else []
        return [*opening, *self._answer_ids, *(self._tags.line_breaks if self._may_break_line else ())]

    def add(self, token: int) -> tuple[str, Sequence[int]]:
        """What is now known to be the answer's: text that shares a token with the closing, and whole tokens."""
        if self._forced:
            del self._forced[0]
            if self.is_cut and not self._forced:
                self._close()
            else:
                self._check_budget()
        elif self.is_open:
            return self._think(self._piece(token)), ()
        elif token in self._answer_ids:
            self._stage, self._answer_ids, self._held_ids = "after", [], []
        elif self.before_grammar:
            return "", self._add_before_grammar(token)
        elif self._stage == "before":
            return self._await_opening(token)
        else:
            if self._answer_ids and self._piece(token).strip():
                self._answer_ids = []
            return "", (token,)
        return "", ()

    def release(self) -> Sequence[int]:
        """The tokens that turned out to open nothing."""
        held, self._held_ids = self._held_ids, []
        return held

    def flush(self) -> None:
        """Once, where the thoughts end."""
        self._write((self._held + self._detokenizer.rest()).rstrip())

    def _piece(self, token: int) -> str:
        return self._tags.signs.get(token) or self._detokenizer.add(token)

    def _await_opening(self, token: int) -> tuple[str, Sequence[int]]:
        opening, self._held = self._tags.opening, (self._held + self._piece(token)).lstrip()
        self._held_ids.append(token)
        if self._held.startswith(opening):
            self._held, self._held_ids = self._held.removeprefix(opening), []
            self._open()
        elif not opening.startswith(self._held):
            self._stage, self._answer_ids = "answer", []
            return "", self.release()
        return "", ()

    def _add_before_grammar(self, token: int) -> Sequence[int]:
        is_own, self._may_break_line = token in self.beside_grammar, False
        if not is_own:
            self._stage, self._answer_ids = "answer", []
            return (token,)
        if token not in self._tags.line_breaks:
            self._forced = self._tags.opening_ids[1:]
            self._open()
        return ()

    def _open(self) -> None:
        self._stage = "within"
        self._check_budget()

    def _think(self, piece: str) -> str:
        closing = self._tags.closing
        self._held, found, rest = (self._held + piece).partition(closing)
        if found:
            self._close()
            return "" if self.before_grammar else rest
        begun = next(length for length in reversed(range(len(closing))) if self._held.endswith(closing[:length]))
        sure = self._held[: len(self._held) - begun].rstrip()
        self._held = self._held[len(sure) :]
        self._write(sure)
        self.num_tokens += 1
        self._check_budget()
        return ""

    def _check_budget(self) -> None:
        if self.num_tokens == self._budget and not self._forced:
            self.is_cut, self._forced = True, list(self._tags.closing_ids)

    def _close(self) -> None:
        self.flush()
        self._stage, self._may_break_line = "after", True

    def _write(self, text: str) -> None:
        self.text += (text if self.text else text.lstrip()).translate(self._tags.spellings)
