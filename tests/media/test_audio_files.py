import av
import numpy as np
import pytest
import soundfile
import soxr

from media.clips import write_clip
from omnizoo import InputError
from omnizoo.media import load_audio


def tones(rate, channels):
    return 0.4 * np.sin(2 * np.pi * np.arange(rate + 123)[:, None] / rate * (440 + 110 * np.arange(channels)))


@pytest.mark.parametrize(
    ("name", "subtype", "rate", "channels", "tolerance"),
    [
        ("a.wav", "PCM_U8", 8000, 1, 1e-6),
        ("a.wav", "PCM_16", 16000, 1, 0),
        ("a.wav", "PCM_24", 44100, 6, 1e-6),
        ("a.wav", "DOUBLE", 96000, 10, 1e-6),
        ("a.wav", "ULAW", 8000, 1, 1e-6),
        ("a.flac", "PCM_24", 22050, 2, 1e-6),
        ("a.mp3", "MPEG_LAYER_III", 44100, 2, 1e-4),  # lossy codecs are decoded by other libraries there
        ("a.ogg", "VORBIS", 44100, 8, 1e-4),
        ("a.ogg", "OPUS", 48000, 2, 1e-2),
    ],
)
def test_a_file_equals_libsndfile_and_soxr_as_librosa_calls_them(tmp_path, name, subtype, rate, channels, tolerance):
    soundfile.write(path := tmp_path / name, tones(rate, channels), rate, subtype)
    mono = soundfile.read(path, dtype="float32", always_2d=True)[0].mean(axis=1)
    expected = mono if rate == 16000 else soxr.resample(mono, rate, 16000, "HQ")
    samples = load_audio(path, 16000).samples
    assert (samples.dtype, len(samples)) == (np.float32, np.ceil(len(mono) * 16000 / rate))
    assert np.abs(samples[: len(expected)] - expected).max() <= tolerance


def test_aac_starts_on_time(tmp_path):
    with av.open(str(path := tmp_path / "memo.m4a"), "w") as container:
        track = container.add_stream("aac", rate=48000, layout="mono")
        frame = av.AudioFrame.from_ndarray(tones(48000, 1).T.astype(np.float32), "fltp", "mono")
        frame.sample_rate, frame.pts = 48000, 0
        container.mux(track.encode(frame) + track.encode(None))
    samples = load_audio(path.read_bytes(), 16000).samples
    assert np.abs(samples[:16000] - tones(16000, 1)[:16000, 0]).mean() < 0.01


def test_a_silent_clip_is_told_from_a_broken_file(tmp_path):
    with pytest.raises(InputError, match="no sound track"):
        load_audio(write_clip(tmp_path / "a.mp4"), 16000)
    with pytest.raises(InputError, match="known format"):
        load_audio(b"only words", 16000)
