"""`omnizoo batch` on a tiny checkpoint, held against the Python API."""

import csv
import json
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import av
import numpy as np
import PIL.Image
import pytest
import soundfile

from conformance import MEDIA, pack
from omnizoo import EngineArgs, SamplingParams
from omnizoo.batch.output import Output

FOLDER = ("-i", "scans", "--prompt", "What?")
CHAT = "/v1/chat/completions"


def rows(name):
    with open(name, encoding="utf-8-sig", newline="") as file:
        found = list(csv.DictReader(file) if str(name).endswith(".csv") else map(json.loads, file))
    assert len({row["source"] for row in found}) == len(found)
    return {row["source"]: row for row in found}


def request(name, text="Hi", url=CHAT, **body):
    body = {"messages": [{"role": "user", "content": text}], **body}
    return json.dumps({"custom_id": name, "method": "POST", "url": url, "body": body})


def test_a_folder_gets_the_apis_answers_and_bad_files_fail_alone(batch, scans):
    (scans / "deep").mkdir()
    page = PIL.Image.open(MEDIA / "tiny.png").convert("RGB")
    page.save(scans / "deep" / "b.PDF", "PDF", save_all=True, append_images=[page])
    shutil.copy(scans / "a.png", scans / "scan.001")
    for name in ("bad.jpg", ".DS_Store", "._a.png", "notes.txt"):
        (scans / name).write_text("no picture")
    done = batch(*FOLDER, "-o", "scans/out.jsonl")
    found = rows("scans/out.jsonl")
    assert done.status == 3
    assert all(name in done.stderr for name in (".DS_Store", "._a.png", "notes.txt"))
    assert [name for name, row in found.items() if row["error"]] == ["bad.jpg"]
    assert len(found) == 6
    with pack("qwen2-vl").llm() as llm:
        for name in ("a.png", "deep/b.PDF", "scan.001"):
            parts = [{"type": "image", "image": scans / name}, {"type": "text", "text": "What?"}]
            [want] = llm.chat([{"role": "user", "content": parts}], SamplingParams(temperature=0, max_tokens=4))
            assert found[name]["answer"] == want.outputs[0].text.lstrip(" ")
            assert found[name]["prompt_tokens"] == len(want.prompt_token_ids)

    shutil.copy(scans / "a.png", scans / "bad.jpg")
    assert batch(*FOLDER, "-o", "scans/out.jsonl").status == 0
    assert rows("scans/out.jsonl")["bad.jpg"]["answer"] == found["a.png"]["answer"]


def test_every_input_is_answered(batch, scans):
    shutil.copy(scans / "a.png", "a.png")
    assert batch("-i", "a.png", "-i", "scans/a.png", "-i", "scans/a*", "--prompt", "What?", "-o", "out.csv").status == 0
    assert rows("out.csv").keys() == {"a.png", "scans/a.png"}
    assert "nothing to answer in 'scans/*.jpg'" in batch(*FOLDER, "-i", "scans/*.jpg", "-o", "more.csv").stderr
    for name in "ab":
        Path(f"{name}.jsonl").write_text(request(name))
    assert batch("-i", "a.jsonl", "-i", "b.jsonl", "-o", "out.jsonl").status == 0
    assert rows("out.jsonl").keys() == {"a", "b"}


def test_files_that_go_away_during_the_job_get_rows_that_say_so(batch, scans, monkeypatch):
    def plan_then_unmount(*arguments, plan=Output.plan, **options):
        plan(*arguments, **options)
        (scans / "deep").rename("away")

    (scans / "deep").mkdir()
    shutil.copy(scans / "a.png", scans / "deep")
    with monkeypatch.context() as patch:
        patch.setattr(Output, "plan", plan_then_unmount)
        assert batch(*FOLDER, "-o", "out.csv").status == 3
    assert [name for name, row in rows("out.csv").items() if row["error"]] == ["deep/a.png"]
    Path("away").rename(scans / "deep")
    assert batch(*FOLDER, "-o", "out.csv").status == 0
    assert rows("out.csv")["deep/a.png"]["answer"] == rows("out.csv")["a.png"]["answer"]


def test_a_batch_file_has_vllms_fields_and_bad_lines_fail_alone(batch):
    completion = json.dumps({"custom_id": "text", "url": "/v1/completions", "body": {"prompt": "Hi"}})
    lines = [request("a"), "{oops", request("a"), request("s", stream=True), request("u", url="/v1/x")]
    Path("in.jsonl").write_text("\n".join([*lines, request("hot", temperature=9), completion]))
    assert batch("-i", "in.jsonl", "-o", "out.jsonl").status == 3
    found = rows("out.jsonl")
    statuses = {name: row["response"]["status_code"] for name, row in found.items()}
    assert statuses == {"a": 200, "text": 200} | dict.fromkeys(["(line 2)", "a (line 3)", "s", "u", "hot"], 400)
    assert found["a"]["custom_id"] == "a"
    assert found["a"]["response"]["body"]["choices"][0]["message"]["content"].lstrip(" ") == found["a"]["answer"]
    assert found["hot"]["error"]["error"]["param"] == "temperature"
    assert "stream" in found["s"]["error"]

    Path("in.jsonl").write_text(f"{request('a')}\n{completion}")
    assert batch("-i", "in.jsonl", "-o", "out.jsonl").status == 0
    assert rows("out.jsonl") == {name: found[name] for name in ("a", "text")}


def test_schema_fields_become_columns_and_cut_json_is_an_error(batch, scans):
    fields = {"error": {"const": "=A1"}, "total": {"type": "integer", "minimum": -5, "maximum": -5}}
    Path("schema.json").write_text(json.dumps({"properties": fields, "required": list(fields)}), encoding="utf-16")
    command = (*FOLDER, "-o", "out.csv", "--schema", "schema.json")
    assert batch(*command).status == 3
    assert re.search(r"cut the JSON short.*It had come to: {", rows("out.csv")["a.png"]["error"])
    assert batch(*command, "--max-tokens", 300).status == 3
    assert batch(*command, "--max-tokens", 300, "--retry-failed").status == 0
    row = rows("out.csv")["'=1+1.png"]
    assert (row["answer.error"], row["total"], row["error"]) == ("'=A1", "-5", "")
    assert "other settings" in batch(*command, "--schema", '{"properties": {"b": {}}}', "--retry-failed").stderr


def test_video_and_audio_files_are_sent_as_such(batch, tmp_path):
    (tmp_path / "scans").mkdir()
    soundfile.write("scans/a.wav", np.zeros(16000), 16000)
    with av.open("scans/v.mp4", "w") as clip:
        track = clip.add_stream("mpeg4", rate=2, width=64, height=64)
        for shade in range(4):
            clip.mux(track.encode(av.VideoFrame.from_image(PIL.Image.new("RGB", (64, 64), 50 * shade))))
        clip.mux(track.encode())
    assert batch(*FOLDER, "-o", "out.csv").status == 3
    found = rows("out.csv")
    assert (found["v.mp4"]["error"], found["v.mp4"]["completion_tokens"]) == ("", "4")
    assert "audio" in found["a.wav"]["error"]  # which this model cannot hear


def test_only_settings_and_inputs_that_change_answers_block_a_resume(batch, scans):
    command = (*FOLDER, "-o", "out.csv")
    assert batch(*command).status == 0
    before = Path("out.csv").read_bytes()
    assert batch(*command, "--max-num-seqs", 2, "--kernels", "reference", "--enforce-eager").status == 0
    refused = batch(*command, "--prompt", "Who?")
    assert refused.status == 1
    assert "prompt was 'What?' and is now 'Who?'" in refused.stderr
    PIL.Image.new("RGB", (200, 100)).save(scans / "a.png")
    assert "'a.png' has changed" in batch(*command).stderr
    assert Path("out.csv").read_bytes() == before
    old = rows("out.csv")
    assert batch(*command, "--redo-changed").status == 0
    assert [name for name, row in rows("out.csv").items() if row != old[name]] == ["a.png"]


def test_a_file_that_is_not_ours_is_left_alone(batch):
    Path("in.jsonl").write_text(request("a"))
    assert "already exists" in batch("-i", "in.jsonl", "-o", "in.jsonl").stderr
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("in.jsonl", request("a"))]


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_a_stopped_job_resumes_and_a_second_one_is_refused(batch, words, stop):
    Path("in.jsonl").write_text("\n".join(request(str(number)) for number in range(150)))
    files, output = ("-i", "in.jsonl", "-o", "out.jsonl"), Path("out.jsonl")
    with subprocess.Popen([sys.executable, "-m", "omnizoo", *words, *files, "--max-num-seqs", "1"]) as process:
        try:
            while not (output.exists() and b"\n" in output.read_bytes()):
                assert process.poll() is None
                time.sleep(0.005)
            process.send_signal(signal.SIGSTOP)
            assert "Another job is writing" in batch(*files).stderr
            process.send_signal(stop)
            process.send_signal(signal.SIGCONT)
            assert process.wait(60) == (130 if stop == signal.SIGINT else -stop)
        finally:
            process.kill()
    whole = output.read_bytes().rpartition(b"\n")[0]
    assert batch(*files).status == 0
    assert output.read_bytes().startswith(whole)
    assert sorted(map(int, rows(output))) == list(range(150))


def test_a_job_goes_on_with_other_memory_options(batch, scans):
    job = "-i", scans, "-o", "out.jsonl", "--prompt", "?"
    flags = [f"--{name.replace('_', '-')}=512M" for name in vars(EngineArgs("m")) if name.endswith("_memory_bytes")]
    assert (batch(*job).status, batch(*job, *flags).status, len(flags) > 5) == (0, 0, True)
