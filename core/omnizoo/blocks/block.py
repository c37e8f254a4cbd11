"""What a block of a decoder states, and the step that it runs in."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeAlias, TypeVar

from torch import Tensor

from omnizoo.blocks.adapters import Modules, mixed
from omnizoo.kernels import Cache, Kernels, PagedBatch, Rotation
from omnizoo.layers import Weights

T = TypeVar("T")


class KeysAndValues(NamedTuple):
    """A state that lives in pages, and grows with each token."""

    num_heads: int
    head_size: int

    @property
    def values_per_token(self) -> int:
        return 2 * self.num_heads * self.head_size


class Recurrent(NamedTuple):
    """A state that lives in a slot, in float32. It does not grow, and cannot be taken back to an earlier token."""

    num_values: int


State: TypeAlias = KeysAndValues | Recurrent


class Cut(NamedTuple):
    """A module's outputs (axis 0) or inputs (1) are sections, such as queries and keys. A rank has a range of each."""

    axis: int
    sections: Sequence[tuple[int, range]]


class Group(NamedTuple):
    """Consecutive sequences of a step that share an adapter, with their tokens and their part of `output_rows`."""

    sequences: slice
    tokens: slice
    outputs: slice


@dataclass(frozen=True, kw_only=True, eq=False)
class Step:
    """The tokens being fed. They come from several sequences, each of which may have begun in an earlier step."""

    kernels: Kernels
    positions: Tensor
    """`[tokens, axes]`"""
    rotation: Rotation
    batch: PagedBatch
    media_rows: Sequence[tuple[int, Tensor]]
    """Features, each for the tokens from the given one on."""
    output_rows: Tensor
    """The tokens whose logits are wanted."""
    groups: Sequence[Group]

    def part(self, group: Group) -> Self:
        """For one group's tokens alone, in a block that reads neither `media_rows` nor `groups`."""
        (sequences, tokens, outputs), batch = group, self.batch
        return replace(
            self,
            positions=self.positions[tokens],
            rotation=replace(self.rotation, cos=self.rotation.cos[tokens], sin=self.rotation.sin[tokens]),
            batch=PagedBatch(
                query_starts=batch.query_starts[sequences.start : sequences.stop + 1] - tokens.start,
                lengths=batch.lengths[sequences],
                page_table=batch.page_table[sequences],
                slots=batch.slots[tokens],
                state_sources=None if batch.state_sources is None else batch.state_sources[sequences],
                state_targets=None if batch.state_targets is None else batch.state_targets[tokens],
            ),
            output_rows=self.output_rows[outputs] - tokens.start,
        )


class DecoderBlock(ABC, Generic[T]):
    """Data only, so that one serves for planning, for every adapter and, once sharded, for every rank."""

    acts_without_media: ClassVar[bool] = True
    """If not, a step without media passes it over, and may be fused although this block cannot be."""

    @abstractmethod
    def load(self, weights: Weights, hidden_size: int) -> Modules:
        """Its tensors, in modules that treat each row by itself."""

    @abstractmethod
    def forward(self, modules: Modules, x: Tensor, step: Step, cache: Cache) -> T:
        """From the stream `[tokens, hidden]`, which it may overwrite. `cache` has a tensor for each of its `states`."""

    def run(self, modules: Sequence[Modules], x: Tensor, step: Step, cache: Cache) -> T:
        """With the modules of each of the step's groups."""
        return self.forward(mixed(modules, [group.tokens for group in step.groups]), x, step, cache)

    @property
    def states(self) -> Sequence[State]:
        """What it keeps of each sequence between steps."""
        return ()

    def working_values(self, native: bool) -> int:
        """For each token, beside copies of the stream. `native` kernels apply an activation without temporaries."""
        return 0

    @property
    def stream_copies(self) -> int:
        """Further rows as wide as the stream that it holds for each token."""
        return 0

    def shard(self, rank: int, size: int) -> tuple[Self, Mapping[str, Cut]]:
        """A rank's part of the block, and the cut of each module by name. Without cuts, every rank runs it whole."""
        return self, {}

    def indivisible(self, size: int) -> str | None:
        """What it has that so many ranks cannot share."""
        return None

    def fused(self, modules: Modules) -> Any:
        """Its record from `kernels/fusing.py`, or None if it runs only operation by operation."""
        return None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "fused" not in vars(cls):  # its parent's record would leave out whatever it changes
            cls.fused = DecoderBlock.fused  # type: ignore[method-assign]


def share_of(count: int, rank: int, size: int) -> range:
    """As even a share as there is. With fewer things than ranks, neighbours hold the same one."""
    start = count * rank // size
    return range(start, max(count * (rank + 1) // size, start + 1))


def section_of(num_heads: int, own: range, head_size: int) -> tuple[int, range]:
    """For a `Cut` that gives a rank these heads."""
    return num_heads * head_size, range(own.start * head_size, own.stop * head_size)
