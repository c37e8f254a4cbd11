"""What pictures and video share: sizes, a tile's pixels, and its tokens."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from PIL.Image import Resampling

from omnizoo.layers import normalize_pixels
from omnizoo.plugin import Image, InputError, Options, Piece, Rows, option, require_values
from omnizoo_smolvlm.encoder import TileSpec

BORDER = "<fake_token_around_image>"
LARGEST_EDGE = 4096


@dataclass(frozen=True, kw_only=True)
class TileSideOptions(Options):
    max_image_size: int | None = option(None, 'A tile\'s side, which the tower fixes; also {"longest_edge": N}.')

    @classmethod
    def normalize(cls, values: dict[str, Any]) -> dict[str, Any]:
        return with_bare_edge(values, "max_image_size")

    def require_side(self, tile: TileSpec) -> None:
        """A tile of another size would not fill its tokens, in transformers either."""
        if self.max_image_size not in (None, tile.side):
            raise InputError(
                f"max_image_size is {self.max_image_size}, but this model takes only tiles of {tile.side} pixels. "
                "Leave it out; for fewer tiles, lower size."
            )


class Pixels:
    """A processor's settings for resizing and normalising."""

    def __init__(self, tile: TileSpec, processor: Mapping[str, Any]) -> None:
        steps = dict.fromkeys(("do_resize", "do_rescale", "do_normalize"), True)
        require_values(processor, "the processor's settings", **steps, max_image_size={"longest_edge": tile.side})
        self.resample = Resampling(processor.get("resample", Resampling.LANCZOS))
        self.mean = processor.get("image_mean", (0.5, 0.5, 0.5))
        self.std = processor.get("image_std", (0.5, 0.5, 0.5))

    def piece(self, tile: Image) -> Piece:
        return Piece(values=normalize_pixels(tile, self.mean, self.std))


def tile_rows(tile: TileSpec) -> Rows:
    return Rows(count=tile.num_rows, token="<image>")


def overview(tile: TileSpec) -> list[str | Rows]:
    """The tokens of a whole picture or frame in one tile."""
    return [f"{BORDER}<global-img>", tile_rows(tile), BORDER]


def with_bare_edge(values: dict[str, Any], key: str) -> dict[str, Any]:
    """Options with `{"longest_edge": N}` under this key replaced by N."""
    if not isinstance(size := values.get(key), Mapping):
        return values
    if [name for name in size if size[name] is not None] != ["longest_edge"]:
        raise InputError(f'{key} must be {{"longest_edge": N}}, not {size!r}.')
    return values | {key: size["longest_edge"]}


def with_longest_edge(width: int, height: int, edge: int, *, even: bool = False) -> tuple[int, int]:
    """Keeps the aspect ratio. The order of the floating-point operations is the authors', and decides the rounding."""
    aspect = width / height
    short = int(edge / aspect if width >= height else edge * aspect)
    short = max(short + short % 2 if even else short, 1)
    return (edge, short) if width >= height else (short, edge)
