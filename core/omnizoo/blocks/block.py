"""What a block of a decoder states, and the step that it runs in."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeAlias, TypeVar, cast

import torch
from torch import Tensor

from omnizoo.blocks.adapters import Modules, can_mix, mixed
from omnizoo.blocks.recurrence import Recurrence, scan
from omnizoo.blocks.rotary import Rotary
from omnizoo.kernels import AttentionRule, Cache, Kernels, PagedBatch, Rotation
from omnizoo.layers import Weights

T = TypeVar("T")
CAUSAL = AttentionRule()


class KeysAndValues(NamedTuple):
    """A state that lives in pages, and grows with each token."""

    num_heads: int
    head_size: int
    window: int | None = None
    """Only so many of the latest tokens are read, so earlier pages are released."""

    @property
    def values_per_token(self) -> int:
        return 2 * self.num_heads * self.head_size


class Recurrent(NamedTuple):
    """A state that lives in a slot, in float32. It does not grow, and cannot be taken back to an earlier token."""

    num_values: int


@dataclass(frozen=True)
class CrossKeysAndValues:
    """A state of an item, not of a sequence: written once, to pages that all who attend to that item share."""

    num_heads: int
    head_size: int

    @property
    def values_per_row(self) -> int:
        return 2 * self.num_heads * self.head_size


State: TypeAlias = KeysAndValues | Recurrent | CrossKeysAndValues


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
    token_ids: Tensor
    """`[tokens]`"""
    positions: Tensor
    """`[tokens, axes]`"""
    rotations: Mapping[Rotary | None, Rotation]
    """The angles by each table that a block names, and under None by the spec's own."""
    batch: PagedBatch
    media_rows: Sequence[tuple[int, Tensor]]
    """Features, each for the tokens from the given one on."""
    output_rows: Tensor
    """The tokens whose logits are wanted."""
    groups: Sequence[Group]
    shares_keys: bool = False
    """Whether any layer reads another's keys and values."""
    carried: dict[str, Tensor] = field(default_factory=dict)
    """What a block leaves for later ones of this step, with a row for each token."""
    states: Sequence[State] = ()
    """Those of the block that is running, where it has any."""

    @property
    def rotation(self) -> Rotation:
        return self.rotations[None]

    def rotation_of(self, rotary: Rotary | None) -> Rotation:
        return self.rotations[rotary]

    def attend(
        self, queries: Tensor, keys: Tensor | None, values: Tensor | None, cache: Tensor, rule: AttentionRule = CAUSAL
    ) -> Tensor:
        """Cache `[tokens, kv_heads, head_size]` keys and values, or use those that an earlier layer has cached.

        Queries are `[tokens, heads, head_size]`. Returns `[tokens, heads * head_size]`.
        """
        if keys is not None and self.states and (*keys.shape[1:], rule.window) not in self.states:
            raise RuntimeError(  # it would write into pages of another size, or into another sequence's
                f"A block attends with keys of {list(keys.shape)} and window={rule.window}, "
                f"but its states are {list(self.states)}. Make them agree."
            )
        if keys is None or values is None or self.shares_keys or rule != CAUSAL:
            return self.kernels.masked_attention(queries, keys, values, self.batch, cache, rule)
        return self.kernels.paged_attention(queries, keys, values, self.batch, cache)

    def scan(self, function: Recurrence, x: Tensor, states: Tensor) -> Tensor:
        """Run each sequence's rows of x on from its recurrent state. `states` is that of a `Recurrent` in `cache`."""
        return scan(function, x, self.batch, states)

    def part(self, group: Group) -> Self:
        """For one group's tokens alone."""
        (sequences, tokens, outputs), batch = group, self.batch
        return replace(
            self,
            token_ids=self.token_ids[tokens],
            positions=self.positions[tokens],
            rotations={key: replace(r, cos=r.cos[tokens], sin=r.sin[tokens]) for key, r in self.rotations.items()},
            carried={name: rows[tokens] for name, rows in self.carried.items()},
            batch=PagedBatch(
                query_starts=batch.query_starts[sequences.start : sequences.stop + 1] - tokens.start,
                lengths=batch.lengths[sequences],
                page_table=batch.page_table[sequences],
                slots=batch.slots[tokens],
                state_sources=_rows(batch.state_sources, sequences),
                state_targets=_rows(batch.state_targets, tokens),
                horizons=_rows(batch.horizons, tokens),
                window_page_table=_rows(batch.window_page_table, sequences),
                window_slots=_rows(batch.window_slots, tokens),
                cross_page_table=_rows(batch.cross_page_table, sequences),
                cross_lengths=_rows(batch.cross_lengths, sequences),
            ),
            media_rows=[(at - tokens.start, rows) for at, rows in self.media_rows if tokens.start <= at < tokens.stop],
            output_rows=self.output_rows[outputs] - tokens.start,
            groups=[Group(*(slice(0, own.stop - own.start) for own in group))],
        )


class DecoderBlock(ABC, Generic[T]):
    """Data only, so that one serves for planning, for every adapter and, once sharded, for every rank."""

    acts_without_media: ClassVar[bool] = True
    """If not, a step without media passes it over, and may be fused although this block cannot be."""

    @abstractmethod
    def load(self, weights: Weights, hidden_size: int) -> Modules:
        """Its tensors, bare or in modules that treat each row by itself."""

    @abstractmethod
    def forward(self, modules: Modules, x: Tensor, step: Step, cache: Cache) -> T:
        """From the stream `[tokens, hidden]`, which it may overwrite. `cache` has a tensor for each of its `states`."""

    def run(self, modules: Sequence[Modules], x: Tensor, step: Step, cache: Cache) -> T:
        """With the modules of each of the step's groups."""
        if states := self.states:
            step = replace(step, states=states)
        if can_mix(modules):
            return self.forward(mixed(modules, [group.tokens for group in step.groups]), x, step, cache)
        turns = [(own, x[group.tokens], step.part(group)) for own, group in zip(modules, step.groups, strict=True)]
        outputs = [cast(Tensor, self.forward(own, rows, part, cache)) for own, rows, part in turns]
        step.carried.update(
            {name: torch.cat([part.carried[name] for *_, part in turns]) for name in turns[0][2].carried}
        )
        return cast(T, torch.cat(outputs))

    @property
    def states(self) -> Sequence[State]:
        """What it keeps of each sequence between steps."""
        return ()

    @property
    def borrows_from(self) -> int | None:
        """The earlier layer whose keys and values it is given as its `cache`, in place of states of its own."""
        return None

    @property
    def rotaries(self) -> Sequence[Rotary]:
        """The tables other than the spec's that it asks the step for."""
        return ()

    @property
    def sees_ahead(self) -> bool:
        """Whether it attends by a rule that does."""
        return False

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


def _rows(tensor: Tensor | None, rows: slice) -> Tensor | None:
    return None if tensor is None else tensor[rows]


def share_of(count: int, rank: int, size: int) -> range:
    """As even a share as there is. With fewer things than ranks, neighbours hold the same one."""
    start = count * rank // size
    return range(start, max(count * (rank + 1) // size, start + 1))


def section_of(num_heads: int, own: range, head_size: int) -> tuple[int, range]:
    """For a `Cut` that gives a rank these heads."""
    return num_heads * head_size, range(own.start * head_size, own.stop * head_size)
