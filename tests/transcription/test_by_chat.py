"""Chat models that hear."""

import os

import numpy as np
import pytest

from conformance import pack
from omnizoo import InputError, SamplingParams
from omnizoo.transcription.recording import OpenRecording
from sampling.scripted import wanting
from transcription.support import RATE, pulses

THOROUGH = os.environ.get("OMNIZOO_TEST_ALL_CASES") == "1"


@pytest.fixture(scope="module")
def listener():
    with pack("qwen2-audio").llm(max_num_batched_tokens=1024) as llm:
        yield llm


@pytest.mark.parametrize("name", ["gemma4-e", *["qwen2-audio", "minicpm-o-2.6"] * THOROUGH])
def test_it_is_a_chat_by_the_familys_prompt(name):
    with pack(name).llm() as llm:
        prompts, samples = llm._front.config.family.transcription, pulses(1.5)
        parts = [{"type": "audio", "audio": samples}, {"type": "text", "text": prompts.transcribe_language}]
        parts[1]["text"] = parts[1]["text"].format(language="German")
        messages = [{"role": "user", "content": parts[:: 1 if prompts.audio_first else -1]}]
        (output,) = llm.chat(messages, SamplingParams(temperature=0, max_tokens=64))
        result = llm.transcribe(samples, language="de", temperature=[0])
        assert (result.text, result.language, result.segments) == (output.outputs[0].text.strip(), "de", [])
        assert result.num_prompt_tokens == len(output.prompt_token_ids)
        assert llm.abilities.chats and llm.abilities.transcribes and not llm.abilities.timestamps


def test_a_long_recording_is_cut_at_its_pauses_and_loses_nothing(listener, monkeypatch):
    samples, pieces, ask = pulses(62), [], OpenRecording.ask
    for pause in (23, 51):
        samples[pause * RATE - 1700 : pause * RATE + 1700] = 0

    def noting(self, text, audio_first, length, *settings):
        pieces.append(self._window[:length])
        return ask(self, text, audio_first, length, *settings)

    monkeypatch.setattr(OpenRecording, "ask", noting)
    with wanting("Yes.", vocabulary="qwen2-audio"):
        result = listener.transcribe(samples)
    assert (result.text, result.warnings) == ("Yes. Yes. Yes.", [])
    assert [len(piece) / RATE for piece in pieces] == pytest.approx([23, 28, 11], abs=0.03)
    np.testing.assert_array_equal(np.concatenate(pieces), samples)
    assert listener.transcribe(np.zeros(40 * RATE)).num_prompt_tokens == 0


@pytest.mark.parametrize("options", [{"timestamps": True}, {"prompt": "Names"}, {"task": "translate"}], ids=str)
def test_what_it_cannot_honour_is_refused_by_name(listener, options):
    with pytest.raises(InputError, match=f"^{next(iter(options))}.* cannot be honoured"):
        listener.transcribe(pulses(1), **options)


def test_it_takes_no_encoder_prompt(listener):
    with pytest.raises(InputError, match="for encoder-decoder models, and Qwen2-Audio is none"):
        listener.generate({"encoder_prompt": {"multi_modal_data": {"audio": pulses(1)}}, "decoder_prompt": "Hello"})


def test_a_model_that_does_not_hear_says_so():
    with pack("qwen2-vl").llm() as llm, pytest.raises(InputError, match="takes no audio"):
        assert not llm.abilities.transcribes
        llm.transcribe(pulses(1))
