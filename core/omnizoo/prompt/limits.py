"""`limit_mm_per_prompt`: how many items a request may hold."""

from collections.abc import Mapping
from typing import Any

from omnizoo.fields import refuse_unknown
from omnizoo.plugin import Family, Limit
from omnizoo.types import KINDS, InputError, Kind


def read_limits(declared: Mapping[str, Any] | None, family: Family) -> dict[Kind, Limit]:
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
