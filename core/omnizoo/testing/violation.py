"""How a check ends, when it does not pass."""

from collections.abc import Iterator
from contextlib import contextmanager


class Violation(Exception):
    def __init__(self, member: str, given: object, problem: str) -> None:
        super().__init__(f"{member}, on {given}: {problem}")


class Skip(Exception):
    """The check has nothing to run on. The message says why."""


@contextmanager
def blame(member: str, given: object) -> Iterator[None]:
    """Put down whatever is raised here to this member of the plugin."""
    try:
        yield
    except (Violation, Skip):
        raise
    except Exception as error:
        raise Violation(member, given, f"{type(error).__name__}: {error}") from error


def member_of(owner: object, name: str) -> str:
    return f"{type(owner).__name__}.{name}"
