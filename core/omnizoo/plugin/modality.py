"""How one kind of media becomes rows of features, and which tokens surround them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

import torch
from PIL.Image import Image
from torch import Tensor

from omnizoo.fields import Checked, option
from omnizoo.layers import Weights
from omnizoo.media.frame_selection import Clip, FrameChoice, FrameUse
from omnizoo.plugin.embeddings import embedding_rows
from omnizoo.plugin.options import Options
from omnizoo.types import Audio, AudioSize, ImageSize, Kind, Video, VideoSize


@dataclass(frozen=True, kw_only=True)
class Limit(Checked):
    """What the user declared in `limit_mm_per_prompt` for one kind of media. None: nothing was declared."""

    count: int | None = option(None, minimum=0)
    width: int | None = option(None, minimum=1)
    height: int | None = option(None, minimum=1)
    num_frames: int | None = option(None, minimum=1, maximum=2**24)
    length: int | None = option(None, "audio samples, at the model's rate", minimum=1)


@dataclass(frozen=True, kw_only=True)
class Budget:
    """The most that one item may cost. None: no bound."""

    max_rows: int | None = None
    max_piece_cost: int | None = None

    def allows(self, layout: "Layout") -> bool:
        return (self.max_rows is None or layout.num_rows <= self.max_rows) and (
            self.max_piece_cost is None or max(layout.piece_costs, default=0) <= self.max_piece_cost
        )


@dataclass(frozen=True, kw_only=True)
class Layout:
    """An item's geometry. Subclass it to carry more; its `repr` is part of the item's cache key."""

    num_rows: int
    """Rows of features that the decoder gets."""
    piece_costs: tuple[int, ...] = ()
    """For each independent piece (tile, frame, window), the tokens that the encoder works on."""
    warnings: tuple[str, ...] = ()
    """Whatever is cut, dropped or shrunk, for the output's `warnings`."""
    seen_size: ImageSize | None = None
    """The picture or each frame after resizing, without padding. Coordinates in answers may refer to it."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Rows:
    """A run of prompt positions that take the item's next `count` rows of features."""

    count: int
    token: str
    """The added token whose id stands at these positions in `prompt_token_ids`."""
    positions: Tensor | None = None
    """`[count]` or `[axes, count]` integers, relative to the cursor, which then moves past the largest.

    None counts up, as text does.
    """
    sees_ahead: bool = False
    """In layers whose `AttentionRule` sees ahead, each of these rows sees them all. They are computed in one step."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Piece:
    """One unit of an encoder's work. Subclass it to carry more."""

    values: Tensor
    """Pixels or a spectrogram. The core moves them to the kernels' device and type."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Features:
    rows: Tensor
    """`[layout.num_rows, decoder.feature_size]`, which is `hidden_size` unless the decoder has `feature_levels`."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Embedded:
    """An item whose features are already known."""

    layout: Layout
    features: Features


class Encoder(ABC):
    @abstractmethod
    def encode(self, pieces: Sequence[Any]) -> Sequence[Tensor]:
        """One output for each `Piece`. They may be of different items; none may influence another's output."""

    def assemble(self, outputs: Sequence[Tensor], layout: Any) -> Features:
        """Join the outputs of all of one item's pieces."""
        return Features(rows=torch.cat(list(outputs)))


MediaT = TypeVar("MediaT")
SizeT = TypeVar("SizeT")
OptionsT = TypeVar("OptionsT", bound=Options)
LayoutT = TypeVar("LayoutT", bound=Layout)


class Modality(ABC, Generic[MediaT, SizeT, OptionsT, LayoutT]):
    """Subclass `ImageModality`, `VideoModality` or `AudioModality`. Methods may be called from several threads."""

    kind: ClassVar[Kind]
    placeholder: str
    """How a raw prompt marks an item. `{n}` in it stands for the item's number, counted from 1."""
    options: OptionsT
    """The checkpoint's defaults."""
    encoder: Callable[[Weights], Encoder]
    """Builds the encoder. Modalities that hold the same factory object share one encoder."""
    max_items: int | None = None
    is_cross_attended: bool = False
    """Its rows go to the decoder's `CrossAttention` and take no tokens, so `placeholder` and `replace` are not used.

    Every request then has exactly one such item. Provisional.
    """

    @abstractmethod
    def layout(self, size: SizeT, options: OptionsT, budget: Budget) -> LayoutT:
        """All geometry, by arithmetic alone. Raises `InputError` for a size that the model cannot take.

        Where the authors' layout exceeds the budget, use fewer pixels or tiles and say so in `warnings`. The core
        refuses a layout that still exceeds it.
        """

    @abstractmethod
    def replace(self, layout: LayoutT, index: int) -> Sequence[str | Rows]:
        """What stands in for the placeholder of the request's `index`-th item of this kind, counted from 0.

        The text is trusted markup, and is tokenised together with its neighbours.
        """

    @abstractmethod
    def preprocess(self, item: MediaT, layout: LayoutT) -> Iterable[Piece]:
        """The pieces that `layout.piece_costs` lists, in order, best from a generator."""

    @abstractmethod
    def dummy(self, limit: Limit, options: OptionsT) -> Sequence[SizeT]:
        """The costliest sizes within the limit: one of them has the most rows, and one the largest piece.

        Where the limit leaves a video's or a sound's length open, the context bounds its rows; only the piece counts.
        """

    def chat_placeholder(self, index: int) -> str:
        """What chat writes for an item, where the template takes plain strings."""
        return self.placeholder.replace("{n}", str(index + 1))

    def from_embeddings(self, data: Any, options: OptionsT) -> Sequence[Embedded]:
        """Read one or more items' precomputed embeddings. The default suits a `replace` that needs only `num_rows`."""
        tensors = embedding_rows(data, f"{self.kind}_embeds")
        return [Embedded(layout=Layout(num_rows=len(rows)), features=Features(rows=rows)) for rows in tensors]

    def to_embeddings(self, items: Sequence[Embedded]) -> Any:
        """The inverse of `from_embeddings`."""
        return {f"{self.kind}_embeds": [item.features.rows for item in items]}


class ImageModality(Modality[Image, ImageSize, OptionsT, LayoutT]):
    kind = "image"


class VideoModality(Modality[Video, VideoSize, OptionsT, LayoutT]):
    kind = "video"

    def choose_frames(self, clip: Clip, options: OptionsT) -> FrameChoice:
        """Which frames of a file to take, unless `media_io_kwargs` says. Default: one a second, or 64 evenly."""
        count = max(round(clip.duration), 1)
        return FrameChoice(count=count, stop=count - 1) if count <= 64 else FrameChoice(count=64)

    def frame_use(self, layout: LayoutT) -> FrameUse | None:
        """Lets a file's frames be dropped and shrunk as they are decoded, which must not change the pieces."""
        return None


class AudioModality(Modality[Audio, AudioSize, OptionsT, LayoutT]):
    kind = "audio"
    sample_rate: int = 16000


AnyModality = Modality[Any, Any, Any, Any]
