"""How files are decoded (`media_io_kwargs`), and how large they may be (`media_limits`)."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from omnizoo.fields import Checked, option, refuse_unknown, require_mapping
from omnizoo.media.page_selection import read_ranges
from omnizoo.quota import Quota
from omnizoo.types import KINDS, InputError


@dataclass(frozen=True, kw_only=True)
class MediaLimits(Checked):
    """Set for the engine only, so that no request can raise them."""

    max_items: int = option(4096, "Images, pages, videos and sounds in one request.", minimum=1)
    max_image_bytes: int = option(1 << 30, "Of one image or document.", minimum=1)
    max_clip_bytes: int = option(1 << 40, "Of one video or audio file on disk.", minimum=1)
    max_download_bytes: int = option(2 << 30, "Of anything that is fetched or read into memory.", minimum=1)
    max_pixels: int = option(1 << 28, "Of one image, page or frame.", minimum=1)
    max_video_seconds: float = option(7 * 86400.0, "Of one video.", above=0)
    max_audio_seconds: float = option(6 * 3600.0, "Of one sound.", above=0)
    max_download_seconds: float = option(300.0, "To fetch one URL.", above=0)
    max_decode_seconds: float = option(600.0, "To decode one item.", above=0)

    def require(self, name: str, amount: float, finding: str, remedy: str = "Send less") -> None:
        """Refuse an `amount` above the limit `name`, starting the message with `finding`."""
        if amount > (most := getattr(self, name)):
            raise InputError(f"{finding}, and {name} in media_limits is {most}. {remedy}, or raise the limit.")

    def require_seconds(self, kind: Literal["video", "audio"], seconds: float) -> None:
        self.require(f"max_{kind}_seconds", seconds, "it lasts too long", "Cut it")

    def require_pixels(self, width: int, height: int) -> None:
        if width <= 0 or height <= 0:
            raise InputError(f"the image is empty ({width}x{height}).")
        self.require("max_pixels", width * height, f"it has {width}x{height} pixels")


@dataclass(frozen=True, kw_only=True)
class ImageSettings(Checked):
    rgba_background_color: list[int] | None = option(None, "What shows through transparency. Default: white.")
    image_mode: Literal["RGB"] = option("RGB", "Accepted for vLLM's sake.")
    dpi: float = option(144.0, "The resolution of a PDF's pages.", minimum=1, maximum=2400)
    color_profile: Literal["apply", "ignore"] = option("apply", "Whether an ICC profile converts colours to sRGB.")
    pages: int | str | None = option(None, 'Which pages of a PDF or TIFF, from 1, as in "2-5,8,11-". Default: all.')

    def __post_init__(self) -> None:
        super().__post_init__()
        color = self.rgba_background_color
        if color is not None and (len(color) != 3 or not all(0 <= value <= 255 for value in color)):
            raise InputError(f"rgba_background_color must be three integers from 0 to 255, not {color}.")
        if self.pages is not None:
            read_ranges(self.pages)


@dataclass(frozen=True, kw_only=True)
class VideoSettings(Checked):
    """With neither, the family chooses the frames."""

    fps: float | None = option(None, "Take this many frames for each second.", above=0)
    num_frames: int | None = option(
        None, "Take this many frames, evenly; with fps, at most so many. -1: all.", minimum=-1
    )


@dataclass(frozen=True, kw_only=True)
class AudioSettings(Checked):
    pass


@dataclass(frozen=True, kw_only=True)
class MediaSettings:
    image: ImageSettings = field(default_factory=ImageSettings)
    video: VideoSettings = field(default_factory=VideoSettings)
    audio: AudioSettings = field(default_factory=AudioSettings)
    limits: MediaLimits = field(default_factory=MediaLimits)
    room: Quota | None = None
    """For what is held while a request waits. Without one there is no bound."""

    def updated(self, media_io_kwargs: Any) -> Self:
        """With one more layer on top. Its video settings replace the earlier ones whole, since the two interact."""
        layer = require_mapping("media_io_kwargs", media_io_kwargs)
        refuse_unknown("kind of media in media_io_kwargs", layer, KINDS)
        changes: dict[str, Any] = {}
        for kind, values in layer.items():
            try:
                if given := require_mapping("it", values):
                    changes[kind] = replace(VideoSettings() if kind == "video" else getattr(self, kind), **given)
            except InputError as error:
                raise InputError(f"media_io_kwargs, {kind}: {error}") from None
        return replace(self, **changes)

    @classmethod
    def of_engine(cls, media_io_kwargs: Any, media_limits: Mapping[str, Any] | None) -> Self:
        try:
            limits = MediaLimits(**require_mapping("it", media_limits))
        except InputError as error:
            raise InputError(f"media_limits: {error}") from None
        return cls(limits=limits).updated(media_io_kwargs)
