import numpy as np
import pytest

from omnizoo.protocol.sound import encode
from omnizoo.types import Audio
from protocol.tones import TONE, decoded


@pytest.mark.parametrize(("name", "container"), [*((n, n) for n in ("wav", "flac", "mp3", "aac")), ("opus", "ogg")])
def test_each_format_holds_the_sound(name, container):
    found, samples = decoded(encode(Audio(TONE, 24_000), name))
    assert found == container
    assert len(samples) == pytest.approx(len(TONE), abs=0 if name in ("wav", "flac") else 2048)
    assert np.abs(np.fft.rfft(samples[6000:30_000])).argmax() == 440
    assert samples[6000:30_000].std() == pytest.approx(TONE.std(), rel=0.1)
    assert not decoded(encode(None, name))[1].round(2).any()
