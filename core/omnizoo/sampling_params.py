"""How a request's tokens are chosen, and when it ends."""

import enum
from dataclasses import dataclass, replace
from typing import Any, Self

from omnizoo.fields import Checked, option
from omnizoo.types import InputError


class RequestOutputKind(enum.Enum):
    """What each output of a stream holds."""

    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


class DefaultLimit(int):
    """A `max_tokens` that the user did not choose. An answer that it cuts short gets a warning."""


@dataclass(kw_only=True)
class SamplingParams(Checked):
    n: int = option(1, "Answers to the prompt.", minimum=1, maximum=1024)
    temperature: float = option(1.0, "0 takes the likeliest token.", minimum=0, maximum=2)
    top_p: float = option(1.0, "Keep the likeliest tokens that together reach this probability.", above=0, maximum=1)
    top_k: int = option(0, "Keep this many of the likeliest tokens; 0 and -1 keep all.", minimum=-1)
    min_p: float = option(0.0, "Keep tokens at least this likely, relative to the likeliest.", minimum=0, maximum=1)
    seed: int | None = option(
        None, "Makes sampling repeatable, whatever else the engine is running.", minimum=-(2**63), maximum=2**64
    )
    presence_penalty: float = option(0.0, "Subtracted for tokens already in the answer.", minimum=-2, maximum=2)
    frequency_penalty: float = option(0.0, "Subtracted once for each use in the answer.", minimum=-2, maximum=2)
    repetition_penalty: float = option(1.0, "Divides the logits of tokens in the prompt or the answer.", above=0)
    max_tokens: int | None = option(DefaultLimit(1024), "Longest answer; None fills the context.", minimum=1)
    min_tokens: int = option(0, "Tokens before the answer may stop.", minimum=0)
    stop: str | list[str] | None = option(None, "Strings that end the answer.")
    stop_token_ids: list[int] | None = option(None, "Tokens that end the answer, besides the model's own.")
    ignore_eos: bool = option(False, "Carry on past the model's own stop tokens.")
    include_stop_str_in_output: bool = option(False, "Keep the stop string or token in the text.")
    logit_bias: dict[Any, float] | None = option(None, "Added to these token ids' logits; -100 to 100.")
    allowed_token_ids: list[int] | None = option(None, "Choose among these tokens only.")
    bad_words: list[str] | None = option(None, "Words that the answer may not contain, with or without a space before.")
    logprobs: int | None = option(None, "Report the chosen token and this many of the likeliest; -1 all.", minimum=-1)
    prompt_logprobs: int | None = option(None, "Like logprobs, for each token of the prompt.", minimum=-1)
    detokenize: bool = option(True, "False leaves the text empty.")
    skip_special_tokens: bool = option(True, "Leave special tokens out of the text.")
    spaces_between_special_tokens: bool = option(True, "Accepted for vLLM's sake; no spaces are ever added.")
    output_kind: RequestOutputKind = option(RequestOutputKind.CUMULATIVE, "What each output of a stream holds.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.stop = [self.stop] if isinstance(self.stop, str) else self.stop or []
        self.stop_token_ids = self.stop_token_ids or []
        if "" in self.stop or not all(word.strip() for word in self.bad_words or ()):
            raise InputError("stop and bad_words cannot hold an empty string.")
        if self.stop and not self.detokenize:
            raise InputError("Stop strings need the text: remove detokenize=False, or use stop_token_ids.")
        if self.allowed_token_ids == []:
            raise InputError("allowed_token_ids is empty, so no token could be chosen. Pass None to allow all.")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InputError(
                f"min_tokens ({self.min_tokens}) exceeds max_tokens ({self.max_tokens}); raise max_tokens."
            )
        if self.logit_bias is not None:
            self.logit_bias = dict(_bias_entry(token, bias) for token, bias in self.logit_bias.items())

    def clone(self) -> Self:
        """A copy that shares nothing, checked again in case a field was assigned."""
        return replace(self)


def _bias_entry(token: Any, bias: Any) -> tuple[int, float]:
    try:
        if -100 <= bias <= 100:
            return int(str(token)), float(bias)  # JSON can only give the id as a string
    except (TypeError, ValueError):
        pass
    raise InputError(f"logit_bias must map token ids to numbers from -100 to 100, not {token!r} to {bias!r}.")
