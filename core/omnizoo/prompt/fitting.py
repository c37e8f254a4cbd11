"""Video files are as long as they come. Those that the context cannot hold are made to fit."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace

from omnizoo.media.frame_selection import SampledSize
from omnizoo.prompt.items import ItemReader, ItemsByInput, MediaItem
from omnizoo.prompt.units import renumbered, units_within
from omnizoo.types import InputError

_ROOM_FOR_ANSWER = 1024


def fit_clips(
    items: ItemsByInput, reader: ItemReader, max_model_len: int, count_tokens: Callable[[ItemsByInput], int]
) -> ItemsByInput:
    """All clips get the same cap on their rows, the highest that fits, so short ones leave their share to the long."""
    clips = [item for group in items.values() for item in group if _is_clip(item)]
    lengths = [clip.layout.num_rows for clip in clips]
    lengths += [sum(item.layout.num_rows for item in group) for entry, group in items.items() if entry.use_audio]
    room = max_model_len - min(_ROOM_FOR_ANSWER, max_model_len // 4)
    counted: dict[tuple[int, ...], int] = {}
    note = f"it was fitted to max_model_len={max_model_len}. Raise that, or pass a shorter clip, to keep more of it."

    def fits(candidate: ItemsByInput) -> bool:
        rows = tuple(item.layout.num_rows for group in candidate.values() for item in group)
        if sum(rows) <= room and rows not in counted:
            counted[rows] = count_tokens(candidate)
        return sum(rows) <= room and counted[rows] <= room

    def capped(max_rows: int) -> ItemsByInput | None:
        """None if a clip cannot be made so small."""
        try:
            smaller = {c: replace(reader.within(c, max_rows), note=note) for c in clips if c.layout.num_rows > max_rows}
        except InputError:
            return None
        cut = {entry: units_within(group, max_rows, max_model_len) for entry, group in items.items() if entry.use_audio}
        return renumbered({entry: [smaller.get(item, item) for item in group] for entry, group in items.items()} | cut)

    def overflows(max_rows: int) -> bool:
        return (candidate := capped(max_rows)) is not None and not fits(candidate)

    if not lengths or fits(items):
        return items
    too_many = bisect_left(range(max(lengths) + 1), True, lo=1, key=overflows)
    # Failing that, the smallest there is: it may still leave some room, and is refused if it does not.
    return (too_many > 1 and capped(too_many - 1)) or capped(too_many) or items


def _is_clip(item: MediaItem) -> bool:
    return item.source is not None and isinstance(item.source.size, SampledSize)
