"""`omnizoo chat --use-audio` and `--speak`."""

import numpy as np
import pytest
import soundfile
from tokenizers import Tokenizer

from conformance import pack
from conformance.checkpoint import build
from media.clips import write_clip
from omnizoo import LLM, SamplingParams

SHORT = (
    "--temperature",
    "0",
    "--max-tokens",
    "3",
    "--repetition-penalty",
    "1",
    "--dtype",
    "float32",
    "--max-model-len",
    "1024",
)


def test_use_audio_reaches_attached_videos(command, tmp_path):
    clip = write_clip(tmp_path / "silent.mp4", count=10)
    lines = f"/video {clip}\nWhat?\n".encode()
    result = command("chat", pack("minicpm-o-2.6").model, "--use-audio", *SHORT, stdin=lines)
    assert result.status == 0
    assert "no sound track" in result.stderr


def test_use_audio_needs_a_video(command):
    result = command("chat", "no-model", "--use-audio", "--prompt", "What?")
    assert result.status == 1
    assert "Add --video" in result.stderr


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("missing/out.wav", "cannot write"),
        ("folder.wav", "not a plain file"),
        ("out.mp3", "ends in .wav"),
        ("voice.wav", "would overwrite"),
    ],
)
def test_a_bad_path_for_speech_is_refused_before_the_model_loads(command, tmp_path, name, complaint):
    (tmp_path / "folder.wav").mkdir()
    (voice := tmp_path / "voice.wav").write_bytes(b"sample")
    result = command("chat", "no-model", "--audio", voice, "--speak", tmp_path / name, "--prompt", "Hello")
    assert result.status == 1
    assert complaint in result.stderr
    assert voice.read_bytes() == b"sample"


def test_speech_is_written_as_wav(command, tmp_path):
    model = build(pack("minicpm-o-2.6").folder.with_name("minicpm-o-2.6-speech"), tmp_path / "model")
    path = tmp_path / "out.wav"
    llm = LLM(model, dtype="float32", max_model_len=1024)
    # Left alone, random weights write nothing that can be said.
    letter = Tokenizer.from_file(str(model / "tokenizer.json")).token_to_id("a")
    result = command("chat", model, "--speak", path, "--prompt", "Hello", "--allowed-token-ids", letter, *SHORT)
    assert result.status == 0, result.stderr
    samples, rate = soundfile.read(path)
    params = SamplingParams(temperature=0, max_tokens=3, allowed_token_ids=[letter])
    [output] = llm.chat([{"role": "user", "content": "Hello"}], params, modalities=["text", "audio"], use_tqdm=False)
    expected = output.outputs[0].audio
    assert (rate, len(samples) > 0) == (24000, True)
    np.testing.assert_allclose(samples, expected.samples.clip(-1, 1), atol=1e-4)


def test_a_model_that_cannot_speak_leaves_the_file_as_it_was(command, tmp_path):
    (path := tmp_path / "out.wav").write_bytes(b"earlier")
    result = command("chat", pack("qwen2-vl").model, "--speak", path, "--prompt", "Hello", *SHORT)
    assert (result.status, result.stdout, path.read_bytes()) == (1, "", b"earlier")
    assert "spe" in result.stderr.splitlines()[-1]
