import io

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


def recording(form, seconds=4, rate=16000, **options):
    sound = 0.4 * np.sin(np.arange(int(rate * seconds)) / 7) + np.random.default_rng(0).normal(
        0, 0.05, int(rate * seconds)
    )
    soundfile.write(file := io.BytesIO(), sound, rate, format=form, **options)
    return file.getvalue()


@pytest.mark.parametrize("seconds", [0.1, 1])
def test_ogg_files_joined_end_to_end_are_heard_whole(seconds, caplog):
    joined = recording("OGG", 1) + recording("OGG", seconds)
    assert len(load_audio(joined, 16000).samples) == pytest.approx((1 + seconds) * 16000, rel=0.05)
    assert not caplog.text


@pytest.mark.parametrize("rate", [8000, 16000])
@pytest.mark.parametrize("form", ["WAV", "AIFF", "AU", "W64", "RF64", "FLAC"])
def test_other_joined_files_get_a_warning_that_says_how_much_is_read(form, rate, caplog):
    samples = load_audio(2 * recording(form, 2, rate), rate).samples
    assert f"joined end to end, of which {len(samples) / rate:.1f} s are read" in caplog.text


@pytest.mark.parametrize("form", ["WAV", "AIFF", "AU", "W64", "RF64", "OGG", "MP3"])
def test_a_file_cut_short_gets_a_warning_and_a_whole_one_none(form, caplog):
    whole = recording(form)
    assert len(load_audio(whole, 16000).samples) == 64000
    assert not caplog.text
    samples = load_audio(whole[: len(whole) * 2 // 3], 16000).samples
    assert 16000 < len(samples) < 48000
    assert f"cut short: its sound ends after {len(samples) / 16000:.1f} s" in caplog.text


def test_an_ogg_cut_in_its_last_page_gets_a_warning(caplog):
    load_audio(recording("OGG")[:-100], 16000)
    assert "cut short" in caplog.text


@pytest.mark.parametrize("length", [0x7FFFF000, 0xFFFFFFFF])
def test_a_wav_recorded_through_a_pipe_is_whole(length, caplog):
    data = bytearray(recording("WAV"))
    data[4:8] = data[40:44] = length.to_bytes(4, "little")
    assert len(load_audio(data, 16000).samples) == 64000
    assert not caplog.text


def test_a_flac_cut_short_gives_what_it_has_with_a_warning(tmp_path, caplog):
    soundfile.write(path := tmp_path / "a.flac", np.tile(tones(16000, 1), (4, 1)), 16000)
    assert 16000 < len(load_audio(path.read_bytes()[: path.stat().st_size // 2], 16000).samples) < 48000
    assert "damaged" in caplog.text


def test_aac_starts_on_time_and_gets_a_warning_only_if_cut_short(tmp_path, caplog):
    with av.open(str(path := tmp_path / "memo.m4a"), "w", container_options={"movflags": "faststart"}) as container:
        track = container.add_stream("aac", rate=48000, layout="mono")
        frame = av.AudioFrame.from_ndarray(tones(48000, 1).T.astype(np.float32), "fltp", "mono")
        frame.sample_rate, frame.pts = 48000, 0
        container.mux(track.encode(frame) + track.encode(None))
    samples = load_audio(path.read_bytes(), 16000).samples
    assert np.abs(samples[:16000] - tones(16000, 1)[:16000, 0]).mean() < 0.01
    assert not caplog.text
    load_audio(path.read_bytes()[: path.stat().st_size // 2], 16000)
    assert "cut short" in caplog.text


def test_a_silent_clip_is_told_from_a_broken_file(tmp_path):
    with pytest.raises(InputError, match="no sound track"):
        load_audio(write_clip(tmp_path / "a.mp4"), 16000)
    with pytest.raises(InputError, match="known format"):
        load_audio(b"only words", 16000)


def test_given_samples_are_resampled_exactly_as_by_soxr():
    given = tones(44100, 1)[:, 0].astype(np.float32)
    expected, samples = soxr.resample(given, 44100, 16000, "HQ"), load_audio((given, 44100), 16000).samples
    assert len(samples) == np.ceil(len(given) * 16000 / 44100)
    assert np.array_equal(samples[: len(expected)], expected)
