"""How a model that was trained to convert documents is asked, and how its answer is read. Provisional."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class DocumentFormat:
    """A family that has one may by default write a long page's worth of tokens, and has looping answers ended."""

    prompt: str
    """Follows a page's image, and asks for all of the page."""
    to_markdown: Callable[[str], str] = str.strip
    """Takes one page's answer, perhaps cut short. If a library is missing, even "" raises `InputError`."""
    one_page_at_a_time: bool = True
    """A request with several images then gets a warning."""
    table_marks: tuple[str, ...] = ("|", "<td")
    """Text that only a table's cells have. A pattern with one may repeat far more often before it counts as a loop."""
