"""What a worker does with a sound track: count its samples, and decode them a block at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omnizoo.media.containers import check_seconds, main_track, open_container, packets_of
from omnizoo.media.samples import checked_rate, resampled_length, unit_scale
from omnizoo.types import InputError


@dataclass(frozen=True, kw_only=True)
class SoundTrack:
    start: float
    """Of the first sample, in seconds on the clock that the file's tracks share."""
    stretches: tuple[tuple[int, int], ...]
    """The rate and the number of samples; several where the rate changes on the way."""
    warnings: tuple[str, ...]

    def length(self, new_rate: int) -> int:
        return sum(resampled_length(count, rate, new_rate) for rate, count in self.stretches)


def scan_sound(content: Path | bytes, max_seconds: float) -> SoundTrack | None:
    """None if the file has no sound track. Only decoding gives the exact count: codecs pad, and headers guess."""
    with open_container(content) as container:
        if (track := main_track(container.streams.audio)) is None:
            return None
        ticks = 0
        for packet in packets_of(container, track):  # refuses what is far too long without decoding it
            ticks += packet.duration or 0
            check_seconds(ticks * float(track.time_base) - 1, max_seconds, "audio")
    start, seconds, stretches, damaged = None, 0.0, [], list[Any]()
    for rate, frames in groupby(_frames(content, damaged), lambda frame: checked_rate(frame.sample_rate)):
        count = 0
        for frame in frames:
            start = frame.time or 0.0 if start is None else start
            count += frame.samples
            check_seconds(seconds + count / rate, max_seconds, "audio")
        seconds += count / rate
        stretches.append((rate, count))
    if start is None:
        raise InputError("its sound track has no samples. Check that the file is whole.")
    warnings = (f"{len(damaged)} damaged packet(s) of its sound were left out.",) if damaged else ()
    return SoundTrack(start=start, stretches=tuple(stretches), warnings=warnings)


def decode_sound(content: Path | bytes, track: SoundTrack, new_rate: int, length: int) -> NDArray[np.float32]:
    """The first `length` samples, mixed down and resampled as they come, so that only the result is ever held."""
    samples, offset = np.zeros(length, np.float32), 0
    by_rate = groupby(_frames(content, []), lambda frame: frame.sample_rate)
    for (rate, count), (_, frames) in zip(track.stretches, by_rate, strict=True):
        rest = samples[offset : (offset := offset + resampled_length(count, rate, new_rate))]
        for block in _resampled(map(_mono, frames), rate, new_rate):
            rest[: len(block)] = block[: len(rest)]
            rest = rest[len(block) :]
            if not len(rest) and offset >= length:
                return samples
    return samples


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
