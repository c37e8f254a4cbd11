"""Where vLLM keeps the types of prompts."""

from typing import Any, NotRequired, TypeAlias, TypedDict

from omnizoo.prompt.inputs import TextPrompt, TokensPrompt

__all__ = ["ExplicitEncoderDecoderPrompt", "PromptType", "SingletonPrompt", "TextPrompt", "TokensPrompt"]

SingletonPrompt: TypeAlias = str | TextPrompt | TokensPrompt


class ExplicitEncoderDecoderPrompt(TypedDict):
    encoder_prompt: SingletonPrompt
    decoder_prompt: SingletonPrompt | None
    mm_processor_kwargs: NotRequired[dict[str, Any]]


PromptType: TypeAlias = SingletonPrompt | ExplicitEncoderDecoderPrompt
