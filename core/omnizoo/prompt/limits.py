"""`limit_mm_per_prompt`: how many items a request may hold."""

from collections.abc import Mapping
from typing import Any

from omnizoo.fields import refuse_unknown
from omnizoo.plugin import AnyModality, Budget, Family, Layout, Limit, Options
from omnizoo.types import KINDS, InputError, Kind, Size


class Limits:
    def __init__(self, declared: Mapping[str, Any] | None, family: Family) -> None:
        self.declared = _read(declared, family)

    def check_count(self, kind: Kind, count: int) -> None:
        if (most := self.declared[kind].count) is not None and count > most:
            raise InputError(
                f"At most {most} {kind}(s) may be provided in one prompt, and this one has {count}. "
                "Raise limit_mm_per_prompt."
            )

    def layout(self, modality: AnyModality, size: Size, options: Options, max_rows: int | None = None) -> Layout:
        """The item's layout within the limits. `max_rows` is its share of the context, where it must shrink to fit."""
        layout: Layout = modality.layout(size, options, Budget(max_rows=max_rows))
        return layout


def _read(declared: Mapping[str, Any] | None, family: Family) -> dict[Kind, Limit]:
    """A limit for each of the family's modalities."""
    declared = declared or {}
    refuse_unknown("kind of media in limit_mm_per_prompt", declared, KINDS)
    limits = {}
    for kind in KINDS:
        try:
            limit = Limit(count=declared.get(kind))
        except InputError as error:
            raise InputError(f"limit_mm_per_prompt, {kind}: {error}") from None
        if any(modality.kind == kind for modality in family.modalities):
            limits[kind] = limit
        elif limit.count:
            raise InputError(f"limit_mm_per_prompt allows {kind}, but {family.name} takes none. Remove it, or pass 0.")
    return limits
