"""`use_audio`: a clip's items are units, each a frame and then its second of sound."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from omnizoo.prompt.inputs import MediaInput
from omnizoo.prompt.items import ItemsByInput, MediaItem
from omnizoo.types import Kind


def units_within(group: list[MediaItem], max_rows: int, max_model_len: int) -> list[MediaItem]:
    """The first units that `max_rows` holds, and one at least. Speech cannot be thinned out as frames can."""
    count = max(max_rows // sum(item.layout.num_rows for item in group[:2]), 1)
    if 2 * count >= len(group) or sum(item.layout.num_rows for item in group) <= max_rows:
        return group
    note = (
        f"only its first {count} s fit max_model_len={max_model_len}, and the rest was left out. "
        "Raise that, or pass the clip in parts."
    )
    return [replace(group[0], note=note), *group[1 : 2 * count]]


def renumbered(items: Mapping[MediaInput, list[MediaItem]]) -> ItemsByInput:
    """Without the gaps that units leave when they are dropped."""
    counts: Counter[Kind] = Counter()

    def in_turn(item: MediaItem) -> MediaItem:
        index = counts[item.modality.kind]
        counts[item.modality.kind] += 1
        return item if item.index == index else replace(item, index=index)

    return {entry: [in_turn(item) for item in group] for entry, group in items.items()}
