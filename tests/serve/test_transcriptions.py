"""The audio routes through the official client, and the page in Chromium, against one server on loopback."""

import json
import logging
import re
import socket
import threading
import time

import httpx2
import openai
import pytest
import soundfile
import uvicorn
from openai.types.audio import TranscriptionStreamEvent, TranscriptionVerbose
from playwright.sync_api import expect, sync_playwright
from pydantic import TypeAdapter
from starlette.testclient import TestClient

from conformance import pack
from omnizoo import EngineArgs
from omnizoo.log import logger
from omnizoo.serve.app import build_app
from omnizoo.serve.media import MediaGuard
from omnizoo.serve.models import ServedModels
from omnizoo.serve.settings import ServerSettings
from serve.process import KEY
from serve.recordings import RATE, SPEECH, cues, encoded, spoken, whisper
from serve.test_page import CHROMIUM, KEPT, OFFLINE, enter

ROUTE = "/v1/audio/transcriptions"
GREETING = re.compile(r"Good morning[.!]")
FILE = {"file": ("a.opus", SPEECH.read_bytes())}
SILENCE = ("a.wav", encoded("wav", "pcm_s16le", spoken() * 0))
"""It costs the model nothing."""
MIB = 1 << 20


@pytest.fixture(scope="module")
def models():
    args = EngineArgs(model=whisper(), request_memory_bytes=10 * MIB)
    served = ServedModels(args, ServerSettings(served_model_name=["whisper-1"]))
    with served.front:
        yield served


@pytest.fixture(scope="module")
def http(models):
    settings = ServerSettings(api_key=[KEY], max_body_bytes=4 * MIB)
    config = uvicorn.Config(build_app(models, settings, MediaGuard(settings, None)), lifespan="off", log_config=None)
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=server.run, args=([listener],), daemon=True)).start()
        url, headers = f"http://127.0.0.1:{listener.getsockname()[1]}", {"Authorization": f"Bearer {KEY}"}
        with httpx2.Client(base_url=url, headers=headers, trust_env=False, timeout=120) as client:
            yield client
        server.should_exit = True
        thread.join()


@pytest.fixture(scope="module")
def audio(http):
    return openai.OpenAI(base_url=http.base_url.join("/v1"), api_key=KEY, max_retries=0, http_client=http).audio


@pytest.fixture(scope="module")
def twice():
    """Of two windows."""
    return "a.flac", encoded("flac", "flac", spoken(every=31, times=2)[: 34 * RATE])


def metric(http, pattern):
    return sum(map(float, re.findall(rf"^{pattern}.* (\S+)$", http.get("/metrics").text, re.MULTILINE)))


def until(condition):
    for _ in range(1200):
        if found := condition():
            return found
        time.sleep(0.05)
    pytest.fail("It never happened.")


def refusal(response):
    return response.status_code, response.json()["error"]["param"]


def test_a_recording_is_transcribed_counted_and_logged(audio, http, caplog, monkeypatch):
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    names = 'vllm:request_success_total.*"stop"', "omnizoo:transcribed_audio_seconds_total"
    before, seconds = [metric(http, name) for name in names], soundfile.info(SPEECH).duration
    with caplog.at_level(logging.INFO, logger.name):
        reply = audio.transcriptions.create(model="whisper-1", file=SPEECH, extra_body={"langauge": "en"})
        line = until(lambda: [line for line in caplog.messages if ROUTE in line])[0]
    assert GREETING.fullmatch(reply.text) and seconds <= reply.usage.seconds < seconds + 1
    assert reply.warnings == ["The field 'langauge' is unknown, and was ignored. Did you mean 'language'?"]
    assert [metric(http, name) for name in names] == pytest.approx([before[0] + 1, before[1] + seconds], abs=0.01)
    assert re.fullmatch(rf"POST {ROUTE} 200 seconds=\S+ audio_seconds={seconds:.1f} prompt_tokens=\d+ \w+=\d+", line)


def test_every_format_and_the_stream_say_the_same(audio, twice):
    def create(**fields):
        return audio.transcriptions.create(model="whisper-1", file=twice, language="en", **fields)

    verbose = create(response_format="verbose_json", timestamp_granularities=["segment"], chunking_strategy="auto")
    TranscriptionVerbose.model_validate(verbose.to_dict(), strict=True)
    assert (verbose.language, verbose.duration, len(GREETING.findall(verbose.text))) == ("english", 34, 2)
    timed = [(one.start, one.end, one.text.strip()) for one in verbose.segments]
    assert timed[0][0] < 1 and 30 <= timed[-1][0] < 32
    assert cues(create(response_format="srt"), "srt") == timed
    *deltas, done = (TypeAdapter(TranscriptionStreamEvent).validate_python(e.to_dict()) for e in create(stream=True))
    assert "".join(event.delta for event in deltas) == done.text == verbose.text
    assert sum(bool(event.delta) for event in deltas) == 2 and done.usage.output_tokens > 8


def test_plain_formats_carry_their_warnings_in_a_header(http):
    for form, media_type, text in [("text", "text/plain", "\n"), ("vtt", "text/vtt", "WEBVTT\n\n")]:
        reply = http.post(ROUTE, files={"file": SILENCE}, data={"response_format": form, "colour": "red", "prompt": ""})
        assert (reply.text, reply.headers["content-type"]) == (text, f"{media_type}; charset=utf-8")
        assert "'colour'" in json.loads(reply.headers["x-omnizoo-warnings"])[0]


def test_the_fields_reach_the_model(audio, models, monkeypatch):
    prompts, prepare = [], models.front.prepare

    def noting(request_id, given, params, *others):
        prompts.append((models.front.builder.tokenizer.decode(given.token_ids, False), params.temperature))
        return prepare(request_id, given, params, *others)

    monkeypatch.setattr(models.front, "prepare", noting)
    fields = {"prompt": "Zoë", "temperature": 0.1, "extra_body": {"language": "French", "top_p": 1.0}}
    audio.translations.create(model="whisper-1", file=SPEECH, **fields)
    assert ("<|startofprev|> Zoë<|startoftranscript|><|fr|><|translate|>", 0.1) in prompts


@pytest.mark.parametrize(
    "fields",
    [
        {"timestamp_granularities": ["segment", "word"], "response_format": "verbose_json"},
        {"timestamp_granularities": ["segment"]},
        {"response_format": "diarized_json"},
        {"known_speaker_names": ["Ann"]},
        {"include": ["logprobs"]},
        {"chunking_strategy": {"type": "server_vad"}},
        {"keywords": ["zoo"]},
        {"use_beam_search": True},
        {"top_p": 0.5},
        {"to_language": "de"},
        {"stream": True, "response_format": "srt"},
        {"language": "Klingon", "stream": True, "prompt": "A"},
        {"temperature": "nan"},
        {"temperature": -1},
        {"seed": 1 << 70},
        {"prompt": "a" * 70_000},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_field_that_cannot_be_honoured_is_refused_by_name(audio, fields):
    with pytest.raises(openai.BadRequestError, match=(name := next(iter(fields)))) as refused:
        audio.transcriptions.create(model="whisper-1", file=SILENCE, extra_body=fields)
    assert refused.value.param == name


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"file": ("a.mp3", b"")}, "empty"),
        ({"file": ("a.txt", str(SPEECH).encode())}, "known format"),
        ({"file": ("a.mp4", encoded("mp4", None, None, with_pictures=True))}, "no (sound|audio)"),
        ({"file": (None, str(SPEECH))}, "put @ before"),
        ({"language": (None, "en")}, "missing"),
        ([("file", SILENCE)] * 2, "one file"),
    ],
)
def test_a_bad_file_is_the_clients_fault(http, files, cause):
    reply = http.post(ROUTE, files=files, data={"prompt": "A", "stream": "true"})
    assert refusal(reply) == (400, "file") and re.search(cause, reply.text)


def test_uploads_meet_the_guards(http):
    assert http.post(ROUTE, files=FILE, headers={"Authorization": "Bearer no"}).status_code == 401
    assert http.post(ROUTE, files=FILE, headers={"Sec-Fetch-Site": "cross-site"}).status_code == 403
    assert refusal(http.post(ROUTE, files=FILE, data={"model": "other"})) == (404, "model")
    for size, flag in [(4 * MIB, "--max-body-bytes"), (3 * MIB, "--request-memory-bytes")]:
        reply = http.post(ROUTE, files={"file": ("a.wav", bytes(size))})
        assert reply.status_code == 413 and flag in reply.text
    whole = http.build_request("POST", ROUTE, files=[("file", SILENCE), ("language", (None, "de"))])
    headers = {"Content-Type": whole.headers["Content-Type"]}
    for reply, cause in [
        (http.post(ROUTE, json={"file": str(SPEECH)}), "must be multipart/form-data"),
        (http.post(ROUTE, content=b"nonsense", headers=headers), "not valid multipart"),
        (http.post(ROUTE, content=whole.read()[:-20], headers=headers), "closing boundary"),
        (http.post(ROUTE, files=FILE, data={"a": ["b"] * 200}), "Send fewer"),
    ]:
        assert reply.status_code == 400 and cause in reply.text


def test_leaving_ends_the_work(http):
    aborts, heard = 'vllm:request_success_total.*"abort"', "omnizoo:transcribed_audio_seconds_total"
    before, files = metric(http, heard), {"file": ("a.flac", encoded("flac", "flac", spoken(every=30, times=20)))}
    with http.stream("POST", ROUTE, files=files, data={"stream": "true"}) as reply:
        assert json.loads(next(reply.iter_lines()).removeprefix("data: "))["duration"] == 600
    assert until(lambda: metric(http, aborts)) == 1
    until(lambda: not metric(http, "vllm:num_requests_(?:running|waiting)"))
    assert metric(http, heard) - before < 600


def test_routes_for_text_say_what_to_use(http):
    asked = {"messages": [{"role": "user", "content": "Hello"}], "prompt": "Hello"}
    for path in ("/v1/chat/completions", "/v1/completions"):
        reply = http.post(path, json=asked)
        assert refusal(reply) == (400, "model") and ROUTE in reply.text
    described = http.get("/openapi.json").json()["paths"][ROUTE]["post"]["requestBody"]["content"]
    assert "file" in described["multipart/form-data"]["schema"]["properties"]


def test_a_chat_model_that_hears_transcribes_without_timestamps():
    settings = ServerSettings(enable_log_requests=False)
    models = ServedModels(EngineArgs(model=pack("qwen2-audio").model), settings)
    with models.front:
        http = TestClient(build_app(models, settings, MediaGuard(settings, None)))
        reply = http.post(ROUTE, files=FILE, data={"response_format": "verbose_json", "temperature": 1}).json()
        assert TranscriptionVerbose.model_validate(reply).text and reply["segments"] is None
        for name, value in [("response_format", "srt"), ("timestamp_granularities[]", "segment"), ("prompt", "A")]:
            assert refusal(http.post(ROUTE, files=FILE, data={name: value})) == (400, name.removesuffix("[]"))


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if not CHROMIUM:
        pytest.skip("chromium is not on PATH")
    soundfile.write(voice := tmp_path_factory.mktemp("microphone") / "voice.wav", spoken(), RATE)
    microphone = ["--use-fake-device-for-media-stream", f"--use-file-for-fake-audio-capture={voice}"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=[*OFFLINE, *microphone])


@pytest.fixture
def page(browser, http):
    page, faults = browser.new_page(permissions=["microphone"]), []
    page.on("pageerror", faults.append)
    page.on("console", lambda line: faults.append(line.text) if "Content Security Policy" in line.text else None)
    page.goto(str(http.base_url))
    expect(page.get_by_label("API key")).to_be_focused()
    enter(page, KEY)
    expect(page.get_by_role("button", name="Choose files")).to_be_focused()
    yield page
    page.close()
    assert faults == []


def choose(page, **files):
    page.locator("#files").set_input_files([{"name": n, "mimeType": "", "buffer": b} for n, b in files.items()])


def test_the_page_transcribes_files_and_saves_subtitles(page):
    answers = page.get_by_label("Answer", exact=True)
    expect(page.get_by_label("Message")).to_be_hidden()
    page.get_by_label("response_format").select_option("vtt")
    video = encoded("mp4", "aac", spoken(), with_pictures=True)
    choose(page, **{"notes.txt": b"Hello", "huge.wav": bytes(5 * MIB), "talk.mp4": video})
    expect(answers).to_contain_text(["known format", "huge.wav is larger than the 4 MiB", GREETING])
    with page.expect_download() as download:
        page.get_by_role("link", name="Save talk.vtt").click()
    assert GREETING.fullmatch(cues(download.value.path().read_text(), "vtt")[0][2])
    until(lambda: page.evaluate(KEPT)[0]["turns"][-1]["answer"]["facts"] is not None)
    page.reload()
    expect(answers).to_contain_text(["notes.txt: ", GREETING])

    page.get_by_role("button", name="Clear").click()
    page.route(f"**{ROUTE}", lambda route: None)
    choose(page, **{"slow.wav": SILENCE[1]})
    page.get_by_role("button", name="Stop").click()
    expect(answers).to_have_text(["Stopped"])


def test_the_page_transcribes_the_microphone(page):
    page.get_by_label("language").select_option("English")
    page.get_by_role("button", name="Microphone").click()
    expect(page.get_by_role("timer")).to_have_text(re.compile("Recording 0:(?!0[0-3])"))
    page.get_by_role("button", name="Finish and transcribe").click()
    expect(page.get_by_role("link", name="Save recording-1.txt")).to_be_visible()
    expect(page.get_by_label("Answer", exact=True)).to_contain_text(re.compile("good morning", re.IGNORECASE))
