"""Sound from a file, from a video's sound track, or from samples."""

import numbers
import secrets
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omnizoo.log import logger
from omnizoo.media.arrays import checked_finite, checked_rate, mono_of
from omnizoo.media.blobs import Blob, is_blob, open_blob
from omnizoo.media.decoders.audio import Cursor, decode_audio, resampled, resampled_length, scan_audio
from omnizoo.media.decoders.audio_parts import decode_part
from omnizoo.media.settings import MediaSettings
from omnizoo.media.source import Source, digest_of
from omnizoo.types import Audio, AudioSize

SAMPLE_BYTES = 4
_BLOCK_SAMPLES = 1 << 16

Reader = Callable[[int], NDArray[np.float32]]
"""Gives so many more samples of a sound, which must have them."""


def load_audio(source: Any, rate: int) -> Audio:
    """Mono float32 at `rate`, from a path, URL, data URL, bytes, file object, array or `(samples, rate)`."""
    audio = open_audio(source, checked_rate(rate), MediaSettings())
    for warning in audio.warnings:
        logger.warning("load_audio: %s", warning)
    return audio.load()


def open_audio(source: Any, rate: int, settings: MediaSettings) -> "AudioFile | GivenSamples":
    if isinstance(source, Blob):
        source.limits = settings.limits
        return AudioFile(source, rate)
    if is_blob(source):
        return AudioFile(open_blob(source, settings.limits, settings.room), rate)
    samples = GivenSamples(source, rate)
    settings.limits.require_seconds("audio", samples.size.num_samples / rate)
    return samples


def has_rate(source: Any) -> bool:
    pair = isinstance(source, tuple | list) and len(source) == 2
    return pair and isinstance(source[1], numbers.Real) and not isinstance(source[0], numbers.Real)


class AudioFile(Source[Audio, AudioSize]):
    def __init__(self, blob: Blob, rate: int | None) -> None:
        """Without a rate it keeps the file's own."""
        self._blob, self.track = blob, blob.decode(scan_audio)
        self.rate = rate or max(own for own, _ in self.track.stretches)
        self.size, self.warnings = AudioSize(num_samples=self.track.length(self.rate)), self.track.warnings
        self.loading_bytes = 2 * SAMPLE_BYTES * self.size.num_samples  # the worker's, and ours

    def digest(self) -> bytes:
        return digest_of("audio file", self._blob.digest(), self.rate)

    def load(self, max_samples: int | None = None) -> Audio:
        length = min(max_samples or self.size.num_samples, self.size.num_samples)
        return Audio(checked_finite(self._blob.decode(decode_audio, self.track, self.rate, length)), self.rate)

    def reader(self) -> Reader:
        name, position = secrets.token_bytes(16), 0

        def read(count: int) -> NDArray[np.float32]:
            nonlocal position
            start, position = position, position + count
            return checked_finite(self._blob.decode(decode_part, self.track, self.rate, name, start, position))

        return read


class GivenSamples(Source[Audio, AudioSize]):
    """From an `Audio`, `(samples, rate)`, or bare samples that are taken to be at the model's rate."""

    def __init__(self, source: Any, rate: int) -> None:
        given_rate = rate
        if isinstance(source, Audio):
            source, given_rate = source.samples, source.sample_rate
        elif has_rate(source):
            source, given_rate = source
        self._samples, self._given_rate, self.rate = mono_of(source), checked_rate(given_rate), rate
        self.size = AudioSize(num_samples=resampled_length(len(self._samples), self._given_rate, rate))
        self.loading_bytes = SAMPLE_BYTES * self.size.num_samples

    def digest(self) -> bytes:
        return digest_of(self._samples, self._given_rate, self.rate)

    def load(self) -> Audio:
        if self._given_rate == self.rate:
            return Audio(self._samples, self.rate)
        return Audio(self.reader()(self.size.num_samples), self.rate)

    def reader(self) -> Reader:
        samples = self._samples
        blocks = (samples[start : start + _BLOCK_SAMPLES] for start in range(0, len(samples), _BLOCK_SAMPLES))
        return Cursor(resampled(blocks, len(samples), self._given_rate, self.rate)).take


class JoinedAudio(Source[Audio, AudioSize]):
    def __init__(self, parts: Sequence[Source[Audio, AudioSize]]) -> None:
        self._parts = parts
        self.size = AudioSize(num_samples=sum(part.size.num_samples for part in parts))
        self.loading_bytes = 2 * SAMPLE_BYTES * self.size.num_samples

    def digest(self) -> bytes:
        return digest_of(*(part.digest() for part in self._parts))

    def load(self) -> Audio:
        sounds = [part.load() for part in self._parts]
        return Audio(np.concatenate([sound.samples for sound in sounds]), sounds[0].sample_rate)
