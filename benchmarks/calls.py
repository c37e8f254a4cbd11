"""What the driver and an engine's process say to each other, one line of JSON at a time."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Call:
    """One batch: greedy, with stop tokens ignored unless it is a page."""

    prompts: list[str]
    images: list[str] = field(default_factory=list)
    """A file for each prompt, or none at all."""
    processor_options: dict[str, Any] = field(default_factory=dict)
    num_prompt_tokens: int = 0
    num_new_tokens: int
    is_page: bool = False
    """Then nothing cached may help, the prompt has any length, and `num_new_tokens` is only a cap."""
    pdf: str | None = None
    """In place of `images`, for an engine that renders the first page itself."""

    def as_prompts(self, images: list[Any]) -> list[dict[str, Any]]:
        """In the form that omnizoo and vLLM share."""
        prompts: list[dict[str, Any]] = [{"prompt": prompt} for prompt in self.prompts]
        for prompt, image in zip(prompts, images, strict=False):
            prompt |= {"multi_modal_data": {"image": image}, "mm_processor_kwargs": self.processor_options}
        return prompts


@dataclass(frozen=True, kw_only=True)
class Description:
    version: str
    precision: str
    """What it really computes in."""
    settings: str


@dataclass(frozen=True, kw_only=True)
class Generated:
    """What an engine reports. All moments are by `time.time()`, which processes share."""

    prompt_lengths: list[int]
    answer_lengths: list[int]
    first_token_time: float
    text: str = ""
    """The first answer."""


@dataclass(frozen=True, kw_only=True)
class Timed(Generated):
    start_time: float
    end_time: float
    peak_bytes: int
    """The most that the process has had resident so far."""

    @property
    def seconds(self) -> float:
        return self.end_time - self.start_time
