"""One of a request's completions as it grows, and the rules that end it."""

import random
from collections.abc import Mapping, Sequence, Set

import numpy as np
from numpy.typing import NDArray

from omnizoo.outputs import CompletionOutput, FinishReason, Logprobs, LoRARequest
from omnizoo.plugin import LogitRule
from omnizoo.sampling.detokenizer import Detokenizer
from omnizoo.sampling.reasoning import Thoughts
from omnizoo.sampling.repetition import LoopDetector
from omnizoo.sampling.structured.constraint import Constraint
from omnizoo.sampling_params import DefaultLimit, SamplingParams

NO_ANSWER = "so there is no answer"
"""In the warning of a completion that is all thoughts."""
_MOST_UNWRITTEN = 32


class Completion:
    def __init__(
        self,
        index: int,
        params: SamplingParams,
        detokenizer: Detokenizer | Constraint,
        eos_ids: Set[int],
        hidden_stops: Mapping[int, str],
        bad_words: list[list[int]],
        room: int,
        thoughts: Thoughts | None = None,
        rule: LogitRule | None = None,
        loops: LoopDetector | None = None,
    ) -> None:
        """`hidden_stops` has the skipped tokens that stop strings name. The context still has `room` tokens."""
        self.index = index
        self.token_ids: list[int] = []
        self.stop_ids = {*(params.stop_token_ids or ()), *(() if params.ignore_eos else eos_ids)}
        self.finish_reason: FinishReason | None = None
        self.warning: str | None = None
        self.has_news = False
        self.constraint = detokenizer if isinstance(detokenizer, Constraint) else None
        self.params = params
        self.bad_words = bad_words
        self.rule = rule
        self.is_scored_under_rule = False
        """Whether its log-probabilities are of the logits that the rule leaves."""
        self.num_accepted_tokens = self.num_rejected_tokens = 0
        self._detokenizer = detokenizer
        self._thoughts = thoughts
        self._loops = loops
        self._room, self._most_tokens = room, min(params.max_tokens or room, room)
        self._text = ""
        self._indent: str | None = ""
        """White space after the thoughts, until it is known where the first line begins."""
        self._hidden_stops = hidden_stops
        self._hidden: list[tuple[int, int]] = []
        """Where those stand in the text, only for stop strings to find them."""
        self._unwritten: list[int] = []
        """Tokens that wait until their text is asked for, since many at once cost less than one in each step."""
        self._stop_reason: str | int | None = None
        self._logprobs: list[Logprobs] = []
        self._cumulative_logprob = 0.0
        self._num_sent_tokens = self._num_sent_characters = self._num_sent_calls = 0
        self._sent_thoughts = 0, 0
        """Characters and tokens."""
        self._sent_drafted = 0, 0
        is_plain = params.detokenize and not (thoughts or self.constraint or params.stop or hidden_stops or loops)
        self._num_plain = self.num_tokens_left - 1 if is_plain else 0
        """So many tokens need no more than to be kept, unless one is a stop token."""

    @property
    def is_thinking(self) -> bool:
        return self._thoughts is not None and self._thoughts.is_open

    @property
    def may_think(self) -> bool:
        return self._thoughts is not None

    @property
    def forced_token(self) -> int | None:
        """The next token, where there is no choice. It overrides every sampling option."""
        return self._thoughts.forced_token if self._thoughts else None

    @property
    def num_tokens_left(self) -> int:
        return self._most_tokens - len(self.token_ids)

    @property
    def may_stop(self) -> bool:
        """Not before `min_tokens`, nor within thoughts that a structured answer must follow."""
        owes_answer = self._thoughts and self._thoughts.is_open and self._thoughts.before_grammar
        return len(self.token_ids) >= self.params.min_tokens and not owes_answer

    def grammar_mask(self) -> NDArray[np.bool_] | None:
        """For each token, whether it may come next. None while no grammar applies."""
        if self.constraint is None or self.is_thinking:
            return None
        allowed = self.constraint.allowed(self.stop_ids)
        if self._thoughts and self._thoughts.before_grammar:
            allowed[self._thoughts.beside_grammar] = True
        return allowed

    def seed(self, seed: int) -> None:
        """`draw` is the random number for the next token. A step that fails and runs again gets the same one."""
        self._random = random.Random(f"{seed} {self.index}")
        self.draw = self._random.random()

    def append(self, token: int, logprobs: Logprobs | None) -> None:
        self.token_ids.append(token)
        self.has_news, self.draw = True, self._random.random()
        if logprobs is not None:
            self._logprobs.append(logprobs)
            self._cumulative_logprob += logprobs[token].logprob
        stops, params = token in self.stop_ids, self.params
        if not stops and len(self.token_ids) <= self._num_plain:
            self._write_later(token)
            return
        if self._thoughts is None:
            self._answer((token,))
        elif stops:
            self._answer(() if self.is_thinking else (*self._thoughts.release(), token))
        else:
            self._think(self._thoughts, token)
        if self.finish_reason:
            return
        if stops:
            self._stop_reason = token if token in (params.stop_token_ids or ()) else None
            self.finish("stop")
        elif self.constraint and self.constraint.complete and not self.is_thinking:
            self.finish("stop")
        elif self._loops and (loop := self._loops.add(token)) and len(self.token_ids) >= params.min_tokens:
            self.warning = (
                f"The answer was ended after {len(self.token_ids)} tokens, since it was looping: the same {loop[0]} "
                f"token(s) came {loop[1]} times in a row. If that is intended, set repetition_detection to false."
            )
            self._stop_reason = "repetition_detected"
            self.finish("length")
            return
        elif len(self.token_ids) == params.max_tokens:
            if isinstance(params.max_tokens, DefaultLimit):
                self.warning = f"The answer was cut at the default of {params.max_tokens} tokens. Raise max_tokens."
            elif self.constraint and not self.constraint.in_free_text:
                self.warning = f"The structured answer was cut at {params.max_tokens} tokens. Raise max_tokens."
            self.finish("length")
        elif len(self.token_ids) == self._room:
            self.warning = (
                f"The answer was cut at {self._room} tokens, where the context is full. "
                "Shorten the prompt, or raise max_model_len."
            )
            self.finish("length")
        if self.finish_reason and self._lacks_answer():
            self.warning = self._explain_lack_of_answer()

    def finish(self, reason: FinishReason) -> None:
        if self.finish_reason is None:
            if self._thoughts and self._thoughts.is_open:
                self._thoughts.flush()
            elif self._thoughts:
                self._answer(self._thoughts.release())
            self._catch_up()
            if self.finish_reason is None and self.params.detokenize:  # tokens that were held may hold a stop string
                self._write(self._detokenizer.rest())
            self.finish_reason, self.has_news = self.finish_reason or reason, True

    def output(self, only_new: bool, lora_request: LoRARequest | None) -> CompletionOutput:
        """Text that may yet turn out to begin a stop string, or to be the gap before a call, is held back."""
        self._catch_up()
        first_token, first_character = (self._num_sent_tokens, self._num_sent_characters) if only_new else (0, 0)
        self._num_sent_tokens = len(self.token_ids)
        self._num_sent_characters = len(self._text) - (0 if self.finish_reason else self._count_doubtful())
        calls = self.constraint.calls if self.constraint else []
        first_call, self._num_sent_calls = self._num_sent_calls if only_new else 0, len(calls)
        self.has_news = False
        scored = self.params.logprobs is not None
        thought, num_thought = (self._thoughts.text, self._thoughts.num_tokens) if self._thoughts else ("", 0)
        known, num_known = self._sent_thoughts if only_new else (0, 0)
        self._sent_thoughts = len(thought), num_thought
        num_accepted, num_rejected = self._sent_drafted if only_new else (0, 0)
        self._sent_drafted = self.num_accepted_tokens, self.num_rejected_tokens
        return CompletionOutput(
            index=self.index,
            text=self._shown(first_character, self._num_sent_characters),
            token_ids=self.token_ids[first_token:],
            cumulative_logprob=self._cumulative_logprob if scored else None,
            logprobs=self._logprobs[first_token:] if scored else None,
            finish_reason=self.finish_reason,
            stop_reason=self._stop_reason,
            lora_request=lora_request,
            tool_calls=calls[first_call:],
            reasoning=thought[known:] or None if self.params.detokenize else None,
            num_reasoning_tokens=num_thought - num_known,
            num_accepted_tokens=self.num_accepted_tokens - num_accepted,
            num_rejected_tokens=self.num_rejected_tokens - num_rejected,
        )

    def _think(self, thoughts: Thoughts, token: int) -> None:
        text, tokens = thoughts.add(token)
        if thoughts.is_cut and thoughts.is_closed and thoughts.num_tokens and not self.warning:
            self.warning = f"The thoughts were closed after {thoughts.num_tokens} tokens, by thinking_token_budget."
        if text and self.params.detokenize:
            self._write(text)
        self._answer(tokens)

    def _lacks_answer(self) -> bool:
        if self._thoughts is None or self._thoughts.is_open:
            return self.is_thinking
        is_calling = self.constraint and not self.constraint.in_free_text and not self._thoughts.before_grammar
        is_empty = self.params.detokenize and not self._text and not is_calling
        return self.finish_reason == "length" and self._thoughts.is_closed and is_empty

    def _explain_lack_of_answer(self) -> str:
        if self.finish_reason == "stop":
            return f"The model stopped inside its thoughts, {NO_ANSWER}. Ask again, or turn thinking off."
        limit = "max_tokens" if len(self.token_ids) == self.params.max_tokens else "max_model_len"
        budget = self.params.thinking_token_budget
        remedy = "set thinking_token_budget" if budget is None else f"lower thinking_token_budget from {budget}"
        return (
            f"The model was cut off {'inside' if self.is_thinking else 'at the end of'} its thoughts, after "
            f"{len(self.token_ids)} tokens, {NO_ANSWER}. Raise {limit}, {remedy}, or turn thinking off."
        )

    def _answer(self, tokens: Sequence[int]) -> None:
        params = self.params
        for token in tokens:
            if self.finish_reason:
                return
            stops = token in self.stop_ids
            if token in self._hidden_stops and not stops:
                self._hidden.append((len(self._text), len(self._text) + len(self._hidden_stops[token])))
                self._write(self._hidden_stops[token])
            elif self.constraint:
                self._follow(self.constraint, token, stops)
            elif params.detokenize and (not stops or params.include_stop_str_in_output):
                if params.stop:
                    self._write(self._detokenizer.add(token))
                else:
                    self._write_later(token)

    def _write_later(self, token: int) -> None:
        self._unwritten.append(token)
        if len(self._unwritten) == _MOST_UNWRITTEN:
            self._catch_up()

    def _shown(self, start: int, stop: int) -> str:
        parts = []
        for begin, end in self._hidden:
            if begin < stop and end > start:
                parts.append(self._text[start:begin])
                start = end
        return "".join(parts) + self._text[start:stop]

    def _catch_up(self) -> None:
        if self._unwritten and isinstance(self._detokenizer, Detokenizer):
            self._extend(self._detokenizer.extend(self._unwritten))
            self._unwritten.clear()

    def _extend(self, new: str) -> None:
        """Blank lines after the thoughts are left out, as is a lone space. The first line keeps its indentation."""
        thoughts = self._thoughts
        if self._indent is not None and thoughts and thoughts.is_closed and not thoughts.before_grammar:
            gap = self._indent + new.removesuffix(words := new.lstrip())
            self._indent = None if words else gap
            new = ("" if gap == " " else gap.rpartition("\n")[2]) + words if words else ""
        self._text += new

    def _follow(self, constraint: Constraint, token: int, stops: bool) -> None:
        text = "" if stops else constraint.add(token)
        if self.params.detokenize:
            self._write(text)
        if constraint.trims_text and not constraint.in_free_text and not self.finish_reason:
            self._text = self._text.rstrip()

    def _write(self, new: str) -> None:
        known = len(self._text)
        self._extend(new)
        if len(self.token_ids) <= self.params.min_tokens:
            return
        starts = ((self._text.find(stop, max(0, known - len(stop) + 1)), stop) for stop in self.params.stop or ())
        if found := [(start, stop) for start, stop in starts if start >= 0]:
            start, stop = min(found)
            self._text = self._text[: start + len(stop) * self.params.include_stop_str_in_output]
            self._hidden = [span for span in self._hidden if span[0] < start]
            self.finish_reason, self._stop_reason = "stop", stop

    def _count_doubtful(self) -> int:
        text = self._text
        lengths = (
            length
            for stop in self.params.stop or ()
            for length in range(1, min(len(stop), len(text) + 1))
            if text[-length] == stop[0] and text.endswith(stop[:length])
        )
        may_precede_call = len(text) - len(text.rstrip()) if self.constraint and self.constraint.trims_text else 0
        return max([may_precede_call, *lengths])
