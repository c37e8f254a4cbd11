"""What the other chat APIs share: a request is read as a chat completion, whose answer is then retold in blocks."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, TypeVar

from omnizoo.fields import shown
from omnizoo.protocol.body import Body
from omnizoo.protocol.errors import RequestError, error_response
from omnizoo.protocol.requests import ChatCompletionRequest
from omnizoo.protocol.responses import Json
from omnizoo.quota import BusyError
from omnizoo.types import InputError

B = TypeVar("B", bound=Body)

_MOST_WARNINGS = 16
# Their results would have no place in the reply.
_CHAT_ONLY = (
    *("n", "modalities", "audio", "functions", "function_call", "logprobs", "top_logprobs", "prompt_logprobs"),
    *("return_token_ids", "include_reasoning", "stream_options", "messages", "max_completion_tokens"),
)
_PLACE = re.compile(r"messages\[(\d+)\]\.content\[(\d+)\]|(?:messages: )?Message (\d+)|messages(?=:)")


class Translation:
    """A chat completion's body as it is built. It knows where in the client's own body each part stood."""

    def __init__(self, names: Mapping[str, str], can_think: bool) -> None:
        self.messages: list[Json] = []
        self.body: Json = {"messages": self.messages}
        self.warnings: list[str] = []
        self._names, self._can_think = names, can_think
        self._places: list[list[str]] = []
        """For each message, its own place and then those of its parts."""

    def read(self, kind: type[B], given: Any, place: str) -> B:
        body = kind.read(given, place)
        if body.model_extra and len(self.warnings) < _MOST_WARNINGS:
            self.warnings += body.warnings(f"{place}.")[:_MOST_WARNINGS]
        return body

    def read_typed(self, kinds: Mapping[str, type[B]], given: Any, place: str, usual: str | None = None) -> B:
        name = (given.get("type") or usual) if isinstance(given, dict) else None
        if not isinstance(name, str) or name not in kinds:
            raise RequestError(
                f"{place} must be an object whose type is {' or '.join(kinds)}, not {shown(name or given)}. "
                "The server runs no tools of its own, and keeps no files.",
                place,
            )
        return self.read(kinds[name], given, place)

    def warn(self, text: str) -> None:
        if text not in self.warnings and len(self.warnings) < _MOST_WARNINGS:
            self.warnings.append(text)

    def turn(self, role: str, place: str, **fields: Any) -> Json:
        """Many templates want speakers to take turns, and instructions only first. So later ones are the user's."""
        last = self.messages[-1]["role"] if self.messages else None
        if role in ("system", "developer"):
            role = "system" if last in (None, "system") else "user"
        if role != last or role == "tool":
            self.messages.append({"role": role, "content": [], **fields})
            self._places.append([place])
        return self.messages[-1]

    def add(self, part: Any, place: str) -> None:
        """To the last turn. Texts in a row become paragraphs of one."""
        parts = self.messages[-1]["content"]
        if isinstance(part, str) and parts and isinstance(parts[-1], _Paragraphs):
            parts[-1].append(part)
        elif part != "":
            parts.append(_Paragraphs([part]) if isinstance(part, str) else part)
            self._places[-1].append(place)

    def add_thoughts(self, text: str, place: str) -> None:
        self.turn("assistant", place).setdefault("reasoning", _Paragraphs()).append(text)

    def add_call(self, call_id: str, name: str, arguments: Any, place: str) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self.turn("assistant", place).setdefault("tool_calls", []).append(call)

    def take_back(self) -> None:
        """The last turn."""
        del self.messages[-1], self._places[-1]

    def ask_to_think(self, asking_field: str | None, **switches: Any) -> None:
        """Agents ask for thoughts whatever the model is, so one that cannot think only warns."""
        if self._can_think:
            self.body |= switches
        elif asking_field:
            self.warn(f"{asking_field} has no effect: this model does not think.")

    def request(self, extensions: Mapping[str, Any]) -> ChatCompletionRequest:
        """`extensions` are the fields that the API lacks. Chat honours them, or says that they are unknown."""
        for message in self.messages:
            message["content"] = [_joined(part) for part in message["content"]]
            message |= {"reasoning": _joined(message["reasoning"])} if "reasoning" in message else {}
        for name in extensions:
            if name in _CHAT_ONLY or self.body.get(name) is not None:
                remedy = f"Use {self._names[name]}." if name in self._names else "Leave it out."
                raise RequestError(f"{name} belongs to /v1/chat/completions. {remedy}", name)
        self.body |= extensions
        self._names = {name: own for name, own in self._names.items() if name not in extensions}
        with self.in_own_words():
            return ChatCompletionRequest.read(self.body)

    @contextmanager
    def in_own_words(self) -> Iterator[None]:
        """An error about the chat names the client's own field."""
        try:
            yield
        except BusyError:
            raise
        except InputError as error:
            status, body = error_response(error, self.body)
            message, param = body["error"]["message"], body["error"]["param"]
            if found := _PLACE.match(message):
                number, part = found[1] or found[3], int(found[2] or -1) + 1
                param = self._places[int(number)][part] if number else self._names["messages"]
                message = param + message[found.end() :]
            raise RequestError(self.reworded(message), self._names.get(param, param), status) from None

    def reworded(self, text: str) -> str:
        return re.sub(r"(?<![\w.'\"-])[a-z]+(?:_[a-z]+)+", lambda word: self._names.get(word[0], word[0]), text)


class _Paragraphs(list[str]):
    pass


def _joined(part: Any) -> Any:
    return "\n\n".join(part) if isinstance(part, _Paragraphs) else part


def entries(given: Any, place: str) -> Iterator[tuple[Any, str]]:
    """Of a list, each with its place. A string stands for a list of itself."""
    if not isinstance(given, str | list | None):
        raise RequestError(f"{place} must be a string or a list, not {shown(given)}.", place)
    if isinstance(given, str):
        return iter([(given, place)])
    return ((entry, f"{place}[{index}]") for index, entry in enumerate(given or ()))


@dataclass
class Block:
    kind: Literal["thoughts", "text", "call"]
    id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """Of a call, its arguments."""
        return "".join(self.pieces)


class Reteller(ABC):
    """Give `events` each part of a chat completion. A whole answer is a single part, so it agrees with its stream."""

    def __init__(self) -> None:
        self.whole: Json = {}
        """The reply so far."""
        self._open: Block | None = None
        self._logprobs: list[Json] = []

    def events(self, chat: Json) -> Iterator[Json]:
        if not self.whole:
            yield from self._begin(chat)
        self.whole["warnings"] += chat["warnings"]
        for choice in chat["choices"]:
            said = choice.get("delta") or choice["message"]
            self._logprobs += (choice["logprobs"] or {}).get("content", ())
            news = [(Block("thoughts"), said.get("reasoning")), (Block("text"), said["content"])]
            for call in said.get("tool_calls", ()):
                news.append((Block("call", call["id"], call["function"]["name"]), call["function"]["arguments"]))
            for block, text in news:
                yield from self._write(block, text) if text else ()
            if reason := choice["finish_reason"]:
                is_cut = reason not in ("stop", "tool_calls")
                yield from self._close_block(self._open, is_cut) if self._open else ()
                yield from self._end(chat["usage"], is_cut, choice["stop_reason"])

    def _write(self, block: Block, text: str) -> Iterator[Json]:
        if not self._open or self._open.kind != block.kind or block.kind == "call":
            yield from self._close_block(self._open, False) if self._open else ()
            self._open = block
            yield from self._open_block(block)
        self._open.pieces.append(text)
        yield from self._extend_block(self._open, text)

    @abstractmethod
    def _begin(self, chat: Json) -> Iterator[Json]:
        """It makes `whole`, with empty `warnings`."""

    @abstractmethod
    def _open_block(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _extend_block(self, block: Block, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def _close_block(self, block: Block, is_cut: bool) -> Iterator[Json]: ...

    @abstractmethod
    def _end(self, usage: Json, is_cut: bool, stop_reason: str | int | None) -> Iterator[Json]: ...


@dataclass(frozen=True)
class Recalled:
    """What the store of responses adds to a request."""

    items: list[Any] = field(default_factory=list)
    """The conversation so far."""
    unstored_because: str | None = None


class TranslatedRequest(Body):
    NAMES: ClassVar[Mapping[str, str]]
    """Its own for chat's fields."""

    model: str | None = None
    stream: bool = False
    temperature: Any = None
    top_p: Any = None

    def translate(self, recalled: Recalled, can_think: bool) -> tuple[Translation, ChatCompletionRequest]:
        chat = Translation(self.NAMES, can_think)
        chat.body |= {name: getattr(self, name) for name in TranslatedRequest.model_fields}
        for name, value in self:
            chat.warnings += value.warnings(f"{name}.") if isinstance(value, Body) else []
        self._fill(chat, recalled)
        return chat, chat.request(self.model_extra or {})

    @abstractmethod
    def reteller(self, recalled: Recalled) -> Reteller: ...

    @abstractmethod
    def _fill(self, chat: Translation, recalled: Recalled) -> None: ...
