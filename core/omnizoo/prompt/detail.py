"""OpenAI's `"detail": "low"`: a picture at about 512x512, in whatever way its family gets there."""

from bisect import bisect_left

from omnizoo.plugin import AnyModality, Budget, Layout, Options
from omnizoo.types import ImageSize

_LOW = ImageSize(width=512, height=512)
_MOST_PIXELS = 1.25 * _LOW.width * _LOW.height


def low_detail(modality: AnyModality, size: ImageSize, options: Options) -> Budget:
    """No dearer than a picture of that size, and cheaper where the family would scale such a picture up."""

    def layout(size: ImageSize, max_rows: int | None = None) -> Layout:
        found: Layout = modality.layout(size, options, Budget(max_rows=max_rows))
        return found

    def is_too_fine(max_rows: int) -> bool:
        seen = layout(size, max_rows).seen_size
        return seen is not None and seen.width * seen.height > _MOST_PIXELS

    square = layout(_LOW)
    if square.seen_size is None:
        return Budget(max_rows=square.num_rows)
    return Budget(max_rows=max(bisect_left(range(1, square.num_rows + 1), True, key=is_too_fine), 1))
