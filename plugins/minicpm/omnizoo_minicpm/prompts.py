"""What chat needs beyond the files of the checkpoint."""

from dataclasses import dataclass, replace
from types import MappingProxyType

from omnizoo.plugin import Item, Message, Options, PromptFormat, Request, ToolFormat, option

_PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ '<用户>' if message.role == 'user' else '<AI>' }}{{ '' + message.content }}"
    "{% endfor %}{% if add_generation_prompt %}<AI>{% endif %}"
)
_SPEECH_TEMPLATE = (
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}"
    "{% endfor %}{% if add_generation_prompt %}"
    "{{ '<|im_start|>assistant\n<|spk_bos|><|spk|><|spk_eos|><|tts_bos|>' }}{% endif %}"
)


class GroundingFormat(PromptFormat):
    """Users may point at a part of a picture."""

    typed_tokens = tuple(f"<{end}{name}>" for name in ("ref", "box", "quad", "point") for end in ("", "/"))


class PlainFormat(GroundingFormat):
    """Each turn follows a marker of ordinary text, and nothing ends it."""

    roles = ("user", "assistant")

    def template(self, request: Request) -> str:
        return self.checkpoint_template or _PLAIN_TEMPLATE


@dataclass(frozen=True, kw_only=True)
class OmniOptions(Options):
    omni_input: bool = option(False, "In chat, put nothing between a message's parts, and hear its sounds as one.")
    use_tts_template: bool = option(False, "In chat, use the speech template although there is no sound.")


class OmniFormat(GroundingFormat):
    """A conversation with any sound in it takes the speech template."""

    options = OmniOptions()
    tool_format = ToolFormat()
    typed_tokens = (*GroundingFormat.typed_tokens, "<unit>", "</unit>")
    unit_prefix = "<unit>"
    unit_options = MappingProxyType({"omni_input": True, "max_slice_nums": 1, "use_image_id": False})

    def arrange(self, request: Request) -> Request:
        options = _options(request)
        if not request.messages and options != OmniOptions():
            warning = "omni_input and use_tts_template apply to chat, and changed nothing in this raw prompt."
            return replace(request, warnings=(*request.warnings, warning))
        if not options.omni_input:
            return request
        groups = [tuple(item for item in message.items if item.kind == "audio") for message in request.messages]
        # Precomputed embeddings have no size, and nothing left to encode.
        return replace(request, joins=tuple(g for g in groups if len(g) > 1 and any(item.size for item in g)))

    def template(self, request: Request) -> str | None:
        speaks = _options(request).use_tts_template or any(item.kind == "audio" for item in request.items)
        return _SPEECH_TEMPLATE if speaks else self.checkpoint_template

    def content(self, message: Message, request: Request) -> str:
        separator = "" if _options(request).omni_input else self.part_separator
        return separator.join(part.placeholder if isinstance(part, Item) else part for part in message.parts)


def _options(request: Request) -> OmniOptions:
    assert isinstance(request.options, OmniOptions)
    return request.options
