"""How a family turns messages into text, and which tokenizer reads it."""

from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from types import MappingProxyType
from typing import Any

from tokenizers import AddedToken, Tokenizer

from omnizoo.checkpoint import Checkpoint
from omnizoo.plugin.options import Options
from omnizoo.plugin.reasoning_format import ReasoningFormat
from omnizoo.plugin.request import Item, Message, Request
from omnizoo.plugin.template import compile_template
from omnizoo.plugin.tool_format import ToolFormat
from omnizoo.types import CheckpointError, InputError

SPLIT = "\ud801"
"""Put this in rendered text to have the two sides tokenised apart. A lone surrogate, it is in no valid text."""


class PromptFormat:
    """The checkpoint's Jinja template and its tokenizer.json. A family overrides the steps that differ.

    By the time users' text reaches `content`, the core has marked any special tokens in it, so that they stay text.
    The marks survive joining and trimming.
    """

    options: Options = Options()
    roles: tuple[str, ...] = ("system", "user", "assistant", "tool")
    typed_tokens: tuple[str, ...] = ()
    """Special tokens that users are meant to type in chat, such as those round a box."""
    adds_bos_to_chats: bool = True
    """Whether a chat gets what the tokenizer puts before a raw prompt, where the template has not written it."""
    part_separator = "\n"
    """Joins a message's parts, where the template takes plain strings."""
    tool_format: ToolFormat | None = None
    """How the model has learnt to call tools. Without one it is told the default format."""
    reasoning_format: ReasoningFormat | None = None
    """How the model marks its thoughts, which in chat then come apart from its answer."""
    unit_prefix: str | None = None
    """Opens each unit of a video with `use_audio`: a frame, as an image, and then its second of sound.

    It starts the frame's `Item.placeholder`. None if the model has not learnt such units, which are then refused.
    """
    unit_options: Mapping[str, Any] = MappingProxyType({})
    """Processor options for a request with units. They override the engine's, and yield to the request's."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint

    @cached_property
    def tokenizer_config(self) -> dict[str, Any]:
        return self.checkpoint.tokenizer_files.json("tokenizer_config.json")

    @cached_property
    def named_tokens(self) -> dict[str, str]:
        """`bos_token`, `eos_token` and the like."""
        named = {**self.checkpoint.tokenizer_files.json("special_tokens_map.json"), **self.tokenizer_config}
        tokens = {key: value.get("content") if isinstance(value, dict) else value for key, value in named.items()}
        return {key: value for key, value in tokens.items() if key.endswith("_token") and isinstance(value, str)}

    @cached_property
    def checkpoint_template(self) -> str | None:
        return self.checkpoint.chat_template()

    def load_tokenizer(self) -> Tokenizer:
        """The core adds the tokens that only tokenizer_config.json lists."""
        files = self.checkpoint.tokenizer_files
        text = files.text("tokenizer.json")
        try:
            return Tokenizer.from_str(text)
        except Exception as error:
            raise CheckpointError(f"tokenizer.json of {files.name} cannot be read: {error}") from None

    def added_tokens(self) -> dict[int, AddedToken]:
        """The tokens that tokenizer_config.json lists, by id."""
        flags = ("single_word", "lstrip", "rstrip", "normalized", "special")
        return {
            int(number): AddedToken(token["content"], **{flag: token[flag] for flag in flags if flag in token})
            for number, token in self.tokenizer_config.get("added_tokens_decoder", {}).items()
        }

    def answer_tokens(self, special: Collection[str]) -> Iterable[str]:
        """Those of the tokenizer's `special` tokens that are part of what the model says, such as a document's tags.

        They stay in answers under `skip_special_tokens`, users may type them, and a grammar may write them.
        """
        return ()

    def arrange(self, request: Request) -> Request:
        """Rules that need the whole request: wrap a bare prompt in a chat, join sounds, warn, or refuse."""
        return request

    def template(self, request: Request) -> str | None:
        """The Jinja source to render this chat with, unless the user gave one."""
        return self.checkpoint_template

    def content(self, message: Message, request: Request) -> str:
        """A message as one string, for a template that takes no parts."""
        return self.part_separator.join(part.placeholder if isinstance(part, Item) else part for part in message.parts)

    def parts(self, message: Message, request: Request) -> str | list[dict[str, Any]]:
        """A message for a template that takes parts. It may be one string, where the template takes that too."""
        return [self.part(part) for part in message.parts or ("",)]

    def part(self, part: str | Item) -> dict[str, Any]:
        """One part, for a template that takes parts."""
        return {"type": part.kind} if isinstance(part, Item) else {"type": "text", "text": part}

    def render(self, request: Request, template_source: str | None = None) -> str:
        """A chat as text, with a placeholder for each item."""
        source = template_source or self.template(request)
        if source is None:
            raise InputError("This checkpoint has no chat template. Pass chat_template, or use generate.")
        template = compile_template(source)
        if unread := sorted(set(request.template_variables) - template.variables):
            raise InputError(
                f"The chat template does not read {unread[0]!r}. Remove it, or pass another chat_template."
            )

        def content(message: Message) -> str | list[dict[str, Any]]:
            if template.takes_parts(message.role):
                return self.parts(message, request)
            return self.content(message, request)

        messages = [
            {**message.fields, "role": message.role, "content": content(message)} for message in request.messages
        ]
        variables = {"add_generation_prompt": request.add_generation_prompt, **request.template_variables}
        return template.render(messages, {**self.named_tokens, **variables})
