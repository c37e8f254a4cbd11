"""Chats in the checkpoint's own template, which also tells how the model thinks and calls tools."""

from functools import cached_property

from omnizoo.plugin import InputError, PromptFormat, ReasoningFormat, Request, TaggedParameters, ToolFormat

_THOUGHTS, _CALLS, _TAGGED = ReasoningFormat(), ToolFormat(), TaggedParameters()


class TextFormat(PromptFormat):
    adds_bos_to_chats = False

    @cached_property
    def reasoning_format(self) -> ReasoningFormat | None:  # type: ignore[override]
        template, files = self.checkpoint_template or "", self.checkpoint.tokenizer_files
        if _THOUGHTS.opening in template or _THOUGHTS.closing in template:
            return _THOUGHTS
        return _THOUGHTS if f'"{_THOUGHTS.closing}"' in files.text("tokenizer.json") else None

    @cached_property
    def tool_format(self) -> ToolFormat | None:  # type: ignore[override]
        if _CALLS.opening not in (template := self.checkpoint_template or ""):
            return None
        return ToolFormat(parameters=_TAGGED) if _TAGGED.before_key in template else _CALLS

    def render(self, request: Request, template_source: str | None = None) -> str:
        # Tools get this far only if the template describes them itself, and so asks for calls in its own format.
        source = template_source or self.template(request)
        if source and request.template_variables.get("tools") and _CALLS.opening not in source:
            raise InputError(
                f"This chat template asks for tool calls in a format without {_CALLS.opening}, which cannot be parsed. "
                "Pass a chat_template that does not read `tools`, and the model is told a format that can."
            )
        return super().render(request, template_source)
