"""Opening a video or audio file with PyAV."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, Protocol

from omnizoo.types import InputError

# Only formats that hold their own content. Playlists and concat lists would lead on to other files and URLs.
_FORMATS = (
    "mov,matroska,avi,gif,apng,mpegts,mpeg,mpegvideo,flv,asf,h264,hevc,ivf,wav,w64,flac,mp3,ogg,aac,aiff,caf,au,amr,ac3"
)


class Opens(Protocol):
    """Such as a `Blob`."""

    def open(self) -> IO[bytes]: ...


@contextmanager
def open_container(blob: Opens) -> Iterator[Any]:
    import av

    with blob.open() as file:
        try:
            container = av.open(
                Nameless(file),
                "r",
                container_options={"format_whitelist": _FORMATS, "protocol_whitelist": "none"},
                metadata_errors="replace",
            )
        except (av.FFmpegError, OSError):
            raise InputError(
                "it is not a whole video or audio file in a known format, such as MP4, MOV, MKV, WebM, AVI, GIF, "
                "WAV, FLAC, MP3, Ogg or AAC."
            ) from None
        with container:
            yield container


def main_track(streams: Any) -> Any:
    """The one that a player would choose, or None. Cover art does not count, and an animation precedes its still."""
    tracks = [stream for stream in streams if not stream.disposition & type(stream.disposition).attached_pic]
    track = min(tracks, key=lambda s: (s.frames == 1, not s.disposition & type(s.disposition).default), default=None)
    if track is not None and track.codec_context is None:
        raise InputError(f"there is no decoder for its {track.type} track. Convert it to a common codec.")
    return track


def packets_of(container: Any, track: Any) -> Iterator[Any]:
    return (packet for packet in container.demux(track) if packet.size)


class Nameless:
    """A file object whose format can be judged only from its bytes."""

    def __init__(self, file: Any) -> None:
        self.read, self.readinto, self.tell, self._seek = file.read, file.readinto, file.tell, file.seek

    def seek(self, offset: int, whence: int = 0) -> int:
        try:
            return int(self._seek(offset, whence))
        except (OSError, ValueError):  # demuxers try places before the start of a short file
            return -1
