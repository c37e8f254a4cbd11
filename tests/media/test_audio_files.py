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


@pytest.mark.parametrize("seconds", [0.01, 0.5, 9])
@pytest.mark.parametrize(
    ("form", "subtype", "endian"),
    [
        *(("WAV", subtype, "BIG") for subtype in ("PCM_16", "PCM_24", "FLOAT")),
        *(("WAV", subtype, "FILE") for subtype in ("IMA_ADPCM", "GSM610")),
        *((form, "PCM_16", "FILE") for form in ("AIFF", "AU", "CAF", "W64", "RF64", "NIST", "FLAC")),
        *(("OGG", subtype, "FILE") for subtype in ("VORBIS", "OPUS")),
    ],
)
def test_what_soundfile_reads_is_read_as_soundfile_reads_it(tmp_path, form, subtype, endian, seconds):
    sound = 0.4 * np.sin(np.arange(int(16000 * seconds)) / 7)
    soundfile.write(path := tmp_path / "sound", sound, 16000, subtype, endian, form)
    np.testing.assert_array_equal(load_audio(path, 16000).samples, soundfile.read(path, 10**6, dtype="float32")[0])


def test_ogg_files_joined_end_to_end_are_heard_whole(tmp_path):
    for name in "ab":
        soundfile.write(tmp_path / f"{name}.ogg", tones(16000, 1), 16000)
    joined = b"".join((tmp_path / f"{name}.ogg").read_bytes() for name in "ab")
    assert len(load_audio(joined, 16000).samples) == pytest.approx(2 * 16123, rel=0.05)


def test_a_flac_cut_short_gives_what_it_has_with_a_warning(tmp_path, caplog):
    soundfile.write(path := tmp_path / "a.flac", np.tile(tones(16000, 1), (4, 1)), 16000)
    assert 16000 < len(load_audio(path.read_bytes()[: path.stat().st_size // 2], 16000).samples) < 48000
    assert "damaged" in caplog.text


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
