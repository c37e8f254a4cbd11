"""What a worker does with a video file: list its frames, and decode some of them."""

from array import array
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import PIL.Image
from numpy.typing import NDArray
from PIL import ImageSequence
from PIL.Image import Image, Resampling, Transpose
from PIL.WebPImagePlugin import WebPImageFile

from omnizoo.media.blobs import Blob
from omnizoo.media.decoders.appearance import as_seen, upright_size
from omnizoo.media.decoders.containers import main_track, open_container, packets_of
from omnizoo.media.settings import ImageSettings, MediaLimits
from omnizoo.types import InputError

_ASSUMED_RATE = 25
_DECODER_PIXEL_BYTES = 48  # the frames that a codec refers to, and one on its way to RGB
_UNTIMED_WEBP_MS = 100  # how long browsers show a frame that gives no duration
# These record when a frame is decoded, not when it is shown.
_WITHOUT_DISPLAY_TIMES = ("avi", "h264", "hevc", "mpegvideo")
# By the signs of the display matrix's four entries that turn and mirror.
_TURNS = {
    (0, -1, 1, 0): Transpose.ROTATE_90,
    (-1, 0, 0, -1): Transpose.ROTATE_180,
    (0, 1, -1, 0): Transpose.ROTATE_270,
    (-1, 0, 0, 1): Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Transpose.FLIP_TOP_BOTTOM,
    (0, 1, 1, 0): Transpose.TRANSPOSE,
    (0, -1, -1, 0): Transpose.TRANSVERSE,
}


@dataclass(frozen=True, kw_only=True, eq=False)
class VideoTrack:
    """A file's frames, or those that were picked by indexing it."""

    decoder: Literal["pyav", "decord", "pillow"]
    size: tuple[int, int]
    """Upright, with square pixels."""
    turn: Transpose | None = None
    start: float = 0.0
    """Of the file's first frame, in seconds on the clock that its tracks share."""
    duration: float
    num_packets: int
    numbers: NDArray[np.int64]
    times: NDArray[np.float64]
    """Of each frame, in seconds from the file's first."""
    places: NDArray[np.int64] | None = None
    """For each frame: its time stamp, the packet to start decoding at, and its own. None if frames must be counted."""
    warnings: tuple[str, ...] = ()

    def __getitem__(self, picked: NDArray[np.int64] | slice) -> Self:
        places = None if self.places is None else self.places[picked]
        return replace(self, numbers=self.numbers[picked], times=self.times[picked], places=places)


def scan_video(blob: Blob) -> VideoTrack:
    """From the packets, since headers are often missing or wrong. Only the first frame is decoded."""
    limits = blob.limits
    with blob.open() as file:
        start = file.read(12)
    if start[:4] == b"RIFF" and start[8:] == b"WEBP":  # FFmpeg reads none that is animated
        return _scan_webp(blob)
    with open_container(blob) as container:
        if (track := main_track(container.streams.video)) is None:
            raise InputError("it has no video track. Pass a sound as audio.")
        codec, tick = track.codec_context, float(track.time_base)
        _check_pixels(codec.width, codec.height, limits)
        codec.options = {"max_pixels": str(min(2 * limits.max_pixels + (1 << 16), (1 << 31) - 1))}  # with padding
        usual = max(round(1 / (float(track.guessed_rate or _ASSUMED_RATE) * tick)), 1)
        counted = container.format.name in _WITHOUT_DISPLAY_TIMES and codec.has_b_frames
        rows, first, cut_short, following = array("q"), None, False, 0
        for packet in packets_of(container, track):
            counted = counted or packet.pts is None
            stamp = packet.dts if counted else packet.pts
            stamp, length = following if stamp is None else stamp, packet.duration or 0
            following, cut_short = stamp + (length or usual), packet.is_corrupt
            rows.extend((stamp, length, packet.is_keyframe, not packet.is_discard))
            limits.require_seconds("video", (stamp - rows[0]) * tick)
            if first is None and (packet.is_keyframe or codec.is_open):
                first = next(iter(codec.decode(packet)), None)
        if first is None and rows:
            first = next(iter(codec.decode(None)), None)
        stamps, lengths, keys, shown = np.frombuffer(rows, np.int64).reshape(-1, 4)[: -1 if cut_short else None].T
        if first is None or not keys.any() or not shown.any():
            raise InputError("its video track has no frames. Check that the file is whole.")
        places = _places(stamps, keys, shown)
        times = (places[:, 0] - places[0, 0]) * tick
        duration = times[-1] + tick * (lengths[places[-1, 2]] or usual)
        limits.require_seconds("video", duration)
        size, turn = _shown(first, track.sample_aspect_ratio)
        _check_pixels(*size, limits)
        cut_short = cut_short or (track.duration or 0) * tick > duration + 1
        keys_so_far = np.cumsum(keys)
        open_groups = (keys_so_far[places[:, 1]] != keys_so_far[places[:, 2]]).any()
        plain = len(places) == len(stamps) and not (cut_short or counted or open_groups or turn is not None)
        plain = plain and (codec.name, first.format.name, size) == ("h264", "yuv420p", (first.width, first.height))
        plain = plain and "mp4" in container.format.name and len(container.streams.video) == 1
        # On other files than plain H.264 in MP4 decord may fail, and with open groups it returns the wrong frames.
        return VideoTrack(
            decoder="decord" if plain and find_spec("decord") else "pyav",
            size=size,
            turn=turn,
            start=float(places[0, 0] * tick),
            duration=round(float(duration), 9),
            num_packets=len(stamps),
            numbers=np.arange(len(times)),
            times=times.round(9),
            places=None if counted else places,
            warnings=(f"the file seems cut short: its frames end after {duration:.1f} s.",) if cut_short else (),
        )


def decoder_bytes(blob: Blob, track: VideoTrack) -> int:
    """What `decode_frames` holds beside its result."""
    copy = blob.num_bytes if track.decoder == "decord" and isinstance(blob.content, bytes) else 0
    return 2 * copy + track.size[0] * track.size[1] * _DECODER_PIXEL_BYTES


def decode_frames(blob: Blob, track: VideoTrack, size: tuple[int, int], resample: Resampling) -> NDArray[np.uint8]:
    """The track's frames, whose numbers must not fall, each resized as it comes."""
    frames = np.empty((len(track.numbers), size[1], size[0], 3), np.uint8)
    decode = {"pyav": _by_pyav, "decord": _by_decord, "pillow": _by_pillow}[track.decoder]
    count = 0
    for count, image in enumerate(decode(blob, track), 1):
        frames[count - 1] = np.asarray(image.resize(track.size, Resampling.BICUBIC).resize(size, resample))
    if count < len(frames):
        raise InputError(f"frame {track.numbers[count]} cannot be decoded. Check that the file is whole.")
    return frames


def _scan_webp(blob: Blob) -> VideoTrack:
    with blob.open() as file:
        image, milliseconds = WebPImageFile(file), [0]
        _check_pixels(*image.size, blob.limits)
        for frame in ImageSequence.Iterator(image):
            frame.load()  # only now is its duration known
            milliseconds.append(milliseconds[-1] + (frame.info.get("duration") or _UNTIMED_WEBP_MS))
            blob.limits.require_seconds("video", milliseconds[-1] / 1000)
        upright, times = upright_size(image), np.array(milliseconds[:-1]) / 1000
    return VideoTrack(
        decoder="pillow",
        size=(upright.width, upright.height),
        duration=milliseconds[-1] / 1000,
        num_packets=len(times),
        numbers=np.arange(len(times)),
        times=times,
    )


def _places(stamps: NDArray[np.int64], keys: NDArray[np.int64], shown: NDArray[np.int64]) -> NDArray[np.int64]:
    key_packets = np.flatnonzero(keys)
    packets = np.flatnonzero(shown & (np.arange(len(stamps)) >= key_packets[0]) & (stamps >= stamps[key_packets[0]]))
    packets = packets[np.unique(stamps[packets], return_index=True)[1]]
    key = np.searchsorted(key_packets, packets, "right") - 1
    key -= stamps[key_packets[key]] > stamps[packets]  # a frame shown before its key frame needs the one before
    return np.stack([stamps[packets], key_packets[key], packets], axis=1)


def _by_pillow(blob: Blob, track: VideoTrack) -> Iterator[Image]:
    with blob.open() as file:
        image = WebPImageFile(file)
        for number in track.numbers.tolist():
            image.seek(number)
            yield as_seen(image, ImageSettings())


def _by_decord(blob: Blob, track: VideoTrack) -> Iterator[Image]:
    """No header shows damage. decord gives up even on a packet that no frame needs, and PyAV then goes on."""
    import decord

    done = 0
    with blob.open() as file, suppress(decord.DECORDError, RuntimeError):
        # It would judge the format by the file's name, and would copy a file object.
        source = f"/dev/fd/{file.fileno()}" if isinstance(blob.content, Path) else file
        reader = decord.VideoReader(source, num_threads=2)
        for number in track.numbers.tolist() if len(reader) == track.num_packets else ():
            yield PIL.Image.fromarray(reader[number].asnumpy())
            done += 1
    if done < len(track.numbers):
        yield from _by_pyav(blob, track[done:])


def _by_pyav(blob: Blob, track: VideoTrack) -> Iterator[Image]:
    with open_container(blob) as container:
        stream = main_track(container.streams.video)
        stream.thread_type, stream.thread_count = "AUTO", 2
        packets, codec, places = packets_of(container, stream), stream.codec_context, track.places
        frames = _by_counting(packets, codec, track.numbers) if places is None else _by_place(packets, codec, places)
        yield from (_upright(frame, track.turn) for frame in frames)


def _by_place(packets: Iterator[Any], codec: Any, places: NDArray[np.int64]) -> Iterator[Any]:
    """Packets that no wanted frame needs are passed over. Seeking would need an index, which browsers do not write."""
    needed = np.zeros(places[:, 2].max() + 2, bool)
    for _, key, own in places:
        needed[key : own + 1] = True
    waiting = places.tolist()[::-1]
    frame = None
    for number, packet in zip(range(len(needed) - 1), packets, strict=False):
        if not needed[number]:
            continue
        pause = not needed[number + 1]
        for frame in codec.decode(packet) + (codec.decode(None) if pause else []):
            while waiting and frame.pts is not None and frame.pts >= waiting[-1][0]:
                waiting.pop()
                yield frame
        if pause:
            codec.flush_buffers()
            while frame and waiting and waiting[-1][2] <= number:  # its packet leaves the picture as it was
                waiting.pop()
                yield frame


def _by_counting(packets: Iterator[Any], codec: Any, numbers: NDArray[np.int64]) -> Iterator[Any]:
    def every_frame() -> Iterator[Any]:
        for packet in packets:
            if not packet.is_corrupt:
                yield from codec.decode(packet)
        yield from codec.decode(None)

    frames, frame, count = every_frame(), None, 0
    for number in numbers:
        while count <= number:
            frame, count = next(frames, frame), count + 1  # some encoders pad with packets that hold no frame
        yield frame


def _shown(frame: Any, pixel_aspect: Any) -> tuple[tuple[int, int], Transpose | None]:
    size = (max(round(frame.width * (pixel_aspect or 1)), 1), frame.height)
    if (data := frame.side_data.get("DISPLAYMATRIX")) is None:
        return size, None
    a, b, _, c, d = np.sign(np.round(np.frombuffer(bytes(data), np.int32)[:5] / 65536)).astype(int).tolist()
    turn = _TURNS.get((a, b, c, d))
    return size[::-1] if turn is not None and a == 0 else size, turn


def _upright(frame: Any, turn: Transpose | None) -> Image:
    if any(component.is_alpha for component in frame.format.components):
        image = PIL.Image.fromarray(frame.to_ndarray(format="rgba"))
        image = PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image).convert("RGB")
    else:
        image = PIL.Image.fromarray(frame.to_ndarray(format="rgb24"))
    return image if turn is None else image.transpose(turn)


def _check_pixels(width: int, height: int, limits: MediaLimits) -> None:
    limits.require("max_pixels", width * height, f"its frames are {width}x{height}", "Scale it down")
