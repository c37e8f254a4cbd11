"""Seeded pictures and questions. A seed gives every engine the same ones, and a new seed defeats every cache."""

import random
from pathlib import Path

from PIL import Image, ImageDraw

SPEECH_MODEL = "openai/whisper-base"
MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PAGE_MODEL = "ibm-granite/granite-docling-258M"

# Each is one token after a space, so the number of words fixes the length of a prompt.
_VOCABULARY = """
    red green blue white black round square small large left right above below light dark water stone paper tree
    house road river cloud field table window door glass metal line shape color edge corner center picture count
    name find show tell read near far old new long short open
"""


class Inputs:
    def __init__(self, seed: str, folder: Path) -> None:
        self._random = random.Random(seed)
        self._folder = folder

    def image(self, side: int, rows: int | None = None) -> str:
        """The path of a new picture of overlapping shapes, square unless `rows` gives its height."""
        image = Image.new("RGB", (side, rows or side), self._colour())
        pen = ImageDraw.Draw(image)
        for _ in range(24):
            x, y, width, height = (self._random.randrange(limit) for limit in (side, side, side // 3, side // 3))
            self._random.choice([pen.ellipse, pen.rectangle])((x, y, x + width, y + height), self._colour())
        path = self._folder / f"{self._random.getrandbits(64):x}.png"
        image.save(path)
        return str(path)

    def prompt(self, num_words: int, placeholder: str = "") -> str:
        words = "".join(f" {word}" for word in self._random.choices(_VOCABULARY.split(), k=num_words))
        return f"<|im_start|>User:{placeholder}{words}<end_of_utterance>\nAssistant:"

    def _colour(self) -> tuple[int, ...]:
        return tuple(self._random.randbytes(3))
