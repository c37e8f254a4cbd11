"""Media, their sizes, and the errors that users see."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, TypeAlias

if TYPE_CHECKING:  # the command's help needs this module, and should not wait for NumPy
    import numpy as np
    from numpy.typing import NDArray

Kind: TypeAlias = Literal["image", "video", "audio"]
KINDS: tuple[Kind, ...] = ("image", "video", "audio")


class InputError(ValueError):
    """A request or an option is wrong. The engine is unharmed."""


class CheckpointError(ValueError):
    """A model cannot be found, recognised or loaded."""


class EngineError(RuntimeError):
    """A request failed through no fault of its input: in a plugin, in a kernel, or because the engine stopped."""


@dataclass(frozen=True, eq=False)
class Video:
    frames: "NDArray[np.uint8]"
    """RGB, `[frames, height, width, 3]`."""
    timestamps: tuple[float, ...] | None = None
    """When each frame is shown, in seconds. None for frames that came without timing."""
    duration: float | None = None


@dataclass(frozen=True, eq=False)
class Audio:
    samples: "NDArray[np.float32]"
    """Mono, nominally between -1 and 1."""
    sample_rate: int


@dataclass(frozen=True, kw_only=True)
class ImageSize:
    width: int
    height: int

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"


@dataclass(frozen=True, kw_only=True)
class VideoSize:
    width: int
    height: int
    num_frames: int
    timestamps: tuple[float, ...] | None = None
    duration: float | None = None

    def __str__(self) -> str:
        return f"{self.num_frames} frames of {self.width}x{self.height}"


@dataclass(frozen=True, kw_only=True)
class AudioSize:
    num_samples: int
    """At the model's rate."""

    def __str__(self) -> str:
        return f"{self.num_samples} samples"


Size: TypeAlias = ImageSize | VideoSize | AudioSize
