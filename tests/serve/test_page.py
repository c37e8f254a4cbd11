"""The web page, in headless Chromium, against a real server on loopback."""

import base64
import io
import json
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import av
import httpx2
import PIL.Image
import pytest
from playwright.sync_api import expect, sync_playwright

from conformance import ROOT, pack

KEY = "open-sesame"
CHAT = "**/v1/chat/completions"
PICTURE = ROOT / "media" / "large.png"
TINY = (ROOT / "media" / "tiny.png").read_bytes()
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
            client.process = process
            yield client
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def server():
    with serving(
        pack("qwen2-vl").model, "--api-key", KEY, "--max-model-len", "8192", "--disable-log-requests"
    ) as client:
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
    # A request made at once may still pass the new route by. The server itself refuses a GET.
    assert any(page.evaluate("fetch('v1/chat/completions').then((reply) => reply.ok)") for _ in range(100))


def offer(page, how, name, media_type, content, text=""):
    page.evaluate(
        """([how, name, type, bytes, text]) => {
            const transfer = new DataTransfer();
            transfer.items.add(new File([new Uint8Array(bytes)], name, { type }));
            transfer.setData("text/plain", text);
            document.dispatchEvent(how === "drop"
                ? new DragEvent(how, { dataTransfer: transfer })
                : new ClipboardEvent(how, { clipboardData: transfer }));
        }""",
        [how, name, media_type, list(content), text],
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
    for options in ({}, {"max_pixels": 6000}):
        for name, value in options.items():
            page.get_by_label("image options").get_by_label(name).select_text()
            enter(page, str(value))
        cost = post(server, "/tokenize", about_picture("?", **options))["items"][0]["tokens"]
        expect(page.locator(".cost")).to_have_text(f"{cost:,} tokens")

    page.get_by_label("Message").focus()
    enter(page, "What is it?")
    reply = post(server, "/v1/chat/completions", about_picture("What is it?", **options), temperature=0, max_tokens=6)
    expect(page.locator(".speed")).to_contain_text(f"{reply['usage']['prompt_tokens']} tokens in, 6 out")
    text = reply["choices"][0]["message"]["content"].lstrip()
    expect(page.locator(".answer .text")).to_have_text(text)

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
    expect(page.locator("#attachments .error")).to_contain_text("broken.mp4: ")
    enter(page, "My long question")
    expect(page.locator("#problem")).to_contain_text("broken.mp4: ")
    expect(page.get_by_label("Message")).to_have_value("My long question")
    expect(page.locator(".turn")).to_have_count(0)
    page.get_by_label("Remove broken.mp4").press("Enter")
    page.keyboard.press("Enter")
    expect(page.locator(".speed")).to_contain_text("6 out")


def test_a_file_that_the_model_does_not_take_is_named(page):
    offer(page, "paste", "voice.wav", "audio/wav", b"RIFF")
    expect(page.locator("#problem")).to_have_text("Not attached: voice.wav. This model takes images, PDFs or video.")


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
    offer(page, "paste", "long-name-" * 20 + ".png", "image/png", TINY)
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


# The test writes the answer itself, with `say` and `end`.
BY_HAND = """() => {
    const usual = fetch;
    window.fetch = async (path, options) => {
        if (!path.endsWith("chat/completions")) return usual(path, options);
        const start = (stream) => {
            const write = (data) => stream.enqueue(new TextEncoder().encode(`data: ${data}\\n\\n`));
            window.say = (delta, count) => write(JSON.stringify({
                choices: [{ delta }], usage: count && { prompt_tokens: 5, completion_tokens: count },
            }));
            window.end = () => write("[DONE]");
            options.signal.onabort = () => stream.error(new Error());
        };
        return new Response(new ReadableStream({ start }));
    };
}"""
KEPT = """() => new Promise((resolve) => {
    indexedDB.open("omnizoo").onsuccess = ({ target }) => {
        const reading = target.result.transaction(["pages", "files"]);
        const [pages, files] = [reading.objectStore("pages").getAll(), reading.objectStore("files").count()];
        reading.oncomplete = () => resolve([JSON.parse(pages.result[0]), files.result]);
    };
})"""
ANSWER = """# Bill

Some *slanted* and **bold** `code`.

3. three
7. seven

| Item | Price |
|---|--:|
| Pie | 7.25 |

![a cat](http://127.0.0.1:1/cat.png) [run](javascript:alert(1)) <img src="cat.png">"""


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def ask_by_hand(page, text):
    page.evaluate(BY_HAND)
    page.evaluate("delete window.say")
    page.get_by_label("Message").focus()
    enter(page, text)
    until(page, lambda: page.evaluate("'say' in window"))


def until(page, condition):
    for _ in range(600):
        if condition():
            return
        page.wait_for_timeout(50)
    raise AssertionError("It did not happen.")


def test_the_count_is_that_of_the_whole_request_and_names_each_file(server):
    pages, document = [PIL.Image.new("RGB", (60, 40))] * 3, io.BytesIO()
    pages[0].save(document, "PDF", save_all=True, append_images=pages[1:])
    url = f"data:application/pdf;base64,{base64.b64encode(document.getvalue()).decode()}"
    pdf = {"type": "image_url", "image_url": {"url": url}, "filename": "a.pdf", "uuid": "a"}
    content = [pdf, *about_picture("word " * 9000, filename="b.png", uuid="b")]
    whole, counted = post(server, "/tokenize", content), post(server, "/page/count", content)
    assert counted["count"] == whole["count"] > 9000
    *of_pdf, picture = whole["items"]
    assert counted["files"]["a.pdf"]["items"] == 3
    assert counted["files"]["a.pdf"]["tokens"] == sum(item["tokens"] for item in of_pdf)
    size = [picture["width"], picture["height"]]
    assert counted["files"]["b.png"] == {"tokens": picture["tokens"], "items": 1, "size": size}
    by_name = [{key: value for key, value in part.items() if key != "image_url"} for part in content]
    assert post(server, "/page/count", by_name) == counted

    broken = {"type": "image_url", "image_url": {"url": "data:;base64,AAAA"}, "filename": "c.png"}
    for part, cause in [(broken, "image 3 (c.png): "), (broken | {"filename": 1}, "filename must be a string")]:
        with pytest.raises(httpx2.HTTPStatusError) as refusal:
            post(server, "/page/count", [pdf, part])
        assert cause in refusal.value.response.json()["error"]["message"]


def test_markdown_becomes_a_tree_with_nothing_to_fetch_and_nothing_lost(server):
    def parsed(text):
        return server.post("/page/markdown", json={"text": text}, headers={"Authorization": f"Bearer {KEY}"})

    def written(node):
        if isinstance(node, str):
            return node
        details = "".join(f" {value}" for key, value in node.items() if key not in ("tag", "children", "line"))
        return f"{node['tag']}{details}[{''.join(map(written, node['children']))}]"

    assert [(block["line"], written(block)) for block in parsed(ANSWER).json()] == [
        (0, "h1[Bill]"),
        (2, "p[Some em[slanted] and strong[bold] code[code].]"),
        (4, "ol[li 3[three]li 7[seven]]"),
        (7, "table[thead[tr[th[Item]th right[Price]]]tbody[tr[td[Pie]td right[7.25]]]]"),
        (11, 'p[a cat (http://127.0.0.1:1/cat.png) [run](javascript:alert(1)) <img src="cat.png">]'),
    ]
    assert written(parsed("```Total: 5\nPaid\n```").json()[0]) == "pre[Total: 5\nPaid\n]"
    sparse = "|a" * 250 + "\n" + "|-" * 250 + "\na" * 250
    for text in (sparse, "| a |\n|---|\n| 1 | 2 |", ">" * 30 + " deep", "*" * 3000 + "a" + "*" * 3000):
        assert [*map(written, parsed(text).json())] == [f"pre[{text}]"]
    assert [parsed(text).status_code for text in ("", 1, "a" * 200_000)] == [200, 400, 413]
    assert [server.post(path, json={}).status_code for path in ("/page/count", "/page/markdown")] == [401, 401]


def test_markdown_grows_block_by_block_while_a_phone_follows(page):
    page.set_viewport_size({"width": 340, "height": 640})
    parsed, answer = [], page.locator(".answer .text")
    page.on("request", lambda request: request.url.endswith("markdown") and parsed.append(request.post_data_json))
    ask_by_hand(page, "The bill?")
    page.evaluate("content => say({ content })", "Line\n\n" * 40 + ANSWER[:-110])
    expect(answer.locator("h1")).to_be_in_viewport()
    page.set_viewport_size({"width": 340, "height": 380})  # as when the keyboard opens
    button(page, "Settings").dblclick()
    page.evaluate("content => say({ content })", ANSWER[-110:])
    expect(page.get_by_text("a cat (http")).to_be_in_viewport()
    expect(answer.locator("td")).to_have_text(["Pie", "7.25"])
    expect(answer.locator("> *")).to_have_count(45)
    expect(answer.locator("a, img")).to_have_count(0)
    assert "Line" not in parsed[-1]["text"]

    page.locator("#scroller").hover()
    page.mouse.wheel(0, -5000)
    expect(page.get_by_text("The bill?")).to_be_in_viewport()
    page.evaluate("say({ content: '\\n\\nMore' }), end()")
    expect(answer).to_contain_text("More")
    expect(page.get_by_text("The bill?")).to_be_in_viewport()


def test_the_count_follows_the_typing_and_a_reload_keeps_everything(page, server):
    counts, total, size = [], page.locator("#total"), page.get_by_label("image options").get_by_label("max_pixels")
    page.on("request", lambda request: request.url.endswith("count") and counts.append(request.post_data))
    size.fill("6000")
    page.locator("#files").set_input_files(PICTURE)
    expect(page.locator(".cost")).to_have_text(re.compile(r"\d+ tokens"))
    page.keyboard.type("What is it?")
    first = about_picture("What is it?", max_pixels=6000)
    expect(total).to_have_text(f"{post(server, '/tokenize', first)['count']} of 8,192 tokens")
    page.keyboard.press("Enter")
    expect(page.locator(".speed")).to_contain_text("6 out")
    assert sum("base64" in body for body in counts) == 1

    size.fill("20000")
    offer(page, "paste", "large.png", "image/png", TINY, text="And this?")
    until(page, lambda: page.evaluate(KEPT)[1] == 2)
    page.reload()
    expect(page.get_by_label("Message")).to_have_value("And this?")
    expect(size).to_have_value("20000")
    expect(page.get_by_label("Remove large-2.png")).to_be_visible()
    expect(page.locator("figcaption")).to_contain_text("large.png · max_pixels 6000")
    expect(total).to_contain_text("of 8,192")
    count = total.text_content().split()[0]
    with page.expect_request(CHAT) as sent:
        button(page, "Send").click()
    expect(page.locator(".speed").last).to_contain_text(f"{count} tokens in")
    earlier, _, last = sent.value.post_data_json["messages"]
    assert earlier["content"] == [first[0] | {"filename": "large.png"}, first[1]]
    assert last["content"][0]["max_pixels"] == 20000

    page.get_by_label("max_tokens").fill("3")
    with page.expect_request(CHAT) as again:
        button(page, "Retry").click()
    expect(page.locator(".speed")).to_contain_text(["6 out", "3 out"])
    assert again.value.post_data_json == sent.value.post_data_json | {"max_tokens": 3}
    page.route(CHAT, lambda route: route.fulfill(status=400, json={"error": {"message": "No."}}))
    button(page, "Retry").press("Enter")
    expect(page.locator("#problem")).to_have_text("No.")
    expect(page.locator(".speed")).to_contain_text(["6 out", "3 out"])
    button(page, "Edit").press("Enter")
    expect(page.get_by_label("Message")).to_have_value("And this?")
    page.get_by_label("Remove large-2.png").click()

    page.get_by_label("Message").fill("word " * 9000)
    expect(total).to_have_class("quiet over")
    expect(page.locator("#forecast")).to_contain_text("has room for 8,192")
    button(page, "New chat").click()
    until(page, lambda: page.evaluate(KEPT)[1] == 0)
    assert page.evaluate(KEPT)[0] == {
        "version": 1,
        "turns": [],
        "draft": {"text": "word " * 9000, "items": []},
        "options": {"answer.temperature": "0", "answer.max_tokens": "3", "image.max_pixels": "20000", "speak": False},
    }


def test_controls_do_what_was_meant(page):
    message, size = page.get_by_label("Message"), page.get_by_label("image options").get_by_label("max_pixels")
    usual = int(size.get_attribute("placeholder"))
    size.press("ArrowDown")
    expect(size).to_have_value(str(usual - 1))
    page.get_by_label("nframes").press("ArrowDown")
    expect(page.get_by_label("nframes")).to_have_value("")
    colours = page.locator("dt").evaluate_all("all => all.map(e => getComputedStyle(e, '::before').backgroundColor)")
    assert len(set(colours)) == len(colours) > 5
    offer(page, "paste", "a.png", "image/png", TINY, text="/home/a.png")
    page.get_by_label("Remove a.png").click()
    expect(message).to_have_value("")

    page.evaluate(BY_HAND)
    for is_stopped in (False, True):
        message.fill("Old")
        button(page, "Send").dblclick()
        expect(page.locator(".user")).to_have_text("Old")
        if is_stopped:
            page.keyboard.press("Escape")
            expect(message).to_have_value("Old")
        button(page, "New chat").click()
        expect(button(page, "Send")).to_be_visible()
        expect(message).to_have_value("")

    ask_by_hand(page, "Quick")
    page.evaluate("say({ content: 'A' }, 1), say({ content: 'B' }, 3), end()")
    expect(page.locator(".speed")).to_have_text(re.compile(r"3\sout · first\safter\s[\d.]+\ss$"))
    page.evaluate("() => { window.now = 0; performance.now = () => now }")
    ask_by_hand(page, "Spoken")
    for now, count in [(1000, 1), (3000, 21), (60_000, 21)]:
        page.evaluate("([at, count]) => { now = at; say({ content: 'a' }, count) }", [now, count])
    page.evaluate("end()")
    expect(page.locator(".speed").last).to_contain_text("first after 1.00 s · 10.0 tokens/s")

    ask_by_hand(page, "Left")
    page.evaluate("say({ content: 'Half an' })")
    until(page, lambda: page.evaluate(KEPT)[0]["turns"][-1]["answer"]["text"] == "Half an")
    page.reload()
    expect(page.locator(".answer").last).to_contain_text("Half anCut short when the page was left")


def test_errors_name_the_file_and_what_the_page_can_do(page):
    offer(page, "drop", "good.png", "image/png", TINY)
    offer(page, "drop", "cut.png", "image/png", PICTURE.read_bytes()[:2000])
    enter(page, "Well?")
    expect(page.locator("#problem")).to_have_text(re.compile(r"^cut\.png: .* Remove it to send the rest\.$"))
    expect(page.locator(".at-fault .file-name")).to_have_text("cut.png")
    page.get_by_label("Remove cut.png").click()
    expect(page.locator("#problem")).to_be_hidden()
    enter(page, "word " * 9000)
    expect(page.locator("#problem")).to_contain_text("make a file cheaper in Settings")
    limit = "image 0 (a (1).png): it has 9x9 pixels, and max_pixels in media_limits is 4. Crop it, or raise the limit."
    explained = "async text => (await import('./static/advice.js')).explain(text, [{ name: 'a (1).png' }]).text"
    assert page.evaluate(explained, limit) == (
        "a (1).png: it has 9x9 pixels, and the server's limit is 4. Attach a smaller or shorter file."
    )


def test_the_servers_present_words_are_reworded(page, server):
    """The page knows them by their wording, so each is provoked here."""

    def reworded(content="Hello", **fields):
        try:
            [said] = post(server, "/v1/chat/completions", content, **fields)["warnings"]
        except httpx2.HTTPStatusError as refusal:
            said = refusal.response.json()["error"]["message"]
        return page.evaluate("async text => (await import('./static/advice.js')).explain(text).text", said)

    assert reworded("word " * 9000).startswith("The chat takes ")
    assert reworded("word " * 400_000).startswith("This is far more than")
    looping = {"allowed_token_ids": [40], "repetition_detection": {"max_pattern_size": 1, "min_count": 3}}
    assert reworded(**looping).endswith("since it was looping. The rest may be missing.")
    page.route(CHAT, lambda route: route.continue_(post_data=route.request.post_data_json | looping))
    enter(page, "Hello")
    expect(page.locator(".speed")).to_contain_text("Ended in a loop")


def test_a_server_that_is_away_or_stalled_is_reported_until_it_is_back(locked, server):
    page, connection = locked, locked.locator("#connection")
    page.clock.install()
    page.reload()
    button(page, "Not now").click()
    button(page, "Enter the key").press("Enter")
    enter(page, KEY)
    expect(page.locator("#invitation")).to_contain_text("PDFs")
    expect(connection).to_be_hidden()

    def soon(condition):
        until(page, lambda: condition() or page.clock.fast_forward(2000))

    page.context.set_offline(True)
    page.get_by_label("max_tokens").fill("2")
    page.get_by_label("Message").focus()
    enter(page, "Hello")
    expect(connection).to_contain_text("cannot be reached")
    page.context.set_offline(False)
    soon(connection.is_hidden)
    expect(page.locator("#total")).to_contain_text("of 8,192")
    expect(page.locator(".error:visible")).to_have_count(0)

    server.process.send_signal(signal.SIGSTOP)
    try:
        page.keyboard.press("Enter")
        soon(page.get_by_text("has stopped answering").is_visible)
        soon(page.get_by_text("Nothing has come for").is_visible)
    finally:
        server.process.send_signal(signal.SIGCONT)
    expect(page.locator(".speed")).to_contain_text("2 out")
    soon(connection.is_hidden)


def test_a_store_that_is_full_shared_or_refused_is_said(locked, tmp_path):
    (tmp_path / "a.png").write_bytes(bytes(2 << 20))
    page, unkept, devtools = locked, locked.locator("#unkept"), locked.context.new_cdp_session(locked)
    devtools.send("Storage.overrideQuotaForOrigin", {"origin": page.url.rstrip("/"), "quotaSize": 1 << 20})
    enter(page, KEY)
    expect(page.locator("#memory")).to_be_visible()
    page.evaluate("new BroadcastChannel('omnizoo').postMessage(`/ ${document.querySelector('#model-name').title}`)")
    expect(unkept).to_contain_text("Another tab")
    page.get_by_label("Message").fill("a")
    expect(unkept).to_be_hidden()
    page.locator("#files").set_input_files(tmp_path / "a.png")
    expect(unkept).to_contain_text("storage is full")
    page.add_init_script("""for (const name of ["indexedDB", "localStorage"])
        Object.defineProperty(window, name, { get() { throw new DOMException("", "SecurityError") } })""")
    page.reload()
    expect(unkept).to_contain_text("does not let the page keep anything")
    answer_with(page, {"choices": [{"delta": {"content": "Yes"}}]}, "[DONE]")
    enter(page, "Well?")
    expect(page.locator(".answer .text")).to_have_text("Yes")
