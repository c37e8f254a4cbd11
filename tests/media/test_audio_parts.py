"""A sound that is read a part at a time equals the whole, to the bit."""

import tracemalloc

import av
import numpy as np
import pytest
import soundfile

from omnizoo.media.audio import open_audio
from omnizoo.media.decoders import audio_parts, worker
from omnizoo.media.settings import MediaSettings


def write(path, seconds, codec=None):
    samples = np.random.default_rng(0).uniform(-0.5, 0.5, (48000 * seconds, 2)).astype(np.float32)
    if codec is None:
        soundfile.write(path, samples, 48000)
        return path
    with av.open(str(path), "w") as container:
        track = container.add_stream(codec, rate=48000)
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples.T), format="fltp", layout="stereo")
        frame.sample_rate = 48000
        container.mux([*track.encode(frame), *track.encode(None)])
    return path


@pytest.mark.parametrize(("name", "codec"), [("a.flac", None), ("a.mp4", "aac"), ("a.webm", "libopus")])
def test_parts_have_no_seam_even_if_the_worker_is_replaced(tmp_path, name, codec):
    path = write(tmp_path / name, 3, codec)
    for source in path, path.read_bytes():
        sound = open_audio(source, 16000, MediaSettings())
        read = sound.reader()
        parts = [read(1), read(20001)]
        if source is path and codec == "aac":
            worker._start_afresh()
        parts += [read(777), read(sound.size.num_samples - 20779)]
        np.testing.assert_array_equal(np.concatenate(parts), sound.load().samples)


def test_a_worker_holds_the_same_for_ten_times_the_length(tmp_path):
    peaks = []
    for seconds in 4, 40:
        sound = open_audio(write(tmp_path / f"{seconds}.wav", seconds), 16000, MediaSettings())
        tracemalloc.start()
        for start in range(0, 16000 * seconds, 16000):
            audio_parts.decode_part(sound._blob, sound.track, 16000, b"test", start, start + 16000)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.1 * peaks[0] and not audio_parts._cursors
