"""Thoughts in a channel, tool calls in a syntax of their own, and what the published templates need mended."""

import re
from dataclasses import replace

from omnizoo.plugin import Message, QuotedParameters, ReasoningFormat, Request, ToolFormat
from omnizoo_gemma.common import TurnFormat

_THOUGHTS = re.compile(r"<\|channel>.*?(?:<channel\|>|\Z)|<channel\|>", re.DOTALL)
_OUTSIDE_TURNS = re.compile(r"(?<=<turn\|>\n)(?!\s*<\|turn>)")


class ChannelFormat(TurnFormat):
    reasoning_format = ReasoningFormat(name="gemma4", opening="<|channel>thought\n", closing="<channel|>")
    tool_format = ToolFormat(
        opening="<|tool_call>",
        closing="<tool_call|>",
        result_opening="<|tool_response>",
        result_closing="<tool_response|>",
        separator="",
        parameters=QuotedParameters(before_name="call:", quote='<|"|>'),
    )

    def arrange(self, request: Request) -> Request:
        """Earlier answers lose their thoughts. A template would not find the tags, which the core keeps as text."""
        request = super().arrange(request)
        count = len(request.messages) - (not request.add_generation_prompt)
        earlier, continued = request.messages[:count], request.messages[count:]
        return replace(request, messages=(*map(_without_thoughts, earlier), *continued))

    def render(self, request: Request, template_source: str | None = None) -> str:
        """After a call that came with text, the published templates close the model's turn and open no other."""
        text, opening = super().render(request, template_source), "<|turn>model\n"
        if not any(message.fields.get("tool_calls") for message in request.messages):
            return text
        text = _OUTSIDE_TURNS.sub(opening, text)
        return text if request.add_generation_prompt else text.removesuffix(opening)


def _without_thoughts(message: Message) -> Message:
    if message.role != "assistant":
        return message
    return replace(message, parts=tuple(_THOUGHTS.sub("", p) if isinstance(p, str) else p for p in message.parts))
