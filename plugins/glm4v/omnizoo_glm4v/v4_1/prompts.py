"""How these models think and call tools. The turns are written by the checkpoint's template."""

from collections.abc import Collection

from omnizoo.plugin import PromptFormat, ReasoningFormat, TaggedParameters, ToolFormat

_BOX = ("<|begin_of_box|>", "<|end_of_box|>")


class BoxingFormat(PromptFormat):
    part_separator = ""

    def answer_tokens(self, special: Collection[str]) -> list[str]:
        """The tags round a final result."""
        return [token for token in _BOX if token in special]


class AlwaysThinkingFormat(BoxingFormat):
    """GLM-4.1V's. The answer ends at `</answer>`, which is a stop token."""

    reasoning_format = ReasoningFormat(name="glm45", answer_opening="<answer>")


class ToolCallingFormat(BoxingFormat):
    typed_tokens = ("/nothink",)
    reasoning_format = ReasoningFormat()
    tool_format = ToolFormat(
        parameters=TaggedParameters(
            before_name="",
            after_name="\n",
            before_key="<arg_key>",
            after_key="</arg_key>\n<arg_value>",
            after_value="</arg_value>\n",
            end="",
        )
    )
