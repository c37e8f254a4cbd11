"""Errors that outlive their step. Frames would keep its tensors and the whole engine alive, so only text is kept."""

import copy
import traceback
from typing import TypeVar

from omnizoo.outputs import RequestOutput
from omnizoo.types import InputError

E = TypeVar("E", bound=BaseException)


def detached(error: E) -> E:
    link: BaseException | None = error
    while link is not None:
        if link.__traceback__ and not isinstance(link, InputError):
            link.add_note("Raised at:\n" + "".join(traceback.format_tb(link.__traceback__)).rstrip())
        link.__traceback__ = link.__context__ = None
        link = link.__cause__
    return error


def raise_failure(output: RequestOutput) -> None:
    """A copy, since the output's own error would form a cycle with the frames that hold the output."""
    if output.error:
        raise copy.copy(output.error) from output.error.__cause__
