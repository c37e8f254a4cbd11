"""One module for each engine, with a class `Engine`. It is imported only in that engine's own process."""

from typing import Protocol

from PIL.Image import Image

from benchmarks.calls import Call, Description, Generated


class Engine(Protocol):
    """Its constructor takes the `settings` of an entrant.

    One that runs in a further process adds `peak_bytes()`, and one that keeps work between calls `clear_caches()`.
    """

    def describe(self) -> Description: ...

    def generate(self, call: Call, images: list[Image]) -> Generated: ...
