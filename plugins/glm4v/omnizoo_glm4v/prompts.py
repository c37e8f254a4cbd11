"""The chat format, which the authors keep in their tokenizer's code rather than in a template."""

from dataclasses import replace

from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing

from omnizoo.plugin import SPLIT, CheckpointError, Message, PromptFormat, Request
from omnizoo_glm4v.tokenizer import from_tiktoken

_PREFIX = ("[gMASK]", "<sop>")
_TEMPLATE = (
    "{% for message in messages if message.content %}"
    "<|{{ 'observation' if message.role == 'tool' else message.role }}|>\n" + SPLIT + "{{ message.content }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


class GlmFormat(PromptFormat):
    roles = (*PromptFormat.roles, "observation")

    def load_tokenizer(self) -> Tokenizer:
        ids = {token.content: number for number, token in self.added_tokens().items()}
        if missing := [token for token in _PREFIX if token not in ids]:
            raise CheckpointError(f"tokenizer_config.json does not list {missing[0]}. Copy the base model's file.")
        tokenizer = from_tiktoken(self.checkpoint.tokenizer_files.text("tokenizer.model"))
        tokenizer.post_processor = TemplateProcessing(
            single=[*_PREFIX, "$A"], special_tokens=[(token, ids[token]) for token in _PREFIX]
        )
        return tokenizer

    def arrange(self, request: Request) -> Request:
        """A prompt that has a picture but no placeholder is a user's message about it."""
        prompt, items = request.prompt, request.items
        if prompt is None or not items or items[0].placeholder in prompt:
            return request
        warnings = request.warnings
        if typed := [token.content for token in self.added_tokens().values() if token.content in prompt]:
            warnings += (
                f"The prompt has no {items[0].placeholder}, so it was taken as a user's message, and {typed[0]} in it "
                "as plain text. To write the roles yourself, add the placeholder.",
            )
        message = Message(role="user", parts=(*items, prompt))
        return replace(request, prompt=None, messages=(message,), warnings=warnings)

    def template(self, request: Request) -> str:
        return _TEMPLATE

    def content(self, message: Message, request: Request) -> str:
        """The picture comes first, whatever the order of the parts."""
        texts = [part for part in message.parts if isinstance(part, str) and part]
        return "".join(item.placeholder for item in message.items) + self.part_separator.join(texts)
