"""Finding the placeholders of a prompt, and matching them to its items."""

import re
from collections.abc import Callable, Mapping, Sequence

from omnizoo.plugin import AnyModality
from omnizoo.prompt.items import MediaItem
from omnizoo.types import InputError, Kind

Segment = str | list[int] | MediaItem


def split_text(
    text: str, modalities: Mapping[Kind, AnyModality], items: Sequence[MediaItem], *, chat: bool
) -> list[Segment]:
    """The text, with the k-th placeholder of each kind replaced by the k-th item of that kind."""
    found: list[tuple[int, int, MediaItem]] = []
    for kind, modality in modalities.items():
        pattern = r"(\d{1,9})".join(map(re.escape, modality.placeholder.split("{n}")))
        matches = list(re.finditer(pattern, text))
        own = _items_for(len(matches), modality, items, chat=chat)
        numbers = [int(match[1]) for match in matches if match.groups()]
        if sorted(numbers) != list(range(1, len(numbers) + 1)):
            raise InputError(f"The {kind} placeholders are numbered {numbers}. Use each of 1 to {len(numbers)} once.")
        found += [(match.start(), match.end(), item) for match, item in zip(matches, own, strict=True)]
    return _interleave(text, found)


def split_token_ids(
    token_ids: list[int],
    modalities: Mapping[Kind, AnyModality],
    items: Sequence[MediaItem],
    encode: Callable[[str], list[int]],
) -> list[Segment]:
    """Like `split_text`, looking for each placeholder's own ids."""
    found: list[tuple[int, int, MediaItem]] = []
    for modality in modalities.values():
        ranges: list[tuple[int, int]] = []
        wanted = encode(modality.placeholder.replace("{n}", "1"))
        for start, token in enumerate(token_ids):
            stop = start + len(wanted)
            if token == wanted[0] and token_ids[start:stop] == wanted and (not ranges or start >= ranges[-1][1]):
                ranges.append((start, stop))
                wanted = encode(modality.placeholder.replace("{n}", str(len(ranges) + 1)))
        try:
            own = _items_for(len(ranges), modality, items, chat=False)
        except InputError as error:
            raise InputError(
                f"{error} Among token ids a placeholder can merge with its neighbours; text is safer."
            ) from None
        found += [(start, stop, item) for (start, stop), item in zip(ranges, own, strict=True)]
    return _interleave(token_ids, found)


def _items_for(count: int, modality: AnyModality, items: Sequence[MediaItem], *, chat: bool) -> list[MediaItem]:
    own = [item for item in items if item.modality is modality]
    if len(own) != count:
        kind, placeholder = modality.kind, modality.placeholder.replace("{n}", "N")
        remedy = (
            f"The chat template must write {placeholder} once for each {kind} part."
            if chat
            else f"Write {placeholder} once for each {kind} in multi_modal_data."
        )
        raise InputError(f"The prompt has {count} {kind} placeholder(s), but {len(own)} {kind}(s) were given. {remedy}")
    return own


def _interleave(whole: str | list[int], found: list[tuple[int, int, MediaItem]]) -> list[Segment]:
    segments: list[Segment] = []
    done = 0
    for start, stop, item in sorted(found, key=lambda entry: entry[0]):
        segments += [whole[done:start], item]
        done = stop
    return [*segments, whole[done:]]
