"""Sound from a file, from a video's sound track, or from samples."""

import hashlib
from typing import Any

from omnizoo.log import logger
from omnizoo.media.audio_decoding import decode_sound, scan_sound
from omnizoo.media.blobs import Blob, is_blob, open_blob
from omnizoo.media.containers import check_seconds
from omnizoo.media.samples import Samples, checked_finite, checked_rate
from omnizoo.media.settings import MediaLimits
from omnizoo.media.source import Source
from omnizoo.media.worker import run_in_worker
from omnizoo.types import Audio, AudioSize, InputError


class NoSoundTrackError(InputError):
    """The file can be read, but holds no sound."""


def load_audio(source: Any, rate: int) -> Audio:
    """Mono float32 at `rate`, from a path, URL, data URL, bytes, file object, array or `(samples, rate)`."""
    sound = open_sound(source, checked_rate(rate), MediaLimits())
    for warning in sound.warnings:
        logger.warning("load_audio: %s", warning)
    return sound.load()


def open_sound(source: Any, rate: int, limits: MediaLimits) -> Source[Audio, AudioSize]:
    if is_blob(source):
        return SoundFile(open_blob(source, limits), rate, limits)
    samples = Samples(source, rate)
    check_seconds(samples.size.num_samples / rate, limits.max_audio_seconds, "audio")
    return samples


class SoundFile(Source[Audio, AudioSize]):
    def __init__(self, blob: Blob, rate: int, limits: MediaLimits) -> None:
        self._blob, self._rate, self._seconds = blob, rate, limits.max_decode_seconds
        track = run_in_worker(scan_sound, blob.content, limits.max_audio_seconds, seconds=self._seconds)
        if track is None:
            raise NoSoundTrackError("it has no sound track. Pass a silent clip as video.")
        self.track, self.warnings = track, track.warnings
        self.size = AudioSize(num_samples=track.length(rate))

    def digest(self) -> bytes:
        return hashlib.sha256(b"sound file at %d" % self._rate + self._blob.digest()).digest()

    def load(self, max_samples: int | None = None) -> Audio:
        length = min(max_samples or self.size.num_samples, self.size.num_samples)
        samples = run_in_worker(decode_sound, self._blob.content, self.track, self._rate, length, seconds=self._seconds)
        self._blob.require_unchanged()
        return Audio(checked_finite(samples), self._rate)
