"""Whisper's prompts: task tokens, and one sound."""

from dataclasses import replace
from functools import cached_property

from tokenizers import Tokenizer

from omnizoo.plugin import InputError, PromptFormat, Request
from omnizoo_whisper.vocabulary import START


class WhisperFormat(PromptFormat):
    def load_tokenizer(self) -> Tokenizer:
        return self.tokenizer

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The published one wraps text as a whole transcript for training, with task tokens and an end."""
        tokenizer = super().load_tokenizer()
        tokenizer.post_processor = None
        return tokenizer

    def arrange(self, request: Request) -> Request:
        if request.messages:
            raise InputError("Whisper transcribes, and cannot chat. Use llm.transcribe or /v1/audio/transcriptions.")
        if len(request.items) != 1:
            raise InputError(
                f"Whisper hears exactly one sound in a request, and this one has {len(request.items)}. "
                'Give one as multi_modal_data={"audio": ...}, or use llm.transcribe.'
            )
        if request.prompt is not None and START not in request.prompt:
            return replace(request, prompt=START + request.prompt)
        return request
