"""The loop of `omnizoo chat` without `--prompt`: each line is a message or a command."""

import contextlib
import importlib
import os
import shlex
import sys
from collections.abc import Iterator

from omnizoo.cli import console
from omnizoo.cli.conversation import Conversation, Part, media_part

_HELP = """\
/image FILE  attach an image to your next message; likewise /video and /audio
/clear       forget the conversation and its attachments
/help        show this
/exit        leave; so does Ctrl-D. Ctrl-C stops an answer"""
_PROMPT = ">>> "


def converse(conversation: Conversation, attached: list[Part]) -> int:
    """Returns the exit status, which tells a script that pipes its lines in whether any of them failed."""
    at_terminal = sys.stdin.isatty()
    if at_terminal:
        console.note(_HELP)
    failed = False
    for line in _typed_lines() if at_terminal else sys.stdin:
        try:
            match line.strip().split(maxsplit=1):
                case []:
                    pass
                case ["/exit" | "/quit"]:
                    break
                case ["/help" | "/image" | "/video" | "/audio"]:
                    console.note(_HELP)
                case ["/clear"]:
                    conversation.clear()
                    attached = []
                case ["/image" | "/video" | "/audio" as command, source]:
                    attached = [*attached, media_part(command[1:], _unquote(source))]
                case _:
                    # The attachments go with the message even if it fails, or a bad one would fail every later one.
                    media, attached = attached, []
                    _ask(conversation, line.strip(), media)
        except console.EXPLAINED_ERRORS as error:
            console.report_error(error)
            failed = True
        except KeyboardInterrupt:
            if not at_terminal:
                raise
    return int(failed and not at_terminal)


def _ask(conversation: Conversation, text: str, media: list[Part]) -> None:
    try:
        conversation.ask(text, media)
    except console.EXPLAINED_ERRORS as error:
        dropped = "That message and its attachments were" if media else "That message was"
        raise type(error)(f"{error}\n{dropped} left out of the conversation; /clear starts a new one.") from error


def _typed_lines() -> Iterator[str]:
    # `input` shows its prompt on stdout, where it must not mix with redirected answers.
    redirected = not sys.stdout.isatty()
    if not redirected:
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # gives `input` history and editing keys
    while True:
        try:
            if redirected:
                print(_PROMPT, end="", file=sys.stderr, flush=True)
            line = input("" if redirected else _PROMPT)
        except EOFError:
            console.note("")
            return
        yield line


def _unquote(source: str) -> str:
    """Terminals quote or escape the path of a file that is dropped on them."""
    with contextlib.suppress(ValueError):
        if not os.path.exists(os.path.expanduser(source)) and len(words := shlex.split(source)) == 1:
            return words[0]
    return source
