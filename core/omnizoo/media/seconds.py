"""A video file with its sound, cut into seconds: for each, the frame at its start and its samples."""

import hashlib
import math
import threading
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import PIL.Image
from numpy.typing import NDArray
from PIL.Image import Image, Resampling

from omnizoo.media.blobs import Blob, is_blob, open_blob
from omnizoo.media.containers import check_seconds
from omnizoo.media.sampling import FrameChoice
from omnizoo.media.settings import MediaLimits
from omnizoo.media.sounds import NoSoundTrackError, SoundFile
from omnizoo.media.source import Source
from omnizoo.media.video_decoding import VideoTrack, decode_frames, scan_video
from omnizoo.media.videos import frames_at
from omnizoo.media.worker import run_in_worker
from omnizoo.types import Audio, AudioSize, ImageSize, InputError

_CODEC_SLACK = 0.15
"""Seconds by which two tracks' ends may differ merely because codecs pad sound."""
_SHORTEST_SOUND = 0.05
_BYTES_IN_A_PASS = 256 << 20


class ClipSeconds:
    def __init__(self, source: Any, rate: int, limits: MediaLimits) -> None:
        if not is_blob(source):
            raise InputError("use_audio needs a video file, as a path, URL or bytes. Frames alone have no sound.")
        self._blob, self._rate, self._limits = open_blob(source, limits), rate, limits
        self._video = video = run_in_worker(scan_video, self._blob.content, limits, seconds=limits.max_decode_seconds)
        self.frame_size = ImageSize(width=video.picture.size[0], height=video.picture.size[1])
        self.warnings = list(video.warnings)
        self._sound: SoundFile | None = None
        self._video_start, self._sound_start = 0.0, 0
        try:
            self._sound = SoundFile(self._blob, rate, limits)
        except NoSoundTrackError:
            self.warnings.append("it has no sound track, so each frame comes with silence.")
        self._num_samples = round(video.duration * rate) if self._sound is None else self._align(self._sound)
        check_seconds(self._num_samples / rate, limits.max_video_seconds, "video")
        whole, rest = divmod(self._num_samples, rate)
        self.count = max(whole + (rest >= _SHORTEST_SOUND * rate), 1)

    def cut(self, count: int, *, fill_last: bool) -> Iterator[tuple[Source[Any, Any], Source[Any, Any]]]:
        """The first `count` seconds. With `fill_last`, silence makes a last partial second whole."""
        rate = self._rate
        frames = _Frames(self._blob, self._video, self._frame_numbers()[:count], self._limits)
        samples = _Samples(self._sound, self._sound_start, count * rate, rate)
        for second in range(count):
            left, warning = self._num_samples - second * rate, None
            length = rate if fill_last or left < _SHORTEST_SOUND * rate else min(left, rate)
            if left < rate:
                result = "silence fills the rest" if length == rate else "its last unit is that short"
                warning = f"it ends with a partial second of {left / rate:.2f} s; {result}."
            elif left > rate and second == self.count - 1:
                warning = f"its last partial second, of {left / rate - 1:.3f} s, is too short to hear and was left out."
            yield _Frame(frames, second, self.frame_size), _Sound(samples, second * rate, length, warning)

    def _align(self, sound: SoundFile) -> int:
        """Put both tracks on one clock, and return the clip's length in samples."""
        self.warnings += sound.warnings
        if abs(delay := sound.track.start - self._video.start) > _CODEC_SLACK:
            self._video_start, self._sound_start = max(-delay, 0), round(max(delay, 0) * self._rate)
        video_end = round((self._video_start + self._video.duration) * self._rate)
        sound_end = self._sound_start + sound.size.num_samples
        if abs(gap := (sound_end - video_end) / self._rate) > _CODEC_SLACK:
            self.warnings.append(
                f"its sound outlasts its frames by {gap:.1f} s; the last frame stands in."
                if gap > 0
                else f"its sound ends {-gap:.1f} s before its frames; silence stands in."
            )
            return max(sound_end, video_end)
        return min(sound_end, math.ceil(video_end / self._rate) * self._rate)  # padding starts no new second

    def _frame_numbers(self) -> NDArray[np.int64]:
        times = self._video.times
        if len(times) == 1:
            return np.zeros(self.count, np.int64)
        count = self.count + (self.count == len(times))  # asked for as many as there are, it would take them all
        return frames_at(times, FrameChoice(count=count, start=-self._video_start, stop=count - 1 - self._video_start))[
            0
        ]


class _Frames:
    """Decoded together when the first is wanted, and each let go once taken. Memory bounds how many share a pass."""

    def __init__(self, blob: Blob, track: VideoTrack, numbers: NDArray[np.int64], limits: MediaLimits) -> None:
        self._blob, self._track, self._numbers, self._limits = blob, track, numbers, limits
        self._in_a_pass = max(_BYTES_IN_A_PASS // (3 * math.prod(track.picture.size)), 1)
        self._waiting: dict[int, NDArray[np.uint8]] = {}
        self._lock = threading.Lock()

    @cached_property
    def _file_digest(self) -> bytes:
        return self._blob.digest()

    def digest(self, second: int) -> bytes:
        return hashlib.sha256(b"frame %d of " % self._numbers[second] + self._file_digest).digest()

    def take(self, second: int) -> NDArray[np.uint8]:
        with self._lock:
            if second not in self._waiting:
                first = second - second % self._in_a_pass
                # Threads ask a little out of order, so the pass before may still be needed.
                self._waiting = {s: f for s, f in self._waiting.items() if abs(s - first) <= self._in_a_pass}
                self._waiting.update(enumerate(self._decode(self._numbers[first : first + self._in_a_pass]), first))
            return self._waiting.pop(second)

    def _decode(self, numbers: NDArray[np.int64]) -> NDArray[np.uint8]:
        picture, places = self._track.picture, self._track.places
        frames = run_in_worker(
            decode_frames,
            self._blob.content,
            picture,
            numbers.tolist(),
            None if places is None else places[numbers],
            picture.size,
            Resampling.BICUBIC,
            seconds=self._limits.max_decode_seconds,
        )
        _require_same(self._blob.digest(), self._file_digest)
        return frames


class _Frame(Source[Image, ImageSize]):
    def __init__(self, frames: _Frames, second: int, size: ImageSize) -> None:
        self._frames, self._second, self.size = frames, second, size

    def digest(self) -> bytes:
        return self._frames.digest(self._second)

    def load(self) -> Image:
        return PIL.Image.fromarray(self._frames.take(self._second))


class _Samples:
    """The first `length` samples of a clip whose sound begins at `start`, decoded once."""

    def __init__(self, sound: SoundFile | None, start: int, length: int, rate: int) -> None:
        self._sound, self._start, self._length, self.rate = sound, start, length, rate
        self._samples: NDArray[np.float32] | None = None
        self._lock = threading.Lock()

    @cached_property
    def _file_digest(self) -> bytes:
        return self._sound.digest() if self._sound else b"silence"

    def digest(self) -> bytes:
        return b"%d %d " % (self._start, self.rate) + self._file_digest

    def load(self) -> NDArray[np.float32]:
        with self._lock:
            if self._samples is None:
                samples = np.zeros(self._length, np.float32)
                if self._sound and self._start < self._length:
                    heard = self._sound.load(self._length - self._start).samples
                    _require_same(self._sound.digest(), self._file_digest)
                    samples[self._start : self._start + len(heard)] = heard
                self._samples = samples
            return self._samples


class _Sound(Source[Audio, AudioSize]):
    def __init__(self, samples: _Samples, start: int, length: int, warning: str | None) -> None:
        self._samples, self._start, self.size = samples, start, AudioSize(num_samples=length)
        self.warnings = (warning,) if warning else ()

    def digest(self) -> bytes:
        return hashlib.sha256(
            b"%d from %d of " % (self.size.num_samples, self._start) + self._samples.digest()
        ).digest()

    def load(self) -> Audio:
        return Audio(self._samples.load()[self._start : self._start + self.size.num_samples], self._samples.rate)


def _require_same(digest: bytes, earlier: bytes) -> None:
    """Once a pass, since a file that was just written is hashed anew each time."""
    if digest != earlier:
        raise InputError("it changed while its request was waiting. Leave it as it is until then, or pass a copy.")
