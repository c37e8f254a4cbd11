"""What a user does with `--ray`. conftest.py runs one of these inside a network namespace."""

import base64
import io
import json
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx2 as httpx
import psutil
from PIL import Image

sys.path.append(str(Path(__file__).parents[1]))  # last, so that no folder of tests hides a package

from conformance import pack

MODEL = [str(pack("qwen2-vl").model), "--dtype", "float32"]
ON_RAY = ["--ray", "--replicas", "2"]


def start(*words):
    return psutil.Popen([sys.executable, "-m", "omnizoo", *words], stderr=open("log", "a"), stdout=subprocess.DEVNULL)


def until(condition, command):
    while not (found := condition()):
        assert command.poll() is None, "the command ended early"
        time.sleep(0.05)
    return found


def processes(pattern):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            found += [process] * bool(re.search(pattern, " ".join(process.cmdline())))
    return found


def assert_private():
    listening = [entry.laddr.ip for entry in psutil.net_connections() if entry.status == "LISTEN"]
    assert listening and set(listening) <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}, listening
    assert processes("raylet") and not processes(r"dashboard/dashboard\.py|ProxyActor")


def picture(number):
    Image.new("RGB", (168, 168), (number * 37 % 256, number * 91 % 256, number)).save(data := io.BytesIO(), "png")
    return data.getvalue()


def batch():
    from omnizoo.cli import main

    Path("in").mkdir()
    for number in range(80):
        Path(f"in/{number:02}.png").write_bytes(picture(number))
    Path("in/damaged.png").write_bytes(b"no picture")
    words = ["batch", *MODEL, "-i", "in", "--prompt", "What?", "--temperature", "0", "--max-tokens", "8"]
    out = Path("ray.jsonl")
    assert main([*words, "-o", "alone.jsonl"]) == 3
    expected = Path("alone.jsonl").read_text().splitlines()
    # An interrupted job: five rows, one marked to show that it is not redone, and a torn one.
    expected[0] = json.dumps(json.loads(expected[0]) | {"answer": "kept"})
    out.write_text("\n".join([*expected[:5], expected[5][:20]]))
    Path("ray.jsonl.job").write_bytes(Path("alone.jsonl.job").read_bytes())

    command = start(*words, "-o", str(out), "--max-num-seqs", "2", *ON_RAY)
    until(lambda: out.read_text().count("\n") > 8, command)
    until(lambda: processes(r"^ray::.*_Replica.*\.submit"), command)[0].kill()
    assert out.read_text().count("\n") < len(expected)
    assert_private()
    assert command.wait() == 3

    def rows(lines):
        return sorted(map(json.loads, lines), key=lambda row: row["source"])

    assert rows(out.read_text().splitlines()) == rows(expected)


def pages():
    from omnizoo.cli import main

    first, *rest = [Image.open(io.BytesIO(picture(number))) for number in range(3)]
    first.save("book.pdf", save_all=True, append_images=rest)
    Path("in.csv").write_text("file,prompt,shelf\nbook.pdf,Red?,7\ngone.pdf,,8\nbook.pdf,,9\n")
    words = ["batch", *MODEL, "-i", "in.csv", "--prompt", "What?", "--temperature", "0", "--max-tokens", "8"]
    table = [*words, "--per-page", "--ordered", "--confidence", "--choice", "yes", "--choice", "no"]
    markdown = [*words, "--format", "md"]
    assert main([*table, "-o", "alone.jsonl"]) == start(*table, "-o", "ray.jsonl", "--ray").wait() == 3
    assert main([*markdown, "-o", "alone"]) == start(*markdown, "-o", "ray", "--ray").wait() == 3

    def written(name):
        rows = [json.loads(line) for line in Path(f"{name}.jsonl").read_text().splitlines()]
        rows = [row | {"confidence": round(row["confidence"] or 0, 3)} for row in rows]
        return rows, {path.name: path.read_bytes() for path in Path(name).glob("*.md")}

    assert written("ray") == written("alone") and [*map(len, written("ray"))] == [7, 2]


def serve():
    flags = ["--port", "0", "--api-key", "secret", "--max-body-bytes", "50000", "--max-model-len", "30000"]
    command = start("serve", *MODEL, *flags, *ON_RAY)
    url = until(lambda: re.search(r"Serving .* at (\S+)", Path("log").read_text()), command)[1]
    client = httpx.Client(base_url=url, headers={"Authorization": "Bearer secret"}, timeout=60, trust_env=False)
    chat = "/v1/chat/completions"
    assert_private()

    def asking(source, *later, **more):
        parts = [{"type": "image_url", "image_url": {"url": source}}, {"type": "text", "text": "What?"}]
        return {"messages": [{"role": "user", "content": parts}, *later], "temperature": 0, "max_tokens": 4, **more}

    def image(number):
        return f"data:image/png;base64,{base64.b64encode(picture(number)).decode()}"

    def counts(reason):
        pattern = rf'request_success_total{{engine="(\d)",finished_reason="{reason}".*}} (\S+)'
        return {engine: float(count) for engine, count in re.findall(pattern, client.get("/metrics").text)}

    assert client.get("/health", headers={"Authorization": ""}).status_code == 200
    assert client.post(chat, json=asking(image(0)), headers={"Authorization": "Bearer no"}).status_code == 401
    assert client.post(chat, content=b" " * 50001).status_code == 413
    assert client.get("/nowhere").status_code == 404
    assert "--allowed-local-media-path" in client.post(chat, json=asking(str(Path("log").absolute()))).text
    upload = client.post("/v1/audio/transcriptions", files={"file": ("a.wav", b"RIFF")}, data={"top_p": "0.5"})
    assert upload.json()["error"]["param"] == "top_p"
    assert "<html" in client.get("/").text
    assert client.get("/info").json()["memory"]["total_bytes"] < psutil.virtual_memory().total / 2

    later = [{"role": "assistant", "content": "A square."}, {"role": "user", "content": "Which colour?"}]
    for number in range(24):  # all on one replica once in eight million runs
        first = client.post(chat, json=asking(image(number), ignore_eos=True)).json()
        second = client.post(chat, json=asking(image(number), *later, ignore_eos=True)).json()
        cached = [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in (first, second)]
        assert cached[1] > first["usage"]["prompt_tokens"] - 16 > cached[0], (number, cached, first)  # pages of 16
    assert counts("length").keys() == {"0", "1"} and sum(counts("length").values()) == 48

    *events, done = client.post(chat, json=asking(image(23), ignore_eos=True, stream=True)).text.split("\n\n")[:-1]
    pieces = [json.loads(event[6:])["choices"][0]["delta"].get("content") or "" for event in events]
    assert "".join(pieces) == first["choices"][0]["message"]["content"] and done == "data: [DONE]"

    previous = None
    for _ in range(4):  # without media they are spread over the replicas, which share one store
        turn = {"input": "Hello", "max_output_tokens": 2, "previous_response_id": previous and previous["id"]}
        response = client.post("/v1/responses", json=turn).json()
        assert not previous or response["usage"]["input_tokens"] > previous["usage"]["input_tokens"], response
        assert client.get(f"/v1/responses/{response['id']}").json() == response
        previous = response
    turn = {"messages": later[1:], "max_tokens": 2, "stream": True}
    assert "event: message_stop" in client.post("/v1/messages", json=turn).text
    assert client.post("/v1/messages", json={}).json()["type"] == "error"

    endless = asking(image(0), stream=True, ignore_eos=True, max_tokens=29000)
    with client.stream("POST", chat, json=endless) as response:
        assert next(response.iter_lines()).startswith("data: ")
    assert sum(until(lambda: counts("abort"), command).values()) == 1

    command.send_signal(signal.SIGTERM)
    assert command.wait() == 0
    assert not processes("raylet|gcs_server")


def transcribe():
    from serve.recordings import SPEECH, encoded, spoken

    command = start("serve", "whisper", "--port", "0", "--ray")
    url = until(lambda: re.search(r"Serving .* at (\S+)", Path("log").read_text()), command)[1]
    client, route = httpx.Client(base_url=url, timeout=60, trust_env=False), "/v1/audio/transcriptions"
    assert "Good morning" in client.post(route, files={"file": SPEECH.read_bytes()}).json()["text"]
    until(lambda: re.search(f"POST {route} 200 .* audio_seconds=", Path("log").read_text()), command)
    files = {"file": encoded("flac", "flac", spoken(every=30, times=20))}
    with client.stream("POST", route, files=files, data={"stream": "true"}) as response:
        assert "transcript.text.delta" in next(response.iter_lines())
    until(lambda: 'finished_reason="abort"' in client.get("/metrics").text, command)
    command.send_signal(signal.SIGTERM)
    assert command.wait() == 0

    assert start("batch", "whisper", "-i", str(SPEECH), "-o", "out.jsonl", "--ray").wait() == 0
    assert "Good morning" in json.loads(Path("out.jsonl").read_text())["text"]


if __name__ == "__main__":
    assert [name for name, state in psutil.net_if_stats().items() if state.isup] == ["lo"]
    {"batch": batch, "pages": pages, "serve": serve, "transcribe": transcribe}[sys.argv[1]]()
