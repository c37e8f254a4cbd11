"""How many slots of recurrent state the memory plan takes."""

from dataclasses import dataclass

from omnizoo.engine_args import EngineArgs
from omnizoo.types import InputError

SLOTS_PER_SEQUENCE = 3
"""Its state, the next one, and the snapshot that it went on from."""
_LEAST_SLOTS, _AMPLE_SLOTS = 6, 32
_SNAPSHOT_BYTES = 1 << 30
_LEAST_SNAPSHOTS, _MOST_SNAPSHOTS = 16, 4096


@dataclass(frozen=True)
class SlotCost:
    num_bytes: int
    """Of one slot. 0 if no layer is recurrent."""
    args: EngineArgs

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
        least = max(_LEAST_SNAPSHOTS, self.args.max_num_seqs)
        return min(max(_SNAPSHOT_BYTES // self.num_bytes, least), _MOST_SNAPSHOTS)

    def num_within(self, room_bytes: int) -> int:
        """As many as fit and can be used, unless the user has said how many."""
        if not self.num_bytes:
            return 0
        if given := self.args.state_memory_bytes:
            return given // self.num_bytes
        most = SLOTS_PER_SEQUENCE * self.args.max_num_seqs + self.num_snapshots
        return min(max(room_bytes // self.num_bytes, _LEAST_SLOTS), most)

    def num_beside(self, kv_bytes: int, room_bytes: int) -> int:
        """Before the context is chosen, which would otherwise leave too few for a chat to find its snapshots again."""
        ample = 0 if self.args.max_model_len else min(_AMPLE_SLOTS * self.num_bytes, room_bytes // 6)
        return self.num_within(max(kv_bytes // 4, ample))
