"""`pages`: which pages of a document are read, written as in a print dialog."""

import re
from typing import NamedTuple

from omnizoo.fields import shown
from omnizoo.types import InputError

_RANGE = re.compile(r"\s*([0-9]{1,9})\s*(?:([-\u2013])\s*(?:([0-9]{1,9})\s*)?)?")
_MOST_RANGES = 1000


class Selection(NamedTuple):
    numbers: list[int]
    """From 1, in the order written, each once."""
    warning: str | None = None


def read_ranges(pages: int | str) -> list[tuple[int, int | None]]:
    """The first and last page of each range. None stands for the document's end."""
    if str(pages).count(",") >= _MOST_RANGES:
        raise InputError(f'pages lists more than {_MOST_RANGES} ranges. Join neighbours, as in "2-5".')
    ranges = []
    for text in str(pages).split(","):
        match = _RANGE.fullmatch(text)
        first = int(match[1]) if match else 0
        last = first if not (match and match[2]) else int(match[3]) if match[3] else None
        if first < 1 or (last is not None and last < first):
            raise InputError(f'pages must be numbers from 1 and rising ranges, as in "2-5,8,11-", not {shown(pages)}.')
        ranges.append((first, last))
    return ranges


def select_pages(pages: int | str | None, count: int) -> Selection:
    """Pages past the end only get a warning, so that one setting serves documents of any length."""
    ranges = read_ranges("1-" if pages is None else pages)
    numbers = dict.fromkeys(n for first, last in ranges for n in range(first, min(last or count, count) + 1))
    finding = f"it has {count} page{'' if count == 1 else 's'}, and pages is {shown(pages)}."
    if not numbers:
        raise InputError(f"{finding} Choose among those that it has.")
    is_past_end = any((last or first) > count for first, last in ranges)
    return Selection(list(numbers), f"{finding} Those that it has are used." if is_past_end else None)
