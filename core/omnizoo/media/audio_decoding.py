"""What a worker does with a sound track: count its samples, and decode them a block at a time."""

import io
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omnizoo.media.audio_damage import is_cut_short, is_joined
from omnizoo.media.containers import check_seconds, main_track, open_container, open_content, packets_of
from omnizoo.media.samples import checked_rate, resampled_length, unit_scale
from omnizoo.types import InputError

Blocks = Iterator[tuple[int, NDArray[np.float32]]]
"""Mono samples, each block with its rate."""

_BLOCK_SAMPLES = 1 << 16
_STREAMS = ("OGG", "FLAC")  # several may follow each other in one file
_PADDING_SECONDS = 0.25  # by which two readers' counts of one file may differ


@dataclass(frozen=True, kw_only=True)
class SoundTrack:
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


def scan_sound(content: Path | bytes, max_seconds: float) -> SoundTrack | None:
    """None if the file has no sound track. Only decoding gives the exact count: codecs pad, and headers guess.

    Models' authors read with soundfile. FFmpeg takes the rest, and the files that soundfile would cut short: those
    that were joined end to end, left without a length, or damaged.
    """
    import soundfile

    form, announced = _soundfile_header(content)
    check_seconds(announced, max_seconds, "audio")
    with content.open("rb") if isinstance(content, Path) else io.BytesIO(content) as file:
        cut_short, joined = is_cut_short(file), is_joined(file)
    in_packets = announced
    if not announced or form in _STREAMS:
        if (lengths := _packet_seconds(content, max_seconds)) is None:
            return None
        in_packets, indexed = lengths
        cut_short = cut_short or in_packets < indexed - _PADDING_SECONDS
    track = None
    if announced and abs(in_packets - announced) <= _PADDING_SECONDS and not (joined and form in _STREAMS):
        with suppress(soundfile.LibsndfileError):
            track = SoundTrack(stretches=_counted(_soundfile_blocks(content), max_seconds), by_soundfile=True)
    if track is None or track.seconds < announced:
        track = _scan_with_ffmpeg(content, max_seconds)
    if track.seconds < announced - _PADDING_SECONDS:
        warning = f"it is damaged: only {track.seconds:.1f} of its {announced:.1f} s are left."
    elif cut_short:
        warning = f"the file seems cut short: its sound ends after {track.seconds:.1f} s."
    elif joined and form != "OGG":  # whose streams are meant to be chained
        warning = f"it is several files joined end to end, of which {track.seconds:.1f} s are read. Pass each alone."
    else:
        return track
    return replace(track, warnings=(*track.warnings, warning))


def decode_sound(content: Path | bytes, track: SoundTrack, new_rate: int, length: int) -> NDArray[np.float32]:
    """The first `length` samples, mixed down and resampled as they come, so that only the result is ever held."""
    samples, offset = np.zeros(length, np.float32), 0
    by_rate = groupby(_soundfile_blocks(content) if track.by_soundfile else _ffmpeg_blocks(content, []), itemgetter(0))
    for (rate, count), (_, blocks) in zip(track.stretches, by_rate, strict=True):
        rest = samples[offset : (offset := offset + resampled_length(count, rate, new_rate))]
        for block in _resampled(map(itemgetter(1), blocks), rate, new_rate):
            rest[: len(block)] = block[: len(rest)]
            rest = rest[len(block) :]
            if not len(rest) and offset >= length:
                return samples
    return samples


def _counted(blocks: Blocks, max_seconds: float) -> tuple[tuple[int, int], ...]:
    seconds, counts = 0.0, list[tuple[int, int]]()
    for rate, block in blocks:
        seconds += len(block) / checked_rate(rate)
        check_seconds(round(seconds, 6), max_seconds, "audio")
        counts.append((rate, len(block) + (counts.pop()[1] if counts and counts[-1][0] == rate else 0)))
    return tuple(counts)


def _soundfile_header(content: Path | bytes) -> tuple[str, float]:
    """The format and the seconds, which are 0 for a file that is not soundfile's to read."""
    import soundfile

    try:
        with open_content(content) as file:
            header = soundfile.info(file)
    except soundfile.LibsndfileError:
        return "", 0
    # Of an MP3 it guesses the length and stops there; FFmpeg gives the same samples. Unknown lengths are the largest.
    return header.format, 0 if header.format == "MP3" or header.frames >= 1 << 62 else header.duration


def _soundfile_blocks(content: Path | bytes) -> Blocks:
    import soundfile

    with open_content(content) as file, soundfile.SoundFile(file) as sound:
        while len(block := sound.read(_BLOCK_SAMPLES, "float32", always_2d=True)):
            yield sound.samplerate, block.mean(axis=1)


def _packet_seconds(content: Path | bytes, max_seconds: float) -> tuple[float, float] | None:
    """Those of the packets, and those that an index promises. None if there is no sound track.

    Refuses what is far too long without decoding it.
    """
    with open_container(content) as container:
        if (track := main_track(container.streams.audio)) is None:
            return None
        seconds = 0.0
        for packet in packets_of(container, track):
            if (packet.duration or 0) < 1 << 31:  # a trimmed last packet's is negative, and arrives unsigned
                seconds += (packet.duration or 0) * float(track.time_base)
            check_seconds(seconds - 1, max_seconds, "audio")
        # Other formats' durations are guesses. An MP3 starts late only if its encoder left a header with the length.
        is_indexed = "mp4" in container.format.name or (container.format.name == "mp3" and track.start_time)
        return seconds, float((track.duration or 0) * track.time_base) if is_indexed else 0


def _scan_with_ffmpeg(content: Path | bytes, max_seconds: float) -> SoundTrack:
    if (first := next(_frames(content, []), None)) is None:
        raise InputError("its sound track has no samples. Check that the file is whole.")
    damaged: list[Any] = []
    stretches = _counted(_ffmpeg_blocks(content, damaged), max_seconds)
    warnings = (f"{len(damaged)} damaged packet(s) of its sound were left out.",) if damaged else ()
    return SoundTrack(start=first.time or 0.0, stretches=stretches, warnings=warnings)


def _ffmpeg_blocks(content: Path | bytes, damaged: list[Any]) -> Blocks:
    return ((frame.sample_rate, _mono(frame)) for frame in _frames(content, damaged))


def _frames(content: Path | bytes, damaged: list[Any]) -> Iterator[Any]:
    import av

    with open_container(content) as container:
        for packet in container.demux(main_track(container.streams.audio)):
            try:
                yield from packet.decode()
            except av.InvalidDataError:
                damaged.append(packet.pts)


def _mono(frame: Any) -> NDArray[np.float32]:
    array = unit_scale(frame.to_ndarray())
    return np.asarray(array.mean(axis=0) if frame.format.is_planar else array.reshape(frame.samples, -1).mean(axis=1))


def _resampled(blocks: Iterator[NDArray[np.float32]], rate: int, new_rate: int) -> Iterator[NDArray[np.float32]]:
    if rate == new_rate:
        yield from blocks
        return
    import soxr

    resampler = soxr.ResampleStream(rate, new_rate, 1, quality="HQ")
    yield from map(resampler.resample_chunk, blocks)
    yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)
