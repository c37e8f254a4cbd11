"""OpenAI's Responses API: its items as a chat's messages, and the answer as its items and events."""

import time
import uuid
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field

from omnizoo.media.urls import decode_data_url
from omnizoo.protocol.body import Body, only
from omnizoo.protocol.errors import RequestError, in_field
from omnizoo.protocol.responses import Json
from omnizoo.protocol.translation import Block, Recalled, Reteller, TranslatedRequest, Translation, entries

_LOGPROBS = "message.output_text.logprobs"
_STREAMS = {"thoughts": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
_ECHOED = (
    *("instructions", "previous_response_id", "max_output_tokens", "temperature", "top_p", "top_logprobs"),
    *("tools", "tool_choice", "parallel_tool_calls", "metadata"),
)
_TEXT_FILES = ("data:text/", "data:application/json")


class _Item(Body):
    type: str | None = None
    id: str | None = None
    status: str | None = None

    @abstractmethod
    def add_to(self, chat: Translation, place: str) -> None: ...


class _Message(_Item):
    role: Literal["user", "assistant", "system", "developer"]
    content: Any
    phase: str | None = None

    def add_to(self, chat: Translation, place: str) -> None:
        chat.turn(self.role, place)
        _add_parts(chat, self.content, f"{place}.content")


class _Thoughts(_Item):
    content: list[dict[str, Any]] = []
    summary: list[dict[str, Any]] = []
    encrypted_content: str | None = None

    def add_to(self, chat: Translation, place: str) -> None:
        for part in self.content or self.summary:
            chat.add_thoughts(_text_of(part, place), place)
        if self.encrypted_content and not self.content:
            chat.warn("Another server's encrypted_content cannot be read here, so those thoughts were left out.")


class _Call(_Item):
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str
    caller: Any = None

    def add_to(self, chat: Translation, place: str) -> None:
        chat.add_call(self.call_id, _full_name(self.namespace, self.name), self.arguments, place)


class _Result(_Item):
    call_id: str | None = None
    output: Any
    name: str | None = None
    namespace: str | None = None
    caller: Any = None

    def add_to(self, chat: Translation, place: str) -> None:
        chat.turn("tool", place, tool_call_id=self.call_id)
        _add_parts(chat, self.output, f"{place}.output")


class _Function(Body):
    type: str
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    output_schema: Any = None  # of what the client's own code returns
    allowed_callers: Any = only(["direct"], because="the server runs no programs")
    defer_loading: Any = only(False, because="there is no search for tools")

    def for_chat(self, namespace: "_Namespace | None" = None) -> Json:
        description = " ".join(filter(None, [namespace.description if namespace else None, self.description])) or None
        named = {"name": _full_name(namespace.name if namespace else None, self.name), "description": description}
        return {"type": "function", "function": named | {"parameters": self.parameters, "strict": self.strict}}


class _Namespace(Body):
    type: str
    name: str
    description: str | None = None
    tools: list[Any]


_ITEMS: dict[str, type[_Item]] = {
    "message": _Message,
    "reasoning": _Thoughts,
    "function_call": _Call,
    "function_call_output": _Result,
}
_TOOLS: dict[str, type[Body]] = {"function": _Function, "namespace": _Namespace}


class Reasoning(Body):
    effort: str | None = None
    summary: str | None = None
    generate_summary: str | None = None
    context: Any = only("auto", because="the chat template decides which thoughts stay")
    mode: Any = only("standard", because="the model has one")


class TextOptions(Body):
    format: dict[str, Any] = {"type": "text"}
    verbosity: Any = only("medium", because="the model has no such control, though a prompt can ask for brevity")


class ResponsesRequest(TranslatedRequest):
    NAMES = {
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "response_format": "text.format",
        "reasoning_effort": "reasoning.effort",
    }

    input: Any = Field(None, description="A string, or a list of items.")
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: int | None = None
    reasoning: Reasoning = Reasoning()
    text: TextOptions = TextOptions()
    tools: list[Any] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    include: list[str] = []
    top_logprobs: int = 0
    metadata: dict[str, Any] = {}

    # These change no answer here.
    stream_options: Any = None
    client_metadata: Any = None
    storage_routing: Any = None
    max_tool_calls: Any = None
    access_programs: Any = None

    background: Any = only(False, because="a request ends when its client leaves")
    background_options: Any = only({}, because="a request ends when its client leaves")
    conversation: Any = only(because="previous_response_id continues a conversation here")
    prompt: Any = only(because="no prompts are stored")
    truncation: Any = only("disabled", because="prompts are never cut")
    context_management: Any = only([], because="prompts are never cut")
    image: Any = only({}, {"context_compression": "auto"}, {"context_compression": "disabled"})

    def reteller(self, recalled: Recalled) -> Reteller:
        return _ResponseReteller(self, self.store and not recalled.unstored_because)

    def _fill(self, chat: Translation, recalled: Recalled) -> None:
        if not (self.input or recalled.items):
            raise RequestError("input must be a string, or a list of at least one item.", "input")
        if self.instructions:
            chat.turn("system", "instructions")
            chat.add(self.instructions, "instructions")
        earlier = [(item, "previous_response_id") for item in recalled.items]
        for item, place in (*earlier, *entries(as_items(self.input), "input")):
            chat.read_typed(_ITEMS, item, place, "message").add_to(chat, place)
        kind, effort = self.text.format.get("type"), self.reasoning.effort
        schema = {key: value for key, value in self.text.format.items() if key != "type"}
        chat.body |= {
            "max_tokens": self.max_output_tokens,
            "tools": list(self._functions(chat)) or None,
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "logprobs": _LOGPROBS in self.include or bool(self.top_logprobs),
            "top_logprobs": self.top_logprobs,
        }
        if self.text.format != {"type": "text"}:
            chat.body["response_format"] = {"type": kind, **({kind: schema} if kind == "json_schema" else schema)}
        chat.ask_to_think(None if effort in (None, "none") else "reasoning.effort", reasoning_effort=effort)
        if {self.reasoning.summary, self.reasoning.generate_summary} - {None, "auto", "none"}:
            chat.warn("reasoning.summary has no effect: thoughts come whole, as the content of a reasoning item.")
        if self.store and recalled.unstored_because:
            chat.warn(f"The response is not stored: {recalled.unstored_because}.")

    def _functions(self, chat: Translation) -> Iterator[Json]:
        for given, place in entries(self.tools, "tools"):
            kind = given.get("type") if isinstance(given, dict) else None
            if kind == "custom":
                raise RequestError(
                    f"{place} is a custom tool, but a call's arguments are JSON here. Make it a function with a "
                    "parameter of type string. Codex offers none to a model whose name is not one of OpenAI's.",
                    place,
                )
            if kind == "web_search" and "external_web_access" in given:  # Codex offers it to every model
                chat.warn(f"{place} was left out: the server has no web_search.")
            elif isinstance(tool := chat.read_typed(_TOOLS, given, place), _Function):
                yield tool.for_chat()
            elif isinstance(tool, _Namespace):
                for member in entries(tool.tools, f"{place}.tools"):
                    yield chat.read_typed({"function": _Function}, *member).for_chat(tool)


def as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given or []


def response_id_of(item_id: str) -> str:
    """An item's id is `KIND_RESPONSE_NUMBER`, so the store needs no index of items."""
    return "resp_" + item_id.partition("_")[2].partition("_")[0]


def error_event(error: Json, sequence_number: int) -> Json:
    """OpenAI's client raises only for an event that has `error`."""
    fields = {"code": str(error["code"]), "message": error["message"], "param": error["param"]}
    return {"type": "error", **fields, "sequence_number": sequence_number, "error": error}


def _full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def _add_parts(chat: Translation, content: Any, place: str) -> None:
    """Chat reads these parts itself, but for files of text."""
    for part, where in entries(content, place):
        if isinstance(part, dict):
            if part.get("file_id"):
                raise RequestError(f"{where}: no files are stored here, so send a data URL for its file_id.", where)
            if part.get("type") in ("input_text", "output_text"):
                part = _text_of(part, where)
            elif isinstance(data := part.get("file_data"), str) and data.startswith(_TEXT_FILES):
                part = _read_text_file(data, where)
        chat.add(part, where)


def _text_of(part: Json, place: str) -> str:
    if not isinstance(text := part.get("text"), str):
        raise RequestError(f"{place} needs a string as its text.", place)
    return text


def _read_text_file(url: str, place: str) -> str:
    try:
        with in_field(place):
            return decode_data_url(url).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise RequestError(f"{place}: the file is not in UTF-8. Convert it.", place) from None


class _ResponseReteller(Reteller):
    def __init__(self, request: ResponsesRequest, is_stored: bool) -> None:
        super().__init__()
        self._request, self._is_stored = request, is_stored
        self._num_told_logprobs = 0

    def _begin(self, chat: Json) -> Iterator[Json]:
        self.whole = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": chat["created"],
            "model": chat["model"],
            "status": "in_progress",
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            **{name: getattr(self._request, name) for name in _ECHOED},
            "reasoning": {"effort": self._request.reasoning.effort, "summary": None},
            "text": {"format": self._request.text.format},
            "store": self._is_stored,
            "items": chat["items"],
            "output": [],
            "warnings": [],
        }
        for name in ("created", "in_progress"):
            yield _event(name, response={**self.whole, "output": [], "warnings": []})

    def _open_block(self, block: Block) -> Iterator[Json]:
        prefix = {"thoughts": "rs", "text": "msg", "call": "fc"}[block.kind]
        index = len(self.whole["output"])
        item: Json = {"id": f"{self.whole['id'].replace('resp', prefix)}_{index}", "status": "in_progress"}
        if block.kind == "call":
            item |= {"type": "function_call", "call_id": block.id, "arguments": "", **self._names(block.name)}
        elif block.kind == "text":
            item |= {"type": "message", "role": "assistant", "content": []}
        else:
            item |= {"type": "reasoning", "summary": [], "content": []}
        self.whole["output"].append(item)
        yield _event("output_item.added", output_index=index, item=dict(item))
        if block.kind != "call":
            yield self._in_item("content_part.added", block, part=_part(block, []))

    def _extend_block(self, block: Block, text: str) -> Iterator[Json]:
        more = {}
        if block.kind == "text":
            more["logprobs"], self._num_told_logprobs = self._logprobs[self._num_told_logprobs :], len(self._logprobs)
        yield self._in_item(f"{_STREAMS[block.kind]}.delta", block, delta=text, **more)

    def _close_block(self, block: Block, is_cut: bool) -> Iterator[Json]:
        item, done = self.whole["output"][-1], f"{_STREAMS[block.kind]}.done"
        if block.kind == "call":
            item |= {"status": "completed", "arguments": block.text}
            yield self._in_item(done, block, name=item["name"], arguments=block.text)
        else:
            part = _part(block, self._logprobs[:])
            item |= {"status": "incomplete" if is_cut else "completed", "content": [part]}
            yield self._in_item(done, block, **{key: part[key] for key in ("text", "logprobs") if key in part})
            yield self._in_item("content_part.done", block, part=part)
        yield _event("output_item.done", output_index=len(self.whole["output"]) - 1, item=item)

    def _end(self, usage: Json, is_cut: bool, stop_reason: str | int | None) -> Iterator[Json]:
        self.whole["status"] = "incomplete" if is_cut else "completed"
        self.whole |= (
            {"incomplete_details": {"reason": "max_output_tokens"}} if is_cut else {"completed_at": int(time.time())}
        )
        self.whole["usage"] = {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": {**usage["prompt_tokens_details"], "cache_write_tokens": 0},
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": usage["completion_tokens_details"],
            "total_tokens": usage["total_tokens"],
        }
        yield _event(self.whole["status"], response=self.whole)

    def _in_item(self, name: str, block: Block, /, **fields: Any) -> Json:
        output = self.whole["output"]
        place = {"item_id": output[-1]["id"], "output_index": len(output) - 1}
        return _event(name, **place, **({} if block.kind == "call" else {"content_index": 0}), **fields)

    def _names(self, full_name: str) -> Json:
        for tool in self._request.tools:
            for member in tool["tools"] if tool["type"] == "namespace" else ():
                if _full_name(tool["name"], member["name"]) == full_name:
                    return {"namespace": tool["name"], "name": member["name"]}
        return {"name": full_name}


def _event(name: str, /, **fields: Any) -> Json:
    return {"type": f"response.{name}", **fields}


def _part(block: Block, logprobs: list[Json]) -> Json:
    more = {"annotations": [], "logprobs": logprobs} if block.kind == "text" else {}
    return {"type": _STREAMS[block.kind], "text": block.text, **more}
