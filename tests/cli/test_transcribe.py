import csv
import json
import os
import shutil
from pathlib import Path

import pytest

from conformance import MEDIA, pack
from omnizoo import EngineError
from omnizoo.transcription import running
from serve.recordings import SPEECH, cues, encoded, spoken, whisper

GREETING = "Good morning"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(SPEECH, "talk.opus")
    return tmp_path


@pytest.fixture
def no_loading(monkeypatch):
    monkeypatch.setattr("omnizoo.frontend.load_model", lambda _: pytest.fail("The weights were loaded."))


def test_text_goes_to_stdout_and_progress_to_stderr(command):
    with open("talk.opus", "rb") as redirected:
        done = command("transcribe", whisper(), "--language", "English", f"/dev/fd/{redirected.fileno()}")
    assert done.status == 0 and done.stdout.startswith(GREETING) and done.stdout.count("\n") == 1
    assert "100%" in done.stderr


def test_a_video_gets_subtitles_by_the_outputs_name(command):
    Path("talk.mp4").write_bytes(encoded("mp4", "aac", spoken(), with_pictures=True))
    Path("talk.SRT").write_text("old")
    done = command("transcribe", "--model", whisper(), "talk.mp4", "-o", "talk.SRT", "--task", "transcribe")
    assert (done.status, done.stdout) == (0, "")
    assert cues(Path("talk.SRT").read_text(), "srt")[0][2].startswith(GREETING)
    assert sorted(os.listdir()) == ["talk.SRT", "talk.mp4", "talk.opus"]


def test_a_failure_keeps_the_old_output_and_what_was_heard(command, monkeypatch):
    def second_fails(*given):
        monkeypatch.setattr(running, "_next_passage", lambda *_: (_ for _ in ()).throw(EngineError("It broke.")))
        return first(*given)

    first = running._next_passage
    monkeypatch.setattr(running, "_next_passage", second_fails)
    Path("long.flac").write_bytes(encoded("flac", "flac", spoken(every=31, times=2)))
    Path("out.txt").write_text("old")
    done = command("transcribe", whisper(), "long.flac", "-o", "out.txt")
    (partial,) = Path().glob("*.partial")
    assert (done.status, Path("out.txt").read_text()) == (1, "old")
    assert partial.read_text().startswith(GREETING) and partial.name in done.stderr


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "Name a model and a file"),
        (["absent.mp3"], "There is no file"),
        (["empty.mp3", "-o", "out.txt"], "empty"),
        (["notes.txt"], "known format"),
        (["mute.mp4"], "nothing to transcribe"),
        (["talk.opus", "--language", "Klingon"], "Unknown language"),
        (["talk.opus", "--temperature", "3"], "from 0 to 2"),
        (["talk.opus", "-o", "out.docx"], "add --format"),
        (["talk.opus", "-o", "absent/out.txt"], "cannot write"),
        (["talk.opus", "-o", ".", "--format", "text"], "not a plain file"),
        (["talk.opus", "-o", "link.txt"], "overwrite the recording"),
        (["file://{folder}/link.txt", "-o", "link.txt"], "overwrite the recording"),
        (["talk.opus", "-o", "mute.mp4", "--format", "srt"], "named as a media file"),
    ],
)
def test_mistakes_are_found_before_the_model_loads_and_change_no_file(command, folder, no_loading, words, cause):
    Path("empty.mp3").touch()
    Path("notes.txt").write_text("Hello")
    Path("mute.mp4").write_bytes(encoded("mp4", None, None, with_pictures=True))
    os.link("talk.opus", "link.txt")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    done = command("transcribe", whisper(), *(word.format(folder=folder) for word in words))
    assert done.status == 1 and cause in done.stderr
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize(("name", "cause"), [("qwen2-vl", "takes no audio"), ("qwen2-audio", "timestamps")])
def test_a_model_that_cannot_make_subtitles_is_not_loaded(command, no_loading, name, cause):
    done = command("transcribe", pack(name).model, "talk.opus", "--format", "vtt")
    assert done.status == 1 and cause in done.stderr


def test_asking_a_model_that_only_transcribes_says_what_to_use(command):
    done = command("chat", whisper(), "--audio", "talk.opus", "--prompt", "What?")
    assert done.status == 1 and f"omnizoo transcribe {whisper()} talk.opus" in done.stderr
    done = command("batch", whisper(), "-i", "talk.opus", "-o", "out.csv", "--prompt", "What?")
    assert done.status == 1 and "without --prompt" in done.stderr and os.listdir() == ["talk.opus"]


def test_bench_measures_only_sound_with_such_a_model(command):
    done = command("bench", whisper(), "--repeats", "1", "--batch-size", "1", "--new-tokens", "2", "--json")
    assert list(json.loads(done.stdout)["inputs"]) == ["audio"]


def test_a_batch_of_recordings_resumes_and_a_bad_one_fails_alone(command):
    def rows():
        with open("out.csv", encoding="utf-8-sig", newline="") as file:
            return {row["source"]: row for row in csv.DictReader(file)}

    words = "batch", whisper(), "-i", ".", "-o", "out.csv", "--timestamps"
    shutil.copy(MEDIA / "tiny.png", "cover.png")
    Path("=bad.mp3").write_text("Hello")
    done = command(*words)
    assert done.status == 3 and "Skipped as not video or audio (1 .png)" in done.stderr
    good, bad = rows()["talk.opus"], rows()["'=bad.mp3"]
    assert good["text"].startswith(GREETING) and (good["language"], good["error"]) == ("en", "")
    assert json.loads(good["segments"])[0]["text"].strip().startswith(GREETING)
    assert "known format" in bad["error"] and not bad["text"]
    stored = json.loads(Path("out.csv.job").read_text())
    assert stored == {"version": 1, "settings": {"model": str(whisper()), "task": "transcribe", "timestamps": True}}

    assert "task was 'transcribe' and is now 'translate'" in command(*words, "--translate").stderr
    Path("out.csv").write_bytes(Path("out.csv").read_bytes().replace(b"Good", b"=Kept", 1))
    Path("=bad.mp3").write_bytes(encoded("wav", "pcm_s16le", spoken() * 0))
    assert command(*words).status == 0
    assert [row["text"][:6] for row in rows().values()] == ["'=Kept", ""]


def test_a_manifest_without_a_prompt_is_transcribed(command):
    Path("calls.csv").write_text("file,prompt,caller\ntalk.opus,,Ann\ngone.mp3,,Bo\n")
    assert command("batch", whisper(), "-i", "calls.csv", "-o", "out.jsonl", "--ordered").status == 3
    heard, gone = map(json.loads, Path("out.jsonl").read_text().splitlines())
    assert heard["text"].startswith(GREETING) and heard["caller"] == "Ann" and "no such file" in gone["error"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["-i", "talk.opus", "--top-p", "0.5"], "--top-p does not apply"),
        (["-i", "talk.opus", "--prompt", "What?", "--language", "en"], "without --prompt"),
        (["-i", MEDIA / "tiny.png"], "Say what to ask with --prompt"),
        (["-i", "talk.opus"], "cannot transcribe"),
    ],
)
def test_a_batch_that_cannot_transcribe_writes_nothing(command, words, cause):
    done = command("batch", pack("qwen2-vl").model, "-o", "out.csv", *words)
    assert done.status == 1 and cause in done.stderr and os.listdir() == ["talk.opus"]
