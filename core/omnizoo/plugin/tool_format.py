"""How a model writes a call to a tool."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """A call is three lines: `opening`, `{"name": ..., "arguments": {...}}` and `closing`.

    Where the chat template has no place for them, a tool's result is written likewise, in a message of the user's.
    """

    opening: str = "<tool_call>"
    closing: str = "</tool_call>"
    result_opening: str = "<tool_response>"
    result_closing: str = "</tool_response>"
    arguments_key: str = "arguments"
