"""Draws the receipt that `make demo` asks about: python examples/draw_receipt.py receipt.png"""

import sys
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

SHOP = "CORNER BAKERY"
PRICES_IN_CENTS = {"Rye bread": 450, "Apple pie": 725, "Coffee": 320, "Orange juice": 380}
SIDE, MARGIN, LINE_HEIGHT = 512, 48, 50


def draw_receipt() -> Image.Image:
    image = Image.new("RGB", (SIDE, SIDE), "white")
    pen = ImageDraw.Draw(image)

    def write_row(y: int, label: str, cents: int, size: int) -> None:
        font = ImageFont.load_default(size)
        pen.text((MARGIN, y), label, "black", font, anchor="lm")
        pen.text((SIDE - MARGIN, y), f"${cents / 100:.2f}", "black", font, anchor="rm")

    pen.text((SIDE / 2, 64), SHOP, "black", ImageFont.load_default(42), anchor="mm")
    pen.line((MARGIN, 110, SIDE - MARGIN, 110), "black", 2)
    for row, (item, cents) in enumerate(PRICES_IN_CENTS.items()):
        write_row(155 + row * LINE_HEIGHT, item, cents, size=30)
    pen.line((MARGIN, 350, SIDE - MARGIN, 350), "black", 2)
    write_row(395, "TOTAL", sum(PRICES_IN_CENTS.values()), size=38)
    pen.text((SIDE / 2, 465), "Thank you!", "black", ImageFont.load_default(24), anchor="mm")
    return image


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    path = Path(sys.argv[1])
    path.parent.mkdir(parents=True, exist_ok=True)
    draw_receipt().save(path)
