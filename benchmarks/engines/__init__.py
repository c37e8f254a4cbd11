"""One module for each engine, with a class `Engine`. It is imported only in that engine's own process."""

from typing import Protocol

from PIL.Image import Image

from benchmarks.calls import Call, Generated

OURS = "omnizoo"
NAMES = (OURS, "transformers")


class Engine(Protocol):
    def __init__(self, model_folder: str) -> None: ...

    def describe(self) -> str:
        """Versions and settings, for the report."""

    def generate(self, call: Call, images: list[Image]) -> Generated: ...
