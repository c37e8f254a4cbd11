"""Manifests, however they were saved, and the flags that shape a job's rows."""

import csv
import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from conformance import MEDIA, pack
from omnizoo import SamplingParams
from omnizoo.batch.confidence import lowest_probabilities
from omnizoo.batch.manifests import Manifest, is_manifest
from omnizoo.cli import main
from omnizoo.outputs import CompletionOutput, Logprob, LoRARequest
from omnizoo.types import InputError

EXACT = ("--dtype", "float32")
CLEAN = 'file,prompt,Id\nscans/a.png,"Größe, bitte?",007\nscans/a.png,,-8\n'
SAVED = {
    "semicolons.csv": "file;prompt;Id\r\nscans/a.png;Größe, bitte?;007\r\nscans/a.png;;-8".encode("cp1252"),
    "unicode.txt": "FILE\tPrompt\tId\r\nscans/a.png\tGröße, bitte?\t007\r\nscans/a.png\t\t-8\r\n".encode("utf-16"),
    "title.csv": f'"March, 2\nfile",,\n,,\n{CLEAN},,\n\n'.encode("utf-8-sig"),
    "hint.csv": f"sep=,\n{CLEAN}".encode(),
    "spaces.csv": ' File , prompt, Id,,\nscans/a.png , "Größe, bitte?", 007,,\n\nscans/a.png,,-8\n'.encode(),
    "joined.csv": CLEAN.replace("007\n", "007\n\ufefffile,prompt,Id\n").encode(),
    "lines.jsonl": (
        '{"File": "scans/a.png", "prompt": "Größe, bitte?", "Id": "007"}\n\n{"file": "scans/a.png", "Id": "-8"}'
    ).encode(),
}


def table(name):
    with open(name, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file) if name.endswith(".csv") else map(json.loads, file))


@pytest.fixture(scope="module")
def ask():
    with pack("qwen2-vl").llm(enable_lora=True) as llm:

        def ask(prompt, adapter=None, **sampling):
            parts = [{"type": "image", "image": MEDIA / "tiny.png"}, prompt]
            params = SamplingParams(temperature=0, logprobs=0, **{"max_tokens": 4, **sampling})
            return llm.chat([{"role": "user", "content": parts}], params, lora_request=adapter)[0].outputs[0]

        yield ask


@pytest.mark.parametrize("name", SAVED)
def test_a_manifest_reads_alike_however_it_was_saved(tmp_path, scans, name):
    (tmp_path / "clean.csv").write_text(CLEAN, encoding="utf-8")
    (tmp_path / name).write_bytes(SAVED[name])
    assert is_manifest(str(tmp_path / name))
    jobs, clean = Manifest(str(tmp_path / name)), Manifest(str(tmp_path / "clean.csv"))
    assert list(jobs.columns) == ["prompt", "Id"]
    assert [(job.path, job.prompt, job.columns["Id"], job.error) for job in jobs] == [
        (str(scans / "a.png"), "Größe, bitte?", "007", None),
        (str(scans / "a.png"), None, "-8", None),
    ]
    assert [job.fingerprint() for job in jobs] == [job.fingerprint() for job in clean]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("m.csv", "image,total\na.png,1", "no column 'file', and begins 'image,total'"),
        ("m.csv", "file,File\na.png,b.png", "two columns named 'file'"),
        ("m.csv", 'Title\nfile,prompt\na.png,"What?\nb.png,Who?\n', "Line 3 .* quotation marks"),
        ("m.xlsx", "PK", "Save its sheet as CSV"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_cause(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=cause):
        is_manifest(str(tmp_path / name)) and Manifest(str(tmp_path / name))


def test_a_request_with_a_key_named_file_is_still_a_request(tmp_path):
    (tmp_path / "in.jsonl").write_text('{"custom_id": "a", "file": "a.png", "body": {}}')
    assert not is_manifest(str(tmp_path / "in.jsonl"))


def test_rows_have_their_own_prompts_fail_alone_and_come_in_order(batch, scans, ask):
    lines = ["file,prompt,answer", "a.png,Who?,-1", "gone.png,,2", "a.png,,3", "a.png,One, two,4", ",,5", ".\\a.png,,6"]
    (manifest := scans / "list.csv").write_text("\n".join([*lines, "a.png,,7"]))
    command = ("-i", manifest, "-o", "out.csv", *EXACT, "--prompt", "What?", "--ordered")
    assert batch(*command).status == 3
    found = table("out.csv")
    assert list(found[0])[:4] == ["source", "prompt", "input.answer", "answer"]
    assert [row["input.answer"] for row in found] == ["-1", "2", "3", "two", "5", "6", "7"]
    who, what = (ask(prompt).text.lstrip(" ") for prompt in ("Who?", "What?"))
    assert who != what
    assert [row["answer"].removeprefix("'") for row in found] == [who, "", what, "", "", what, what]
    for index, cause in {1: "no such file", 3: "Line 5 has more cells", 4: "Line 6 names no file"}.items():
        assert cause in found[index]["error"]

    manifest.write_text("\n".join([lines[0], lines[3], lines[1]]))
    assert batch(*command).status == 0
    assert table("out.csv") == [found[index] for index in (2, 0, 5, 6)]
    manifest.write_text(f"{lines[0]}\na.png,Who?,mended")
    assert "has changed" in batch(*command).stderr


def test_a_manifest_must_say_what_to_ask(batch, scans):
    Path("list.csv").write_text("file\nscans/a.png")
    assert "Say what to ask" in batch("-i", "list.csv", "-o", "out.csv").stderr
    assert "only with other manifests" in batch("-i", "list.csv", "-i", "scans", "-o", "out.csv").stderr


@pytest.mark.parametrize(
    ("flags", "form"),
    [(("--choice", "yes", "--choice", "no"), {"choice": ["yes", "no"]}), (("--regex", r"\d\d"), {"regex": r"\d\d"})],
)
def test_a_form_and_its_confidence_are_the_apis(batch, scans, ask, flags, form):
    assert (
        batch("-i", "scans/a.png", "-o", "out.jsonl", *EXACT, "--prompt", "What?", "--confidence", *flags).status == 0
    )
    [row], want = table("out.jsonl"), ask("What?", structured_outputs=form)
    lowest = min(step[token].logprob for token, step in zip(want.token_ids, want.logprobs, strict=True))
    assert (row["answer"], row["confidence"]) == (want.text, pytest.approx(math.exp(lowest), rel=1e-3))


def test_each_field_has_a_confidence_beside_the_manifests_column_of_that_name(batch, scans):
    Path("list.jsonl").write_text(json.dumps({"file": "scans/a.png", "prompt": "What?", "total": [1]}))
    schema = json.dumps({"properties": {"total": {"const": 5}}, "required": ["total"]})
    flags = ("--schema", schema, "--confidence", "--max-tokens", 300)
    assert batch("-i", "list.jsonl", "-o", "out.jsonl", *flags).status == 0
    [row] = table("out.jsonl")
    assert (row["input.total"], row["total"], 0 < row["confidence.total"] < 1) == ([1], 5, True)


def test_confidence_counts_only_the_tokens_of_values():
    thought = [(b'{"a": 1}</think>', 0.01)]
    tokens = [
        (b'{"', 0.02),
        (b"a", 0.03),
        (b'": "', 0.04),
        (b"\xc3", 0.9),
        (b'\xa9\\":', 0.8),
        (b'", "b": [{"a"', 0.05),
    ]
    tokens += [(b": 1", 0.7), (b"2}", 0.6), (b'], "c":', 0.06), (b" []", 0.5), (b"}", 0.07)]
    steps = [*thought, *tokens, (b"<end>", 0.08)]
    answer = CompletionOutput(
        index=0,
        text=b"".join(piece for piece, _ in tokens).decode(),
        token_ids=[0] * len(steps),
        logprobs=[{0: Logprob(math.log(probability), 1, token_bytes=piece)} for piece, probability in steps],
    )
    assert lowest_probabilities(answer, is_json=True) == {"a": 0.8, "b": 0.6, "c": 0.5, None: 0.5}
    assert lowest_probabilities(answer, is_json=False) == {None: 0.02}


def test_an_adapter_answers_in_batch_and_chat_and_its_content_is_a_setting(batch, words, scans, ask, capsys):
    def train(seed):
        torch.manual_seed(seed)
        factors = {"lora_A": torch.randn(2, weight.shape[1]), "lora_B": torch.randn(len(weight), 2)}
        tensors = {f"base_model.model.{module}.{name}.weight": factor for name, factor in factors.items()}
        save_file(tensors, "tuned/adapter_model.safetensors")

    module = "model.layers.0.mlp.down_proj"
    weight = load_file(pack("qwen2-vl").model / "model.safetensors")[f"{module}.weight"]
    Path("tuned").mkdir()
    Path("tuned/adapter_config.json").write_text('{"r": 2, "lora_alpha": 2}')
    train(0)
    want = ask("What?", LoRARequest("tuned", 1, "tuned")).text.lstrip(" ")
    assert want != ask("What?").text.lstrip(" ")
    command = ("-i", "scans/a.png", "-o", "out.jsonl", *EXACT, "--prompt", "What?", "--adapter")
    assert batch(*command, "tuned").status == 0
    assert table("out.jsonl")[0]["answer"] == want
    assert main(["chat", *words[1:], *EXACT, "--image", "scans/a.png", "--prompt", "What?", "--adapter", "tuned"]) == 0
    assert capsys.readouterr().out == f"{want}\n"
    shutil.copytree("tuned", "moved")
    assert batch(*command, "moved").status == 0
    train(1)
    assert "other settings: adapter was" in batch(*command, "tuned").stderr
