"""Results go to stdout, and everything else to stderr."""

import io
import os
import sys

from omnizoo.types import CheckpointError, EngineError, InputError

EXPLAINED_ERRORS = (InputError, CheckpointError, EngineError)
"""Their messages say all that a user needs. Anything else is a bug, and keeps its traceback."""


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def show_thoughts(piece: str) -> None:
    """Faint, at a terminal."""
    is_styled = sys.stderr.isatty() and not os.environ.get("NO_COLOR")
    print(f"\x1b[2m{piece}\x1b[22m" if is_styled else piece, end="", file=sys.stderr, flush=True)


def report_error(error: object) -> None:
    note(f"error: {error}")


def tolerate_encodings() -> None:
    """Escape what the terminal cannot show, and read piped text as editors save it."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if isinstance(sys.stdin, io.TextIOWrapper) and not sys.stdin.isatty():
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape")


def abandon_stdout() -> None:
    """Python flushes stdout once more at exit, and would complain if that failed again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
