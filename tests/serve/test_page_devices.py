"""The page's camera, microphone and playback, with Chromium's fake devices."""

import base64
import io
import json
import re

import av
import numpy as np
import PIL.Image
import pytest
from playwright.sync_api import expect, sync_playwright

from conformance import ROOT, build
from serve.test_page import CHAT, CHROMIUM, OFFLINE, PICTURE, answer_with, ask_by_hand, enter, serving

# Notes every track that the page opens and every piece of sound that it starts or stops.
WATCH = """
window.tracks = [];
window.played = [];
const open = navigator.mediaDevices.getUserMedia.bind(navigator.mediaDevices);
navigator.mediaDevices.getUserMedia = async (wanted) => {
    const stream = await open(wanted);
    tracks.push(...stream.getTracks());
    await window.permissionPrompt;
    return stream;
};
const { start, stop } = AudioBufferSourceNode.prototype;
AudioBufferSourceNode.prototype.start = function (at) {
    played.push(Object.assign(this, { at }));
    start.call(this, at);
};
AudioBufferSourceNode.prototype.stop = function () { this.isStopped = true; stop.call(this); };
"""
PLAYED = "played.flatMap(piece => [...piece.buffer.getChannelData(0)])"
COUNTED = re.compile(r"\d+ tokens")


@pytest.fixture(scope="module")
def origin(tmp_path_factory):
    model = build(ROOT / "minicpm-o-2.6-speech", tmp_path_factory.mktemp("model"))
    with serving(model, "--max-model-len", "4096") as client:
        yield str(client.base_url)


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        flags = [*OFFLINE, "--use-fake-device-for-media-stream", "--deny-permission-prompts"]
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=flags)


@pytest.fixture
def page(browser, origin):
    page, faults = browser.new_page(permissions=["camera", "microphone"]), []
    page.on("pageerror", faults.append)
    page.on("console", lambda line: faults.append(line.text) if "Content Security Policy" in line.text else None)
    page.add_init_script(WATCH)
    page.goto(origin)
    page.get_by_label("max_tokens").fill("6")
    page.set_viewport_size({"width": 340, "height": 640})
    page.get_by_label("Message").focus()
    yield page
    page.close()
    assert faults == []


def press(page, name):
    button = page.get_by_role("button", name=name)
    expect(button).to_be_in_viewport(ratio=1)
    button.press("Enter")


def finish_recording(page):
    expect(page.get_by_role("timer")).to_have_text(re.compile("Recording 0:(?!00)"))
    expect(page.get_by_role("button", name="Finish and attach")).to_be_focused()
    page.keyboard.press("Enter")


def tracks(page):
    return page.evaluate("tracks.map(track => `${track.kind} ${track.readyState}`)")


def sent_part(page):
    """Sends what is attached, sees it answered, and gives its part and its file."""
    expect(page.locator(".cost")).to_have_text(COUNTED)
    with page.expect_request(CHAT) as sent:
        enter(page, "What is it?")
    expect(page.locator(".speed")).to_contain_text("tokens in")
    part = sent.value.post_data_json["messages"][0]["content"][0]
    return part, io.BytesIO(base64.b64decode(part[part["type"]]["url"].partition(",")[2]))


def spoken(samples, transcript=""):
    data = base64.b64encode(np.asarray(samples, "<i2").tobytes()).decode()
    return {"choices": [{"delta": {"audio": {"data": data, "transcript": transcript}}}]}


def test_a_photo_is_what_the_camera_saw(page):
    press(page, "Camera")
    press(page, "Take photo")
    photo = np.asarray(PIL.Image.open(sent_part(page)[1]))
    assert photo.shape == (480, 640, 3)
    assert photo.mean(axis=(0, 1)).argmax() == 1  # the fake camera's picture is green
    assert tracks(page) == ["video ended"]


def test_a_recording_is_attached(page):
    press(page, "Microphone")
    finish_recording(page)
    page.get_by_label("Play recording-1").evaluate("player => player.play()")
    expect(page.locator(".cost")).to_have_text(re.compile(r"^[1-9]\d* tokens"))
    part, file = sent_part(page)
    assert part["type"] == "audio_url"
    with av.open(file) as container:
        assert sum(frame.samples / frame.rate for frame in container.decode(audio=0)) > 0.2
    assert tracks(page) == ["audio ended"]


def test_a_clip_has_sound_that_can_be_left_out(page):
    press(page, "Camera")
    press(page, "Record clip")
    finish_recording(page)
    cost, switch = page.locator(".cost"), page.get_by_role("switch", name="Use the sound")
    expect(cost).to_have_text(COUNTED)
    with_sound = cost.text_content()
    switch.press("Space")
    expect(cost).to_have_text(COUNTED)
    assert cost.text_content() != with_sound
    switch.press("Space")
    page.get_by_label("Message").focus()
    part, file = sent_part(page)
    assert part["use_audio"] is True
    with av.open(file) as container:
        assert sorted(stream.type for stream in container.streams) == ["audio", "video"]
    assert tracks(page) == ["video ended", "audio ended"]


@pytest.mark.parametrize("is_still_asking", [False, True])
def test_cancelling_releases_the_device_and_attaches_nothing(page, is_still_asking):
    page.evaluate("() => { window.permissionPrompt = new Promise(resolve => window.allow = resolve) }")
    press(page, "Microphone")
    page.evaluate("async () => { while (!tracks.length) await new Promise(go => setTimeout(go, 10)) }")
    if not is_still_asking:
        page.evaluate("allow()")
        expect(page.get_by_role("timer")).to_contain_text("Recording")
    page.keyboard.press("Escape")
    expect(page.get_by_role("button", name="Microphone")).to_be_focused()
    page.evaluate("async () => { await new Promise(requestAnimationFrame); allow() }")
    assert tracks(page) == ["audio ended"]
    expect(page.locator("#attachments li")).to_have_count(0)


def test_a_device_that_cannot_be_had_is_explained(page):
    page.context.clear_permissions()
    press(page, "Camera")
    expect(page.locator("#problem")).to_contain_text("Permission to use the camera was refused")
    page.evaluate("Object.defineProperty(window, 'isSecureContext', { value: false }).isSecureContext")
    press(page, "Microphone")
    expect(page.locator("#problem")).to_contain_text("microphone only over HTTPS or on localhost")


def test_speech_plays_without_gaps_until_stopped_and_can_be_replayed(page):
    answer_with(page, spoken(np.zeros(24_000 * 30), "Hello"), spoken([-32768, 1, 16384], " there"), "[DONE]")
    page.get_by_role("switch", name="Speak answers").press("Space")
    page.get_by_label("Message").focus()
    enter(page, "Greet me")
    expect(page.get_by_role("button", name="Replay")).to_be_visible()
    expect(page.locator(".answer .text")).to_have_text("Hello there")
    assert page.evaluate("played[1].at - played[0].at") == pytest.approx(30)
    assert page.evaluate("[...played[1].buffer.getChannelData(0)]") == [-1, 2**-15, 0.5]
    press(page, "Stop")
    expect(page.get_by_role("button", name="Stop")).to_be_hidden()
    press(page, "Replay")
    expect(page.get_by_role("button", name="Stop")).to_be_visible()
    assert page.evaluate("played.map(piece => piece.isStopped ?? false)") == [True, True, False, False]

    ask_by_hand(page, "Again")
    page.evaluate("delta => say(delta)", spoken([1, 2, 3], "Hel")["choices"][0]["delta"])
    expect(page.locator(".answer .text").last).to_have_text("Hel")
    press(page, "Stop")
    press(page, "Replay the part that was spoken")


def test_the_page_plays_the_speech_that_the_server_sends(page):
    chunks = []

    def relay(route):
        response = route.fetch()
        chunks.extend(json.loads(line[5:]) for line in response.text().splitlines() if line.startswith("data: {"))
        route.fulfill(response=response)

    page.route(CHAT, relay)
    page.get_by_role("switch", name="Speak answers").check()
    page.get_by_label("Message").focus()
    enter(page, "Greet me")
    expect(page.get_by_role("button", name="Replay")).to_be_visible()
    pieces = [choice["delta"].get("audio") or {} for chunk in chunks for choice in chunk["choices"]]
    sent = np.frombuffer(b"".join(base64.b64decode(piece.get("data", "")) for piece in pieces), "<i2")
    assert sent.any()
    np.testing.assert_array_equal(json.loads(page.evaluate(f"JSON.stringify({PLAYED})")), sent / 32768)
    expect(page.locator(".answer .text")).to_have_text("".join(piece.get("transcript", "") for piece in pieces))


def test_a_clip_changes_what_a_photo_costs_and_the_count_holds_for_a_spoken_answer(page):
    page.locator("#files").set_input_files(PICTURE)
    photo = page.locator(".cost").first
    expect(photo).to_have_text(COUNTED)
    alone = photo.text_content()
    press(page, "Camera")
    page.get_by_role("button", name="Record clip").dblclick(delay=80)
    finish_recording(page)
    expect(page.locator(".cost")).to_have_text([COUNTED, COUNTED])
    expect(photo).not_to_have_text(alone)
    page.get_by_role("switch", name="Speak answers").check()
    page.get_by_label("Message").fill("What is it?")
    expect(page.locator("#total")).to_have_attribute("aria-busy", "false")
    count, cost = page.locator("#total").text_content().split()[0], photo.text_content()
    press(page, "Send")
    expect(page.locator(".speed")).to_contain_text(f"{count} tokens in")
    expect(page.locator("figcaption").first).to_have_text(f"large.png · {cost}")
