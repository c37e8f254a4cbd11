"""Seeded pictures of the kinds that people ask about: documents, charts, shapes and scenes."""

from random import Random

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

SIDE = 512
_WORDS = [
    "invoice",
    "total",
    "coffee",
    "station",
    "ticket",
    "garden",
    "meeting",
    "Monday",
    "order",
    "paid",
    "window",
    "river",
    "market",
    "north",
    "open",
]
_COLOURS = ("red", "green", "blue", "orange", "purple", "teal", "gold", "brown", "black")


def document(random: Random) -> Image.Image:
    image, pen = _canvas(random.choice(["white", "ivory", "lightyellow"]))
    pen.text((30, 20), " ".join(random.sample(_WORDS, 2)).title(), random.choice(_COLOURS), font_size=44)
    size = random.randint(20, 30)
    for top in range(100, SIDE - 40, 2 * size):
        pen.text((30, top), f"{' '.join(random.sample(_WORDS, 3))}  {random.randint(1, 999)}", "black", font_size=size)
    return image


def chart(random: Random) -> Image.Image:
    image, pen = _canvas("white")
    pen.text((120, 10), f"Sales in {random.randint(1990, 2025)}", "black", font_size=32)
    pen.line([(40, 60), (40, 450), (500, 450)], "black", 2)
    points = [(85 + 90 * index, random.randint(100, 420)) for index in range(5)]
    has_bars = random.random() < 0.6
    if not has_bars:
        pen.line(points, random.choice(_COLOURS), 5)
    for (x, y), word in zip(points, random.sample(_WORDS, 5), strict=True):
        if has_bars:
            pen.rectangle((x - 30, y, x + 30, 450), random.choice(_COLOURS))
        pen.text((x - 16, y - 26), str(450 - y), "black", font_size=20)
        pen.text((x - 32, 458), word, "black", font_size=18)
    return image


def shapes(random: Random) -> Image.Image:
    image, pen = _canvas(random.choice(["white", "lightgray", "lightblue", "pink"]))
    for colour in random.sample(_COLOURS, random.randint(2, 7)):
        circle = (random.randint(60, 450), random.randint(60, 450), random.randint(30, 100))
        pen.regular_polygon(circle, random.choice([3, 4, 6, 60]), fill=colour)
    return image


def scene(random: Random) -> Image.Image:
    """A landscape with soft edges and grain."""
    sky, pen = _canvas(random.choice(["steelblue", "midnightblue", "coral", "skyblue"]))
    sky.paste("wheat", mask=Image.linear_gradient("L").resize(sky.size))
    pen.circle((random.randint(50, 460), random.randint(40, 140)), 35, "lightyellow")
    for level, colour in ((220, "slategray"), (300, "darkolivegreen"), (370, random.choice(["olivedrab", "tan"]))):
        ridge = [(x, level + random.randint(-35, 35)) for x in range(0, SIDE + 1, 64)]
        pen.polygon([*ridge, (SIDE, SIDE), (0, SIDE)], colour)
    for _ in range(random.randint(2, 6)):
        x, y = random.randint(20, 490), random.randint(390, 490)
        if random.random() < 0.3:
            pen.rectangle((x - 40, y - 50, x + 40, y), "linen")
            pen.polygon([(x - 50, y - 50), (x, y - 90), (x + 50, y - 50)], "firebrick")
        else:
            pen.rectangle((x - 5, y - 50, x + 5, y), "saddlebrown")
            pen.circle((x, y - 70), 32, "darkgreen")
    grain = np.random.default_rng(random.getrandbits(32)).normal(0, 8, (SIDE, SIDE, 3))
    return Image.fromarray(
        (np.asarray(sky.filter(ImageFilter.GaussianBlur(1.5))) + grain).clip(0, 255).astype(np.uint8)
    )


KINDS = (document, chart, shapes, scene)


def _canvas(colour: str) -> tuple[Image.Image, ImageDraw.ImageDraw]:
    image = Image.new("RGB", (SIDE, SIDE), colour)
    return image, ImageDraw.Draw(image)
