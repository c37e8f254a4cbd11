"""`limit_mm_per_prompt`: how many items a request may hold, and what each may cost."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from omnizoo.fields import refuse_unknown
from omnizoo.media.settings import MediaLimits
from omnizoo.plugin import AnyModality, AudioModality, Budget, Family, Layout, Limit, Options
from omnizoo.types import KINDS, AudioSize, InputError, Kind, Size

_SIZE_KEYS: dict[Kind, tuple[str, ...]] = {
    "image": ("width", "height"),
    "video": ("num_frames", "width", "height"),
    "audio": ("length",),
}


@dataclass(frozen=True, kw_only=True)
class WorstCase:
    """The costliest items of one kind that the engine's limits and options allow."""

    layouts: Mapping[Size, Layout]
    sizes: Mapping[Size, Size]
    """Each dummy, cut down to what `media_limits` lets in. Its layout still bounds the cost of any such item."""
    count: int | None
    is_declared: bool
    is_open_ended: bool
    """A video or a sound whose length only the context bounds."""

    @property
    def num_rows(self) -> int:
        return max(layout.num_rows for layout in self.layouts.values())

    @property
    def piece_cost(self) -> int:
        return max(cost for layout in self.layouts.values() for cost in layout.piece_costs)

    def rows_in_a_request(self, length: int) -> int:
        """The most rows that items of this kind take in a prompt of `length` tokens."""
        is_bounded = self.is_declared and not self.is_open_ended
        return min(self.count * self.num_rows, length) if self.count and is_bounded else length

    @classmethod
    def of(cls, modality: AnyModality, limit: Limit, options: Options, media_limits: MediaLimits) -> "WorstCase":
        kind = modality.kind
        try:
            layouts = {size: modality.layout(size, options, Budget()) for size in modality.dummy(limit, options)}
        except InputError as error:
            raise InputError(f"limit_mm_per_prompt and mm_processor_kwargs allow no {kind}: {error}") from None
        return cls(
            layouts=layouts,
            sizes={size: largest_allowed(size, modality, media_limits) for size in layouts},
            count=limit.count,
            is_declared=bool(_sizes(kind, limit)),
            is_open_ended=kind != "image" and not (limit.num_frames or limit.length),
        )

    @property
    def budget(self) -> Budget:
        """Where a size was declared, no item may cost more than that size does."""
        max_rows = None if self.is_open_ended else self.num_rows
        return Budget(max_rows=max_rows, max_piece_cost=self.piece_cost) if self.is_declared else Budget()


@dataclass(frozen=True, kw_only=True)
class Limits:
    declared: Mapping[Kind, Limit]
    text_only: bool
    budgets: Mapping[Kind, Budget] = field(default_factory=dict)
    max_piece_costs: Mapping[Kind, int] = field(default_factory=dict)
    """What the memory plan has room for, with a context of `max_model_len`."""
    max_model_len: int = 0

    @classmethod
    def read(cls, declared: Mapping[str, Any] | None, family: Family, *, text_only: bool = False) -> "Limits":
        return cls(declared=_read(declared or {}, family, text_only), text_only=text_only)

    def check_count(self, kind: Kind, count: int) -> None:
        if (most := self.declared[kind].count) is not None and count > most:
            remedy = "Leave out language_model_only, which sets to 0" if self.text_only else "Raise"
            raise InputError(
                f"At most {most} {kind}(s) may be provided in one prompt, and this one has {count}. "
                f"{remedy} limit_mm_per_prompt."
            )

    def check_length(self, size: AudioSize) -> None:
        """Of one sound as it was given. Sounds that a family joins may be longer together."""
        if (most := self.declared["audio"].length) and size.num_samples > most:
            raise InputError(
                f"it has {size} at the model's rate, and limit_mm_per_prompt allows a length of {most}. "
                "Cut the sound, or raise the limit."
            )

    def layout(self, modality: AnyModality, size: Size, options: Options, max_rows: int | None = None) -> Layout:
        """The item's layout within the limits. `max_rows` is its share of the context, where it must shrink to fit."""
        kind, limit = modality.kind, self.declared[modality.kind]
        budget = self.budgets.get(kind, Budget())
        rows = min((bound for bound in (max_rows, budget.max_rows) if bound is not None), default=None)
        layout: Layout = modality.layout(size, options, Budget(max_rows=rows, max_piece_cost=budget.max_piece_cost))
        if not budget.allows(layout):
            raise InputError(
                f"{size} cannot be made as cheap as the {_sizes(kind, limit)} of limit_mm_per_prompt. Raise the limit."
            )
        cost = max(layout.piece_costs, default=0)
        # What exceeds the context is refused with the whole prompt, or fitted to it.
        if layout.num_rows < self.max_model_len and cost > (most := self.max_piece_costs.get(kind, cost)):
            raise InputError(
                f"{size} gives the encoder {cost} tokens at once, and memory allows {most}. Lower this request's "
                "mm_processor_kwargs, or give them to the engine, which then plans for them. A size in "
                "limit_mm_per_prompt shrinks such items instead."
            )
        return layout


def largest_allowed(size: Size, modality: AnyModality, limits: MediaLimits) -> Size:
    """`size` itself, or where `media_limits` would refuse that, the largest of its shape that they let in."""
    if isinstance(size, AudioSize):
        assert isinstance(modality, AudioModality)
        return AudioSize(num_samples=math.ceil(min(size.num_samples, limits.max_audio_seconds * modality.sample_rate)))
    if size.width * size.height <= limits.max_pixels:
        return size
    height = min(max(math.isqrt(limits.max_pixels * size.height // size.width), 1), limits.max_pixels)
    return replace(
        size, width=min(max(height * size.width // size.height, 1), limits.max_pixels // height), height=height
    )


def _sizes(kind: Kind, limit: Limit) -> str:
    return ", ".join(f"{key}={value}" for key in _SIZE_KEYS[kind] if (value := getattr(limit, key)))


def _read(declared: Mapping[str, Any], family: Family, text_only: bool) -> dict[Kind, Limit]:
    """A limit for each of the family's modalities."""
    # vLLM's examples switch off a kind that no family here takes.
    named = [kind for kind, limit in declared.items() if kind != "vision_chunk" or limit != 0]
    refuse_unknown("kind of media in limit_mm_per_prompt", named, KINDS)
    limits = {}
    for kind in KINDS:
        given = declared.get(kind)
        values = given if isinstance(given, Mapping) else {"count": given}
        try:
            refuse_unknown("key", values, ("count", *_SIZE_KEYS[kind]))
            limit = Limit(**values)
        except InputError as error:
            raise InputError(f"limit_mm_per_prompt, {kind}: {error}") from None
        is_taken = any(modality.kind == kind for modality in family.modalities)
        if limit.count != 0 and limit != Limit() and (text_only or not is_taken):
            cause = "language_model_only allows" if is_taken else f"{family.name} takes"
            raise InputError(f"limit_mm_per_prompt allows {kind}, but {cause} none. Remove it, or pass 0.")
        if is_taken:
            limits[kind] = Limit(count=0) if text_only else limit
    return limits
