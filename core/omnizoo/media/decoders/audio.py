"""What a worker does with a sound track: count its samples, and decode them a block at a time."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omnizoo.media.arrays import checked_rate, unit_scale
from omnizoo.media.blobs import Blob
from omnizoo.media.decoders.audio_damage import is_cut_short, is_joined
from omnizoo.media.decoders.containers import Nameless, Opens, main_track, open_container, packets_of
from omnizoo.media.settings import MediaLimits
from omnizoo.types import InputError

Blocks = Iterator[tuple[int, NDArray[np.float32]]]
"""Mono samples, each block with its rate."""

_BLOCK_SAMPLES = 1 << 16
_STREAMS = ("OGG", "FLAC")  # several may follow each other in one file
_PADDING_SECONDS = 0.25  # by which two readers' counts of one file may differ


class Cursor:
    """Reads on through samples that come in blocks."""

    def __init__(self, blocks: Iterator[NDArray[np.float32]]) -> None:
        self.position = 0
        self._blocks, self._left = blocks, np.zeros(0, np.float32)

    def take(self, count: int) -> NDArray[np.float32]:
        target = samples = np.empty(count, np.float32)
        while len(target):
            block = self._left if len(self._left) else next(self._blocks)
            part, self._left = block[: len(target)], block[len(target) :]
            target[: len(part)], target = part, target[len(part) :]
        self.position += count
        return samples


class NoAudioTrackError(InputError):
    """The file can be read, but holds no sound."""


@dataclass(frozen=True, kw_only=True)
class AudioTrack:
    start: float = 0.0
    """Of the first sample, in seconds on the clock that the file's tracks share."""
    stretches: tuple[tuple[int, int], ...]
    """The rate and the number of samples; several where the rate changes on the way."""
    by_soundfile: bool = False
    warnings: tuple[str, ...] = ()

    @property
    def seconds(self) -> float:
        return sum(count / rate for rate, count in self.stretches)

    def length(self, new_rate: int) -> int:
        return sum(resampled_length(count, rate, new_rate) for rate, count in self.stretches)


def resampled_length(count: int, rate: int, new_rate: int) -> int:
    return math.ceil(count * (new_rate / rate))


def scan_audio(blob: Blob) -> AudioTrack:
    """Only decoding gives the exact count: codecs pad, and headers guess.

    Models' authors read with soundfile. FFmpeg takes the rest, and the files that soundfile would cut short: streams
    that were joined end to end, and files that were left without a length or damaged.
    """
    import soundfile

    form, announced = _soundfile_header(blob)
    blob.limits.require_seconds("audio", announced)
    in_packets, indexed = (announced, 0.0) if announced and form not in _STREAMS else _packet_seconds(blob)
    with blob.open() as file:
        cut_short, joined = is_cut_short(file) or in_packets < indexed - _PADDING_SECONDS, is_joined(file)
    track = None
    if announced and abs(in_packets - announced) <= _PADDING_SECONDS and not (joined and form in _STREAMS):
        with suppress(soundfile.LibsndfileError):
            track = AudioTrack(stretches=_counted(_soundfile_blocks(blob), blob.limits), by_soundfile=True)
    if track is None or track.seconds < announced:
        track = _scan_with_ffmpeg(blob)
    if track.seconds < announced - _PADDING_SECONDS:
        warning = f"it is damaged: only {track.seconds:.1f} of its {announced:.1f} s are left."
    elif cut_short:
        warning = f"the file seems cut short: its sound ends after {track.seconds:.1f} s."
    elif joined and form != "OGG":  # whose streams are meant to be chained
        warning = f"it is several files joined end to end, of which {track.seconds:.1f} s are read. Pass each alone."
    else:
        return track
    return replace(track, warnings=(*track.warnings, warning))


def decode_audio(blob: Blob, track: AudioTrack, new_rate: int, length: int) -> NDArray[np.float32]:
    """The first `length` samples, mixed down and resampled as they come, so that only the result is ever held."""
    return Cursor(track_blocks(blob, track, new_rate)).take(length)


def track_blocks(blob: Opens, track: AudioTrack, new_rate: int) -> Iterator[NDArray[np.float32]]:
    by_rate = groupby(_soundfile_blocks(blob) if track.by_soundfile else _ffmpeg_blocks(blob, []), itemgetter(0))
    for (rate, count), (_, blocks) in zip(track.stretches, by_rate, strict=True):
        yield from resampled(map(itemgetter(1), blocks), count, rate, new_rate)


def resampled(
    blocks: Iterable[NDArray[np.float32]], count: int, rate: int, new_rate: int
) -> Iterator[NDArray[np.float32]]:
    """What `librosa.resample` gives, from the library that it calls, without the seconds that librosa takes to load."""
    left = resampled_length(count, rate, new_rate)
    for block in blocks if rate == new_rate else _through_soxr(blocks, rate, new_rate):
        yield block[:left]
        left -= min(len(block), left)
    yield np.zeros(left, np.float32)


def _counted(blocks: Blocks, limits: MediaLimits) -> tuple[tuple[int, int], ...]:
    seconds, counts = 0.0, list[tuple[int, int]]()
    for rate, block in blocks:
        seconds += len(block) / checked_rate(rate)
        limits.require_seconds("audio", round(seconds, 6))
        counts.append((rate, len(block) + (counts.pop()[1] if counts and counts[-1][0] == rate else 0)))
    return tuple(counts)


def _soundfile_header(blob: Blob) -> tuple[str, float]:
    """The format and the seconds, which are 0 for a file that is not soundfile's to read."""
    import soundfile

    try:
        with blob.open() as file:
            header = soundfile.info(Nameless(file))
    except soundfile.LibsndfileError:
        return "", 0
    # Of an MP3 it guesses the length and stops there; FFmpeg gives the same samples. Unknown lengths are the largest.
    return header.format, 0 if header.format == "MP3" or header.frames >= 1 << 62 else header.duration


def _soundfile_blocks(blob: Opens) -> Blocks:
    import soundfile

    with blob.open() as file, soundfile.SoundFile(Nameless(file)) as sound:
        while len(block := sound.read(_BLOCK_SAMPLES, "float32", always_2d=True)):
            yield sound.samplerate, block.mean(axis=1)


def _packet_seconds(blob: Blob) -> tuple[float, float]:
    """Those of the packets, and those that an index promises. What is far too long is refused undecoded."""
    with open_container(blob) as container:
        if (track := main_track(container.streams.audio)) is None:
            raise NoAudioTrackError("it has no sound track. Pass a silent clip as video.")
        seconds = 0.0
        for packet in packets_of(container, track):
            if (packet.duration or 0) < 1 << 31:  # a trimmed last packet's is negative, and arrives unsigned
                seconds += (packet.duration or 0) * float(track.time_base)
            blob.limits.require_seconds("audio", seconds - 1)
        # Other formats' durations are guesses. An MP3 starts late only if its encoder left a header with the length.
        is_indexed = "mp4" in container.format.name or (container.format.name == "mp3" and track.start_time)
        return seconds, float((track.duration or 0) * track.time_base) if is_indexed else 0


def _scan_with_ffmpeg(blob: Blob) -> AudioTrack:
    if (first := next(_frames(blob, []), None)) is None:
        raise InputError("its sound track has no samples. Check that the file is whole.")
    damaged: list[Any] = []
    stretches = _counted(_ffmpeg_blocks(blob, damaged), blob.limits)
    warnings = (f"{len(damaged)} damaged packet(s) of its sound were left out.",) if damaged else ()
    return AudioTrack(start=first.time or 0.0, stretches=stretches, warnings=warnings)


def _ffmpeg_blocks(blob: Opens, damaged: list[Any]) -> Blocks:
    return ((frame.sample_rate, _mono(frame)) for frame in _frames(blob, damaged))


def _frames(blob: Opens, damaged: list[Any]) -> Iterator[Any]:
    import av

    with open_container(blob) as container:
        for packet in container.demux(main_track(container.streams.audio)):
            try:
                yield from packet.decode()
            except av.InvalidDataError:
                damaged.append(packet.pts)


def _mono(frame: Any) -> NDArray[np.float32]:
    array = unit_scale(frame.to_ndarray())
    return np.asarray(array.mean(axis=0) if frame.format.is_planar else array.reshape(frame.samples, -1).mean(axis=1))


def _through_soxr(blocks: Iterable[NDArray[np.float32]], rate: int, new_rate: int) -> Iterator[NDArray[np.float32]]:
    import soxr

    resampler = soxr.ResampleStream(rate, new_rate, 1, quality="HQ")
    yield from map(resampler.resample_chunk, blocks)
    yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)
