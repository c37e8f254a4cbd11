"""How many slots of recurrent state the memory plan takes."""

from dataclasses import dataclass

from omnizoo.engine_args import EngineArgs
from omnizoo.types import InputError

_LEAST_SLOTS = 6
"""Two for a running sequence, and snapshots of a system prompt, an item, a question and its answer."""
_SNAPSHOT_BYTES = 1 << 30
_LEAST_SNAPSHOTS, _MOST_SNAPSHOTS = 16, 4096


@dataclass(frozen=True)
class SlotCost:
    num_bytes: int
    """Of one slot. 0 if no layer is recurrent."""
    args: EngineArgs
    on_cpu: bool

    def __post_init__(self) -> None:
        if (given := self.args.state_memory_bytes) and given < 2 * self.num_bytes:
            raise InputError(
                f"state_memory_bytes is {given}, but one running sequence of this model takes {2 * self.num_bytes}. "
                "Raise it, or leave it out."
            )

    @property
    def num_snapshots(self) -> int:
        """That are worth keeping. On a CPU, a slot takes memory only once it is used."""
        if self.args.state_memory_bytes or not self.num_bytes:
            return self.num_within(0)
        least = _LEAST_SNAPSHOTS if self.on_cpu else max(_LEAST_SNAPSHOTS, self.args.max_num_seqs)
        return min(max(_SNAPSHOT_BYTES // self.num_bytes, least), _MOST_SNAPSHOTS)

    def num_within(self, room_bytes: int) -> int:
        """As many as fit and can be used, unless the user has said how many."""
        if not self.num_bytes:
            return 0
        if given := self.args.state_memory_bytes:
            return given // self.num_bytes
        return min(max(room_bytes // self.num_bytes, _LEAST_SLOTS), 3 * self.args.max_num_seqs + self.num_snapshots)
