"""Jinja chat templates, rendered in a sandbox with the conventions that their authors tested them under."""

import json
import reprlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property, lru_cache
from typing import Any, NoReturn

from jinja2 import TemplateError, meta
from jinja2.ext import Extension
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from omnizoo.types import InputError


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012 (Jinja's interface)

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, **options: Any) -> str:
    return json.dumps(value, **{"ensure_ascii": False, **options})


_ENVIRONMENT = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
)
_ENVIRONMENT.filters["tojson"] = _to_json
_ENVIRONMENT.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))


class ChatTemplate:
    def __init__(self, source: str) -> None:
        try:
            self._template = _ENVIRONMENT.from_string(source)
        except TemplateError as error:
            raise InputError(f"The chat template is not valid Jinja: {error}") from None
        self.variables = meta.find_undeclared_variables(_ENVIRONMENT.parse(source))
        if "messages" not in self.variables:
            raise InputError(
                f"The chat template {reprlib.repr(source)} never reads `messages`. Pass Jinja text that does."
            )

    def takes_parts(self, role: str) -> bool:
        """Whether content may be a list of parts. A template for strings fails on a list, or prints it.

        Some take the user's parts, and print those of other roles.
        """
        return "PROBE" in self._probes["user"] and not any(
            "'PROBE'}" in self._probes.get(probed, "") for probed in ("user", role)
        )

    @cached_property
    def _probes(self) -> dict[str, str]:
        """By role, a short chat in which that role's content is one known part. Empty if it is refused."""
        chats = {"user": ["user"], "system": ["system", "user"], "assistant": ["user", "assistant"]}
        texts = dict.fromkeys(chats, "")
        for probed, roles in chats.items():
            messages = [{"role": r, "content": [{"type": "text", "text": "PROBE" * (r == probed)}]} for r in roles]
            with suppress(InputError):
                texts[probed] = self.render(messages, {})
        return texts

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        try:
            return self._template.render({**variables, "messages": messages})
        except Exception as error:
            raise InputError(f"The chat template refused these messages: {error}") from None


@lru_cache(maxsize=32)
def compile_template(source: str) -> ChatTemplate:
    return ChatTemplate(source)
