"""Video files are as long as they come. Those that the context cannot hold are made to fit."""

from bisect import bisect_left
from collections.abc import Callable

from omnizoo.prompt.items import ItemsByInput, num_rows, renumbered
from omnizoo.types import InputError

_ROOM_FOR_ANSWER = 1024


def fit_clips(items: ItemsByInput, max_model_len: int, count_tokens: Callable[[ItemsByInput], int]) -> ItemsByInput:
    """All clips get the same cap on their rows, the highest that fits, so short ones leave their share to the long."""
    shrinkers = {entry: group[0].shrink for entry, group in items.items() if group and group[0].shrink}
    lengths = {entry: num_rows(items[entry]) for entry in shrinkers}
    room = max_model_len - min(_ROOM_FOR_ANSWER, max_model_len // 4)
    counted: dict[tuple[int, ...], int] = {}

    def fits(candidate: ItemsByInput) -> bool:
        rows = tuple(item.layout.num_rows for group in candidate.values() for item in group)
        if sum(rows) <= room and rows not in counted:
            counted[rows] = count_tokens(candidate)
        return sum(rows) <= room and counted[rows] <= room

    def capped(max_rows: int) -> ItemsByInput | None:
        """None if a clip cannot be made so small."""
        longer = [entry for entry, rows in lengths.items() if rows > max_rows]
        try:
            return renumbered(items | {e: shrinkers[e](items[e], max_rows, max_model_len) for e in longer})
        except InputError:
            return None

    def overflows(max_rows: int) -> bool:
        return (candidate := capped(max_rows)) is not None and not fits(candidate)

    if not lengths or fits(items):
        return items
    too_many = bisect_left(range(max(lengths.values()) + 1), True, lo=1, key=overflows)
    # Failing that, the smallest there is: it may still leave some room, and is refused if it does not.
    return (too_many > 1 and capped(too_many - 1)) or capped(too_many) or items
