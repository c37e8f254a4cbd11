"""The web page, in headless Chromium, against a real server on loopback."""

import base64
import json
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import av
import httpx2
import pytest
from playwright.sync_api import expect, sync_playwright

from conformance import ROOT, pack

KEY = "open-sesame"
CHAT = "**/v1/chat/completions"
PICTURE = ROOT / "media" / "large.png"
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--no-proxy-server"]
OFFLINE += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
expect.set_options(timeout=30_000)


@contextmanager
def serving(model, *flags):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    process = subprocess.Popen([sys.executable, "-m", "omnizoo", "serve", str(model), "--port", str(port), *flags])
    try:
        with httpx2.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as client:
            for _ in range(1200):
                assert process.poll() is None, "The server ended before it was ready."
                with suppress(httpx2.TransportError):
                    if client.get("/health").is_success:
                        break
                time.sleep(0.1)
            yield client
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def server():
    with serving(pack("qwen2-vl").model, "--api-key", KEY, "--max-model-len", "8192") as client:
        yield client


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)


@pytest.fixture
def locked(browser, server):
    """The page as it asks for the key. Afterwards, no script may have failed or reached for another origin."""
    origin, urls, faults = str(server.base_url).rstrip("/"), [], []
    page = browser.new_page(color_scheme="light")
    page.on("request", lambda request: urls.append(request.url))
    page.on("pageerror", faults.append)
    page.on("console", lambda line: faults.append(line.text) if "Content Security Policy" in line.text else None)
    page.goto(origin)
    expect(page.get_by_label("API key")).to_be_focused()
    yield page
    page.close()
    assert faults == []
    assert [url for url in urls if not url.removeprefix("blob:").startswith(f"{origin}/")] == []


@pytest.fixture
def page(locked):
    enter(locked, KEY)
    locked.get_by_label("temperature").fill("0")
    locked.get_by_label("max_tokens").fill("6")
    locked.get_by_label("Message").focus()
    return locked


def enter(page, text):
    page.keyboard.insert_text(text)
    page.keyboard.press("Enter")


def post(server, path, content, **fields):
    body = {"messages": [{"role": "user", "content": content}], **fields}
    return server.post(path, json=body, headers={"Authorization": f"Bearer {KEY}"}).raise_for_status().json()


def about_picture(text, **options):
    url = f"data:image/png;base64,{base64.b64encode(PICTURE.read_bytes()).decode()}"
    return [{"type": "image_url", "image_url": {"url": url}, **options}, {"type": "text", "text": text}]


def answer_with(page, *events):
    body = "".join(f"data: {event if event == '[DONE]' else json.dumps(event)}\n\n" for event in events)
    page.route(CHAT, lambda route: route.fulfill(body=body, content_type="text/event-stream"))


def offer(page, how, name, media_type, content):
    page.evaluate(
        """([how, name, type, bytes]) => {
            const transfer = new DataTransfer();
            transfer.items.add(new File([new Uint8Array(bytes)], name, { type }));
            document.dispatchEvent(how === "drop"
                ? new DragEvent(how, { dataTransfer: transfer })
                : new ClipboardEvent(how, { clipboardData: transfer }));
        }""",
        [how, name, media_type, list(content)],
    )


def test_thoughts_stand_apart_and_go_back_with_their_answer(page):
    deltas = [{"reasoning": "Let me "}, {"reasoning": "see"}, {"content": "Yes"}]
    answer_with(page, *({"choices": [{"delta": delta}]} for delta in deltas), "[DONE]")
    enter(page, "Well?")
    expect(page.locator(".speed")).to_be_visible()
    expect(page.locator(".answer .text")).to_have_text("Yes")
    expect(page.get_by_text("Let me see")).to_be_hidden()
    page.get_by_text("Thoughts").click()
    expect(page.get_by_text("Let me see")).to_be_visible()
    page.get_by_label("Message").focus()
    with page.expect_request(CHAT) as sent:
        enter(page, "And?")
    assert sent.value.post_data_json["messages"][1] == {
        "role": "assistant",
        "content": "Yes",
        "reasoning": "Let me see",
    }


def test_only_static_files_need_no_key(server):
    for path in ("/", "/static/main.js"):
        assert "default-src 'none'" in server.get(path).raise_for_status().headers["Content-Security-Policy"]
    assert server.get("/info").status_code == 401
    assert server.get("/static/absent.js").status_code == 404
    assert server.get("/static/..%2Fpage.py").status_code in (401, 404)


def test_the_key_is_asked_for_until_it_is_right_and_then_remembered(locked):
    enter(locked, "wrong")
    expect(locked.get_by_text("The server refused that key.")).to_be_visible()
    enter(locked, KEY)
    expect(locked.locator("#memory")).to_contain_text("a chat may have 8,192")
    locked.reload()
    expect(locked.locator("#memory")).to_contain_text("KV cache")


def test_a_chat_by_keyboard_gives_the_answer_of_the_api(page, server):
    page.keyboard.press("Tab")
    with page.expect_file_chooser() as chooser:
        expect(page.get_by_role("button", name="Attach")).to_be_focused()
        page.keyboard.press("Enter")
    chooser.value.set_files(PICTURE)
    bare = post(server, "/tokenize", "?")["count"]
    for options in ({}, {"max_pixels": 6000}):
        for name, value in options.items():
            page.get_by_label("image options").get_by_label(name).focus()
            enter(page, str(value))
        cost = post(server, "/tokenize", about_picture("?", **options))["count"] - bare
        expect(page.locator(".cost")).to_have_text(f"{cost:,} tokens")

    page.get_by_label("Message").focus()
    enter(page, "What is it?")
    reply = post(server, "/v1/chat/completions", about_picture("What is it?", **options), temperature=0, max_tokens=6)
    expect(page.locator(".speed")).to_contain_text(f"{reply['usage']['prompt_tokens']} tokens in, 6 out")
    text = page.locator(".answer .text").text_content()
    assert text == reply["choices"][0]["message"]["content"].lstrip()

    with page.expect_request(CHAT) as sent:
        enter(page, "And then?")
    assert [message["content"] for message in sent.value.post_data_json["messages"][1:]] == [text, "And then?"]


def test_stopping_keeps_what_was_written(page):
    def endless(route):
        route.continue_(post_data=route.request.post_data_json | {"ignore_eos": True, "max_tokens": 8000})

    slow = {"offline": False, "latency": 0, "downloadThroughput": 10_000, "uploadThroughput": -1}
    devtools = page.context.new_cdp_session(page)
    devtools.send("Network.enable")
    devtools.send("Network.emulateNetworkConditions", slow)  # a tiny model would finish before anyone could stop it
    page.route(CHAT, endless)
    enter(page, "Go on")
    expect(page.locator(".answer .text")).not_to_be_empty()
    page.get_by_role("button", name="Stop").press("Enter")
    expect(page.locator(".speed")).to_contain_text("Stopped")
    expect(page.locator(".answer .text")).not_to_be_empty()
    expect(page.get_by_label("Message")).to_be_focused()


def test_a_dropped_video_is_counted_and_answered(page, tmp_path):
    with av.open(tmp_path / "clip.mp4", "w") as container:
        stream = container.add_stream("libx264", rate=2, width=64, height=64)
        for _ in range(4):
            container.mux(stream.encode(av.VideoFrame(64, 64)))
        container.mux(stream.encode())
    offer(page, "drop", "clip.mp4", "video/mp4", (tmp_path / "clip.mp4").read_bytes())
    expect(page.locator(".cost")).to_have_text(re.compile(r"\d+ tokens"))
    enter(page, "What happens?")
    expect(page.locator(".speed")).to_contain_text("6 out")


def test_a_failed_send_loses_nothing(page):
    offer(page, "drop", "broken.mp4", "video/mp4", b"not a video")
    expect(page.locator("#attachments .error")).to_contain_text("video 0")
    enter(page, "My long question")
    expect(page.locator("#problem")).to_contain_text("video 0")
    expect(page.get_by_label("Message")).to_have_value("My long question")
    expect(page.locator(".turn")).to_have_count(0)
    page.get_by_label("Remove broken.mp4").press("Enter")
    page.keyboard.press("Enter")
    expect(page.locator(".speed")).to_contain_text("6 out")


def test_a_file_that_the_model_does_not_take_is_named(page):
    offer(page, "paste", "voice.wav", "audio/wav", b"RIFF")
    expect(page.locator("#problem")).to_have_text("Not attached: voice.wav. This model takes images or video.")


def test_a_model_that_neither_hears_nor_speaks_has_no_controls_for_that(page):
    offer(page, "drop", "clip.mp4", "video/mp4", b"not a video")
    expect(page.get_by_label("Remove clip.mp4")).to_be_visible()
    expect(page.get_by_role("button", name="Camera")).to_be_visible()
    expect(page.get_by_role("button", name="Microphone")).to_have_count(0)
    expect(page.get_by_role("switch")).to_have_count(0)


@pytest.mark.parametrize("ending", ["error", "broken"])
def test_nothing_becomes_html(page, ending):
    markup = '<img src="absent.png"><script>document.title = "ran"</script><b>bold</b> &amp;'
    error = [{"error": {"message": f"Error {markup}"}}] if ending == "error" else []
    answer_with(page, {"choices": [{"delta": {"content": markup}}], "warnings": [f"Warning {markup}"]}, *error)
    enter(page, markup)
    expect(page.locator(".answer .error")).to_contain_text(markup if error else "The connection broke")
    expect(page.locator(".answer .warning")).to_have_text(f"Warning {markup}")
    expect(page.locator(".text")).to_have_text([markup, markup])
    expect(page.locator("#transcript :is(img, script, b)")).to_have_count(0)


def test_a_phone_shows_everything_within_its_width(page):
    page.set_viewport_size({"width": 340, "height": 640})
    offer(page, "paste", "long-name-" * 20 + ".png", "image/png", (ROOT / "media" / "tiny.png").read_bytes())
    expect(page.locator(".cost")).to_have_text(re.compile(r"\d+ tokens"))
    expect(page.get_by_role("button", name="Send")).to_be_in_viewport(ratio=1)
    answer_with(page, {"choices": [{"delta": {"content": "w" * 300}}]}, "[DONE]")
    page.get_by_role("button", name="Send").click()
    expect(page.locator(".speed")).to_be_in_viewport()
    overflows = "[...document.querySelectorAll('html, #scroller, aside')].some(e => e.scrollWidth > e.clientWidth)"
    assert not page.evaluate(overflows)
    page.get_by_role("button", name="Settings").click()
    expect(page.get_by_label("temperature")).to_be_in_viewport(ratio=1)
    assert not page.evaluate(overflows)


def test_the_theme_follows_the_system_unless_one_is_chosen(page):
    def brightness():
        return int(re.search(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0])

    assert brightness() > 200
    page.emulate_media(color_scheme="dark")
    assert brightness() < 50
    page.get_by_label("Theme").select_option("light")
    assert brightness() > 200
