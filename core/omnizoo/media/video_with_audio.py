"""A video file with its sound, cut into seconds: for each, the frame at its start and its samples."""

import math
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import PIL.Image
from numpy.typing import NDArray
from PIL.Image import Image, Resampling

from omnizoo.media.audio import SAMPLE_BYTES, AudioFile
from omnizoo.media.blobs import Blob
from omnizoo.media.decoders.audio import NoAudioTrackError
from omnizoo.media.decoders.videos import decode_frames, decoder_bytes, scan_video
from omnizoo.media.frame_selection import FrameChoice, frames_at
from omnizoo.media.source import Source, digest_of, require_same
from omnizoo.types import Audio, AudioSize, ImageSize

_CODEC_SLACK = 0.15
"""Seconds by which two tracks' ends may differ merely because codecs pad sound."""
_SHORTEST_SOUND = 0.05
_BYTES_IN_A_PASS = 64 << 20


class VideoWithAudio:
    def __init__(self, blob: Blob, rate: int) -> None:
        self._blob, self._rate, self._video = blob, rate, blob.decode(scan_video)
        self.warnings = list(self._video.warnings)
        self._audio: AudioFile | None = None
        self._video_start, self._sound_start = 0.0, 0
        try:
            self._audio = AudioFile(blob, rate)
        except NoAudioTrackError:
            self.warnings.append("it has no sound track, so each frame comes with silence.")
        self._num_samples = round(self._video.duration * rate) if self._audio is None else self._align(self._audio)
        blob.limits.require_seconds("video", self._num_samples / rate)
        whole, rest = divmod(self._num_samples, rate)
        self.num_seconds = max(whole + (rest >= _SHORTEST_SOUND * rate), 1)
        self._video = self._video[self._frame_numbers()]
        self._frames: dict[int, NDArray[np.uint8]] = {}
        self._samples: NDArray[np.float32] | None = None
        self._frames_lock, self._samples_lock = threading.Lock(), threading.Lock()

    def cut(self, count: int, *, fill_last: bool) -> Iterator[tuple[Source[Any, Any], Source[Any, Any]]]:
        """The first `count` seconds; the rest is dropped. With `fill_last`, silence makes a partial second whole."""
        self._video, rate = self._video[:count], self._rate
        frame_size = ImageSize(width=self._video.size[0], height=self._video.size[1])
        frames_bytes = min(count * 3 * math.prod(self._video.size), _BYTES_IN_A_PASS)
        # Whichever part is wanted first decodes for the others.
        frame_bytes = 3 * frames_bytes + decoder_bytes(self._blob, self._video)
        sound_bytes = 3 * SAMPLE_BYTES * count * rate
        for second, number in enumerate(self._video.numbers.tolist()):
            left, warning = self._num_samples - second * rate, None
            length = rate if fill_last or left < _SHORTEST_SOUND * rate else min(left, rate)
            if left < rate:
                result = "silence fills the rest" if length == rate else "its last unit is that short"
                warning = f"it ends with a partial second of {left / rate:.2f} s; {result}."
            elif left > rate and second == self.num_seconds - 1:
                warning = f"its last partial second, of {left / rate - 1:.3f} s, is too short to hear and was left out."
            frame = _Part(self, ("frame", number), frame_size, partial(self._frame, second), frame_bytes)
            name, size = ("sound", second, length, rate), AudioSize(num_samples=length)
            hear = partial(self._sound, second, length)
            yield frame, _Part(self, name, size, hear, sound_bytes, (warning,) if warning else ())

    @cached_property
    def digest(self) -> bytes:
        """Taken once, and checked once a pass, since a file that was just written is hashed anew each time."""
        return self._blob.digest()

    def _align(self, sound: AudioFile) -> int:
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
        times, start, count = self._video.times, -self._video_start, self.num_seconds
        if len(times) == 1:
            return np.zeros(count, np.int64)
        count += count == len(times)  # asked for as many as there are, it would take them all
        return frames_at(times, FrameChoice(count=count, start=start, stop=count - 1 + start))[0]

    def _frame(self, second: int) -> Image:
        """Frames are decoded together when the first is wanted, and let go once taken. Memory bounds a pass."""
        with self._frames_lock:
            if second not in self._frames:
                size = self._video.size
                count = max(_BYTES_IN_A_PASS // (3 * math.prod(size)), 1)
                first = second - second % count
                # Threads ask a little out of order, so the pass before may still be needed.
                self._frames = {other: frame for other, frame in self._frames.items() if abs(other - first) <= count}
                frames = self._blob.decode(decode_frames, self._video[first : first + count], size, Resampling.BICUBIC)
                require_same(self._blob.digest(), self.digest)
                self._frames.update(enumerate(frames, first))
            return PIL.Image.fromarray(self._frames.pop(second))

    def _sound(self, second: int, length: int) -> Audio:
        """All seconds' samples are decoded once."""
        with self._samples_lock:
            if self._samples is None:
                samples, start = np.zeros(len(self._video.numbers) * self._rate, np.float32), self._sound_start
                if self._audio and start < len(samples):
                    heard = self._audio.load(len(samples) - start).samples
                    require_same(self._blob.digest(), self.digest)
                    samples[start : start + len(heard)] = heard
                self._samples = samples
            return Audio(self._samples[second * self._rate :][:length], self._rate)


@dataclass(eq=False)
class _Part(Source[Any, Any]):
    whole: VideoWithAudio
    name: tuple[object, ...]
    size: Any
    decode: Callable[[], Any]
    loading_bytes: int
    warnings: tuple[str, ...] = ()

    def digest(self) -> bytes:
        return digest_of(self.whole.digest, self.name)

    def load(self) -> Any:
        return self.decode()
