"""How many items the memory plan holds the keys and values of, for cross attention."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from omnizoo.kernels import PAGE_SIZE
from omnizoo.model.architecture import Architecture
from omnizoo.model.backends import Precision
from omnizoo.plugin import Family
from omnizoo.prompt.limits import WorstCase
from omnizoo.types import CheckpointError, InputError, Kind

IDLE_SLOTS, IDLE_ITEMS = 4, 16
"""What is kept for a retry: keys and values, and the far smaller rows. Such items seldom come back later than that."""


@dataclass(frozen=True, kw_only=True)
class CrossCost:
    """A slot is the consecutive pages of one item. All are 0 without cross attention."""

    num_rows: int = 0
    row_bytes: int = 0
    working_bytes: int = 0
    """While a slot is filled."""

    @classmethod
    def of(
        cls, family: Family, shards: Sequence[Architecture], precision: Precision, worst_cases: Mapping[Kind, WorstCase]
    ) -> Self:
        kinds = [modality.kind for modality in family.modalities if modality.is_cross_attended]
        if bool(kinds) != bool(shards[0].cross_values):
            raise CheckpointError(f"{family.name} needs both CrossAttention and a modality that is_cross_attended.")
        if not kinds:
            return cls()
        if not (num_rows := max((worst_cases[kind].num_rows for kind in kinds if kind in worst_cases), default=0)):
            raise InputError(
                f"{family.name} answers nothing without {' or '.join(kinds)}. Leave out language_model_only, and any "
                "count of 0 in limit_mm_per_prompt."
            )
        widest = sum(max(shard.cross_values) + 2 * family.decoder.feature_size for shard in shards)
        return cls(
            num_rows=num_rows,
            row_bytes=sum(sum(shard.cross_values) for shard in shards) * precision.kv_cache.itemsize,
            working_bytes=num_rows * widest * precision.activations.itemsize,
        )

    @property
    def num_pages(self) -> int:
        return -(-self.num_rows // PAGE_SIZE)

    def fields(self, num_slots: int) -> dict[str, int]:
        """For a `MemoryPlan`."""
        num_slots *= bool(self.num_rows)
        return {"cross_cache_bytes": num_slots * self.slot_bytes, "cross_cache_items": num_slots}

    @property
    def slot_bytes(self) -> int:
        return self.num_pages * PAGE_SIZE * self.row_bytes
