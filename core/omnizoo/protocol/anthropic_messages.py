"""Anthropic's Messages API: its blocks as a chat's messages, and the answer as its blocks and events."""

import base64
import json
import uuid
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, Literal

from pydantic import Field

from omnizoo.protocol.body import Body, only
from omnizoo.protocol.errors import RequestError
from omnizoo.protocol.responses import Json
from omnizoo.protocol.translation import Block, Recalled, Reteller, TranslatedRequest, Translation, entries

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_SIGNATURE = "omnizoo:"
"""Clients send back only thoughts that are signed. Those that are not displayed follow it, in base64."""
_BILLING = "x-anthropic-billing-header:"
"""Claude Code begins its system prompt so. It is not for the model, and would spoil every cached prefix."""
_KEEP_THOUGHTS = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
_NO_CITATIONS = "the model does not cite"


class _Block(Body):
    type: str
    cache_control: Any = None  # every prefix is cached anyway

    @abstractmethod
    def add_to(self, chat: Translation, place: str) -> None: ...


class _Text(_Block):
    text: str
    citations: Any = None  # of an earlier answer

    def add_to(self, chat: Translation, place: str) -> None:
        if not (place == "system[0]" and self.text.startswith(_BILLING) and "\n" not in self.text.strip()):
            chat.add(self.text, place)


class _Source(Body):
    type: Literal["base64", "url", "text", "content"]
    media_type: str | None = None  # the format is judged from the bytes
    data: str | None = None
    url: str | None = None
    content: Any = None


class _Image(_Block):
    source: Any
    pages: Any = None  # as a part of a chat has
    transformations: Any = only({}, {"oversized_image": "downsize"}, because="the model's processor sizes images")

    def add_to(self, chat: Translation, place: str) -> None:
        source = chat.read(_Source, self.source, where := f"{place}.source")
        key = source.type if source.type in ("url", "content") else "data"
        if (given := getattr(source, key)) is None:
            raise RequestError(f"{where}.{key} is required.", f"{where}.{key}")
        if source.type in ("text", "content"):
            if self.pages is not None:
                raise RequestError(f"{place}.pages needs a file as the source.", f"{place}.pages")
            _add_blocks(chat, given, f"{where}.{key}", {"text": _Text, "image": _Image})
        else:  # a PDF counts as images
            url = given if key == "url" else f"data:;base64,{given}"
            chat.add({"type": "image", "image": url, "pages": self.pages}, place)


class _Document(_Image):
    title: str = ""
    context: str = ""
    citations: Any = only({}, {"enabled": False}, because=_NO_CITATIONS)

    def add_to(self, chat: Translation, place: str) -> None:
        for text in filter(None, (self.title, self.context)):
            chat.add(text, place)
        super().add_to(chat, place)


class _SearchResult(_Block):
    title: str
    source: str
    content: list[Any]
    citations: Any = only({}, {"enabled": False}, because=_NO_CITATIONS)

    def add_to(self, chat: Translation, place: str) -> None:
        chat.add(f"{self.title} ({self.source})", place)
        _add_blocks(chat, self.content, f"{place}.content", {"text": _Text})


class _Thinking(_Block):
    thinking: str
    signature: str = ""

    def add_to(self, chat: Translation, place: str) -> None:
        text = self.thinking
        if not text and self.signature.startswith(_SIGNATURE):
            with suppress(ValueError):
                text = base64.b64decode(self.signature.removeprefix(_SIGNATURE), validate=True).decode()
        if text:
            chat.add_thoughts(text, place)
        elif self.signature:
            chat.warn("Another server's hidden thoughts cannot be read here, so they were left out.")


class _RedactedThinking(_Thinking):
    thinking: str = ""
    signature: str = Field(alias="data")


class _ToolUse(_Block):
    id: str
    name: str
    input: dict[str, Any]
    caller: Any = None

    def add_to(self, chat: Translation, place: str) -> None:
        chat.add_call(self.id, self.name, self.input, place)


class _ToolResult(_Block):
    tool_use_id: str
    content: Any = None
    is_error: bool = False
    status: Any = only("completed", "failed", because="the model waits for each result")

    def add_to(self, chat: Translation, place: str) -> None:
        chat.turn("tool", place, tool_call_id=self.tool_use_id)
        if self.is_error or self.status == "failed":
            chat.add("The call failed.", place)
        _add_blocks(chat, self.content, f"{place}.content", _CONTENT)


_CONTENT: dict[str, type[_Block]] = {
    "text": _Text,
    "image": _Image,
    "document": _Document,
    "search_result": _SearchResult,
}
_BLOCKS_BY_ROLE: dict[str, Mapping[str, type[_Block]]] = {
    "system": {"text": _Text},
    "user": {**_CONTENT, "tool_result": _ToolResult},
    "assistant": {"text": _Text, "thinking": _Thinking, "redacted_thinking": _RedactedThinking, "tool_use": _ToolUse},
}


def _add_blocks(
    chat: Translation, content: Any, place: str, kinds: Mapping[str, type[_Block]], role: str | None = None
) -> None:
    """Without `role`, to the last turn."""
    for given, where in entries(content, place):
        block = chat.read_typed(kinds, {"type": "text", "text": given} if isinstance(given, str) else given, where)
        if role and not isinstance(block, _ToolResult):
            chat.turn(role, place)
        block.add_to(chat, where)


class _Message(Body):
    role: Literal["user", "assistant", "system"]
    content: Any
    clear_at: Any = only("never", because="prompts are never cut")
    output_config: Any = only({}, because="only the request has one")


class _Tool(Body):
    type: str | None = None
    name: str
    description: str | None = None
    input_schema: dict[str, Any]
    input_examples: list[Any] = []
    strict: bool | None = None
    cache_control: Any = None
    eager_input_streaming: Any = None
    allowed_callers: Any = only(["direct"], because="the server runs no programs")
    # Claude Code needs this refusal: only then does it send all its tools.
    defer_loading: Any = only(False, because="there is no search for tools")

    def for_chat(self) -> Json:
        examples = [f"Example: {json.dumps(example, ensure_ascii=False)}" for example in self.input_examples]
        named = {"name": self.name, "description": "\n".join(filter(None, [self.description, *examples])) or None}
        return {"type": "function", "function": named | {"parameters": self.input_schema, "strict": self.strict}}


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def for_chat(self) -> Any:
        return {"any": "required", "tool": {"type": "function", "name": self.name}}.get(self.type, self.type)


class ThinkingOptions(Body):
    type: Literal["enabled", "adaptive", "disabled"] = "disabled"
    budget_tokens: int | None = None
    display: str | None = Field(default=None, description="Unless it is omitted, thoughts come whole.")


class OutputFormat(Body):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(Body):
    effort: str | None = None
    format: OutputFormat | None = None
    task_budget: Any = only(because="max_tokens is the only budget")


class CountTokensRequest(TranslatedRequest):
    NAMES = {
        "messages": "messages",
        "stop": "stop_sequences",
        "response_format": "output_config.format",
        "enable_thinking": "thinking",
        "reasoning_effort": "output_config.effort",
        "thinking_token_budget": "thinking.budget_tokens",
    }

    messages: Any = Field(description="A list of messages.")
    system: Any = None
    max_tokens: int | None = None
    stop_sequences: list[str] | None = None
    tools: list[Any] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: ThinkingOptions = ThinkingOptions()
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = Field(None, description="The older place of output_config.format.")

    # These change no answer here.
    cache_control: Any = None
    diagnostics: Any = None
    inference_geo: Any = None
    speed: Any = None
    user_profile_id: Any = None
    workspace_id: Any = None

    container: Any = only(because="the server runs no programs")
    mcp_servers: Any = only([], because="the server calls no tools itself")
    context_management: Any = only({}, {"edits": []}, _KEEP_THOUGHTS, because="prompts are never cut")
    compaction: Any = only(because="prompts are never cut")
    thread: Any = only(because="no messages are stored")
    resumption: Any = only(because="no messages are stored")

    def reteller(self, recalled: Recalled) -> Reteller:
        return _MessageReteller(self.max_tokens, self.thinking.display == "omitted")

    def _fill(self, chat: Translation, recalled: Recalled) -> None:
        if not isinstance(self.messages, list) or not self.messages:
            raise RequestError("messages must be a list of at least one message.", "messages")
        _add_blocks(chat, self.system or None, "system", _BLOCKS_BY_ROLE["system"], "system")
        if chat.messages and not chat.messages[0]["content"]:
            chat.take_back()
        for given, place in entries(self.messages, "messages"):
            message = chat.read(_Message, given, place)
            _add_blocks(chat, message.content, f"{place}.content", _BLOCKS_BY_ROLE[message.role], message.role)
        last = chat.messages[-1] if chat.messages else {}
        if last == {"role": "assistant", "content": []}:
            chat.take_back()
        elif last.get("role") == "assistant" and last["content"] and "tool_calls" not in last:
            chat.body |= {"continue_final_message": True, "add_generation_prompt": False}
        tools = [chat.read_typed({"custom": _Tool}, *tool, "custom") for tool in entries(self.tools, "tools")]
        chat.body |= {
            "max_tokens": self.max_tokens,
            "stop": self.stop_sequences,
            "tools": [tool.for_chat() for tool in tools] or None,
            "tool_choice": self.tool_choice.for_chat(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
        }
        if form := self.output_config.format or self.output_format:
            chat.body["response_format"] = {"type": "json_schema", "json_schema": {"schema": form.json_schema}}
        thinks, effort, budget = (
            self.thinking.type != "disabled",
            self.output_config.effort,
            self.thinking.budget_tokens,
        )
        if thinks:
            chat.ask_to_think("thinking", enable_thinking=True, reasoning_effort=effort, thinking_token_budget=budget)
        else:
            chat.ask_to_think(None, enable_thinking=False)
            if effort:
                chat.warn("output_config.effort has no effect without thinking.")


class MessagesRequest(CountTokensRequest):
    max_tokens: int


def error_body(error: Json) -> Json:
    """Of one in OpenAI's shape."""
    kind = _ERROR_TYPES.get(error["code"], "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": error["message"], "param": error["param"]}}


class _MessageReteller(Reteller):
    def __init__(self, max_tokens: int | None, hides_thoughts: bool) -> None:
        super().__init__()
        self._max_tokens, self._hides_thoughts = max_tokens, hides_thoughts

    def _begin(self, chat: Json) -> Iterator[Json]:
        self.whole = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": chat["model"],
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(chat["usage"]),
            "items": chat["items"],
            "warnings": [],
        }
        yield {"type": "message_start", "message": {**self.whole, "content": [], "warnings": []}}

    def _open_block(self, block: Block) -> Iterator[Json]:
        empty: dict[str, Json] = {
            "thoughts": {"type": "thinking", "thinking": "", "signature": ""},
            "text": {"type": "text", "text": ""},
            "call": {"type": "tool_use", "id": block.id.replace("call_", "toolu_"), "name": block.name, "input": {}},
        }
        self.whole["content"].append(dict(empty[block.kind]))
        yield self._in_block("start", content_block=empty[block.kind])

    def _extend_block(self, block: Block, text: str) -> Iterator[Json]:
        if block.kind == "call":
            yield self._in_block("delta", delta={"type": "input_json_delta", "partial_json": text})
        elif block.kind == "text" or not self._hides_thoughts:
            key = self.whole["content"][-1]["type"]
            yield self._in_block("delta", delta={"type": f"{key}_delta", key: text})

    def _close_block(self, block: Block, is_cut: bool) -> Iterator[Json]:
        content = self.whole["content"][-1]
        if block.kind == "thoughts":
            displayed, hidden = ("", block.text) if self._hides_thoughts else (block.text, "")
            content |= {"thinking": displayed, "signature": _SIGNATURE + base64.b64encode(hidden.encode()).decode()}
            yield self._in_block("delta", delta={"type": "signature_delta", "signature": content["signature"]})
        else:
            content |= {"text": block.text} if block.kind == "text" else {"input": json.loads(block.text)}
        yield self._in_block("stop")

    def _end(self, usage: Json, is_cut: bool, stop_reason: str | int | None) -> Iterator[Json]:
        sequence = None
        if is_cut:
            is_full = stop_reason is None and usage["completion_tokens"] != self._max_tokens
            reason = "model_context_window_exceeded" if is_full else "max_tokens"
        elif self._open and self._open.kind == "call":
            reason = "tool_use"
        else:
            reason, sequence = ("stop_sequence", stop_reason) if isinstance(stop_reason, str) else ("end_turn", None)
        delta = {"stop_reason": reason, "stop_sequence": sequence}
        self.whole |= {**delta, "usage": _usage(usage)}
        yield {"type": "message_delta", "delta": delta, "usage": _usage(usage), "warnings": self.whole["warnings"]}
        yield {"type": "message_stop"}

    def _in_block(self, name: str, **fields: Any) -> Json:
        return {"type": f"content_block_{name}", "index": len(self.whole["content"]) - 1, **fields}


def _usage(of_chat: Json) -> Json:
    """Here the cached tokens are no part of the input's."""
    cached = of_chat["prompt_tokens_details"]["cached_tokens"]
    return {
        "input_tokens": of_chat["prompt_tokens"] - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": of_chat["completion_tokens"],
        "output_tokens_details": {"thinking_tokens": of_chat["completion_tokens_details"]["reasoning_tokens"]},
    }
