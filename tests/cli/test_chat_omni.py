"""`omnizoo chat --use-audio` and `--speak`."""

import pytest

from conformance import pack
from media.clips import write_clip

SHORT = ("--temperature", "0", "--max-tokens", "3", "--dtype", "float32", "--max-model-len", "1024")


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
