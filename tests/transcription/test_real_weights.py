"""whisper-tiny on two sentences of ours, read aloud by the synthesisers Flite and eSpeak NG."""

import re
from pathlib import Path

import numpy as np
import pytest

from conformance import download
from omnizoo import LLM
from omnizoo.media import load_audio

FOLDER = Path(__file__).parent
ENGLISH = "good morning the train to the city leaves at noon and we will meet at the station"


def words(text):
    return " ".join(re.findall(r"\w+", text.lower()))


def test_it_hears_words_languages_and_times():
    speech, hiss = load_audio(FOLDER / "english.ogg", 16000).samples, np.random.default_rng(0).normal(0, 0.01, 480000)
    with LLM(str(download("openai/whisper-tiny"))) as llm:
        english, spanish = llm.transcribe([np.concatenate([hiss, speech]), FOLDER / "spanish.ogg"])
        late, blip = llm.transcribe([np.concatenate([hiss[: 28 * 16000], speech]), hiss[:8000]])
    assert words(late.text) == ENGLISH and late.segments[0].start == pytest.approx(28, abs=0.5)
    assert not blip.text
    assert (words(english.text), english.language) == (ENGLISH, "en")
    assert english.segments[0].start == pytest.approx(30, abs=0.5)
    assert english.segments[-1].end == pytest.approx(english.duration, abs=1)
    assert spanish.language == "es" and "muy grande" in words(spanish.text)
