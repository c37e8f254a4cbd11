"""How a model writes a call to a tool."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class TaggedParameters:
    """A call that is not JSON: the tool's name, then each argument between tags. A string is bare, all else is JSON.

    In order: `before_name` NAME `after_name`, for each argument `before_key` KEY `after_key` VALUE `after_value`, and
    `end`. Together they are all the text between the call's opening and its closing, line breaks included.
    """

    before_name: str = "\n<function="
    after_name: str = ">\n"
    before_key: str = "<parameter="
    after_key: str = ">\n"
    after_value: str = "\n</parameter>\n"
    end: str = "</function>\n"


@dataclass(frozen=True, kw_only=True)
class QuotedParameters:
    """A call that is `before_name` NAME and then one object, such as `{days:[1,2],to:QUOTE text QUOTE}`.

    It differs from JSON in that keys are bare, no spaces are added, and a string has no escapes between its `quote`s.
    """

    quote: str
    before_name: str = ""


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
    parameters: TaggedParameters | QuotedParameters | None = None
    """What stands between `opening` and `closing` instead of the line of JSON."""
    separator: str = "\n"
    """Between two calls."""
