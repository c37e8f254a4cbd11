"""Thoughts in the commands."""

import csv
import json
import shutil

from conformance import MEDIA, pack
from sampling.scripted import HELLO, wanting


def words(name):
    return name, pack("qwen3.5").model, "--max-model-len", 2048, "--temperature", 0


def test_chat_keeps_thoughts_off_stdout(command):
    with wanting("Let me see</think>\n\nYes"):
        result = command(*words("chat"), "--enable-thinking", "--reasoning-parser", "qwen3", stdin=b"Well?\nAnd?\n")
    assert (result.status, result.stdout, result.stderr.count("thinking: Let me see\n")) == (0, "Yes\nYes\n", 2)


def test_a_batch_has_a_column_of_thoughts_if_asked(command, tmp_path):
    shutil.copy(MEDIA / "tiny.png", tmp_path)
    schema = {"properties": {"reasoning": {"type": "integer"}}}
    job = *words("batch"), "-i", tmp_path / "tiny.png", "-o", tmp_path / "out.csv", "--prompt", "?"
    job += "--schema", json.dumps(schema), "--reasoning-effort", "low", "--thinking-token-budget", 2
    with wanting("x", "y", '{"reasoning": 1}'):
        assert command(*job, "--include-reasoning").status == 0
    [row] = csv.DictReader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines())
    assert (row["reasoning"], row["answer.reasoning"]) == ("xy", "1")
    assert "include_reasoning was True" in command(*job).stderr


def test_rows_hold_the_answer_alone_unless_their_request_asks(command, tmp_path):
    bodies = {"plain": {}, "asked": {"include_reasoning": True}}
    lines = [
        {"custom_id": name, "url": "/v1/chat/completions", "body": {"messages": HELLO, "enable_thinking": True, **more}}
        for name, more in bodies.items()
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    with wanting("Secret</think>Yes"):
        assert command(*words("batch"), "-i", tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl").status == 0
    rows = {json.loads(line)["source"]: line for line in (tmp_path / "out.jsonl").read_text().splitlines()}
    assert {name: (json.loads(row)["answer"], "Secret" in row) for name, row in rows.items()} == {
        "plain": ("Yes", False),
        "asked": ("Yes", True),
    }
    stored = json.loads((tmp_path / "out.jsonl.job").read_text())
    assert (stored["version"], stored["settings"].keys()) == (1, {"model", "max_model_len", "temperature"})


def test_a_row_that_is_all_thoughts_fails_and_thoughts_have_room_by_default(command, tmp_path):
    shutil.copy(MEDIA / "tiny.png", tmp_path)

    def row(output, *flags):
        job = "-i", tmp_path / "tiny.png", "-o", tmp_path / output, "--prompt", "?", "--enable-thinking"
        command(*words("batch"), *job, *flags)
        return json.loads((tmp_path / output).read_text())

    with wanting("x" * 1030 + "</think>Yes"):
        cut, whole = row("a.jsonl", "--max-tokens", 3), row("b.jsonl")
    assert (cut["answer"], "inside its thoughts" in cut["error"], whole["answer"]) == (None, True, "Yes")
