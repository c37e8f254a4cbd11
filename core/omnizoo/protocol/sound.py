"""Sound in the formats that OpenAI's clients ask for and send."""

import io
from typing import Any

import numpy as np

from omnizoo.types import Audio

PCM_RATE = 24_000
"""Bare samples carry no header, so the protocol fixes their rate."""

# Each format's container, codec and media type.
_FILES = {
    "wav": ("wav", "pcm_s16le", "audio/wav"),
    "mp3": ("mp3", "libmp3lame", "audio/mpeg"),
    "flac": ("flac", "flac", "audio/flac"),
    "opus": ("ogg", "libopus", "audio/ogg"),
    "aac": ("adts", "aac", "audio/aac"),
}
FILE_FORMATS = tuple(_FILES)
_FULL_SCALE = 32768


def media_type(audio_format: str) -> str:
    return _FILES[audio_format][2] if audio_format in _FILES else "audio/pcm"


def from_pcm16(data: bytes | bytearray) -> Audio:
    return Audio(np.frombuffer(data, "<i2").astype(np.float32) / np.float32(_FULL_SCALE), PCM_RATE)


def to_pcm16(audio: Audio | None) -> bytes:
    if audio is None:
        return b""
    samples = audio.samples
    if audio.sample_rate != PCM_RATE:
        import soxr

        samples = soxr.resample(samples, audio.sample_rate, PCM_RATE)
    return bytes(np.rint(samples * _FULL_SCALE).clip(-_FULL_SCALE, _FULL_SCALE - 1).astype("<i2").tobytes())


def encode(audio: Audio | None, audio_format: str) -> bytes:
    """A file of one of `FILE_FORMATS`; under any other name, bare samples."""
    pcm = to_pcm16(audio)
    if audio_format not in _FILES:
        return pcm
    import av

    samples = np.frombuffer(pcm or bytes(PCM_RATE // 10), "<i2")  # players take a file without samples for damaged
    frame = av.AudioFrame.from_ndarray(samples[None], format="s16", layout="mono")
    frame.sample_rate, frame.pts = PCM_RATE, 0
    container_name, codec, _ = _FILES[audio_format]
    file = io.BytesIO()
    with av.open(file, "w", format=container_name) as container:
        stream: Any = container.add_stream(codec, rate=PCM_RATE, layout="mono")
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()
