"""Which media a request may name. Every name resolves, by an injected resolver, to a server started here."""

import asyncio
import gzip
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from starlette.testclient import TestClient

from conformance import pack
from omnizoo import EngineArgs, InputError
from omnizoo.prompt.messages import read_chat
from omnizoo.serve.app import build_app
from omnizoo.serve.download import is_public
from omnizoo.serve.holding import Holding
from omnizoo.serve.media import MediaGuard
from omnizoo.serve.models import ServedModels
from omnizoo.serve.settings import ServerSettings
from omnizoo.startup.budgets import RequestQuotas

LISTED = {"allowed_media_domains": ["Media.test"]}
SPELLINGS = [
    lambda source: {"type": "image_url", "image_url": {"url": source}},
    lambda source: {"audio_url": source},
    lambda source: {"type": "input_image", "image_url": source},
    lambda source: {"type": "image_pil", "image_pil": source},
    lambda source: {"type": "input_audio", "input_audio": source},
    lambda source: {"type": "image", "path": source},
    lambda source: {"type": "audio", "url": source, "uuid": "a"},
    lambda source: {"type": "video", "video": ["data:,a", source]},
    lambda source: {"type": "video_url", "video_url": {"url": source}, "use_audio": True},
]


class Host(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append((self.headers["Host"].partition(":")[0], self.path))
        kind, _, target = self.path[1:].partition("?")
        self.send_response({"to": 302, "loop": 302, "absent": 404}.get(kind, 200))
        self.send_header("Location", target or "/loop")
        self.send_header("Content-Encoding", "gzip" if kind == "packed" else "identity")
        self.end_headers()
        with suppress(OSError):
            self.wfile.write({"large": bytes(2000), "packed": gzip.compress(bytes(2000))}.get(kind, b"content"))
            for _ in range(100 if kind == "drip" else 0):
                self.wfile.write(b".")
                time.sleep(0.05)

    def log_message(self, *_):
        pass


@pytest.fixture
def host():
    with ThreadingHTTPServer(("127.0.0.1", 0), Host) as server:
        server.seen, server.url = [], f"http://media.test:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        yield server
        server.shutdown()


def vetted_part(guard, part):
    holding = Holding(RequestQuotas.of(1 << 30, True), 60)
    chat = asyncio.run(guard.vet(read_chat([{"role": "user", "content": [part]}]), holding))
    assert chat.media == chat.messages[0].parts
    return chat.media[0]


def vetted(source, spelling=SPELLINGS[0], folder=None, resolver=lambda _: ["127.0.0.1"], **settings):
    return vetted_part(MediaGuard(ServerSettings(**settings), folder, resolver), spelling(source)).payload


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_no_spelling_reaches_a_private_host_or_a_file(host, tmp_path, spelling):
    (file := tmp_path / "a.png").write_bytes(b"content")
    for source, cause in [(host.url, "private"), (str(file), "--allowed-local"), (file.as_uri(), "--allowed-local")]:
        with pytest.raises(InputError, match=rf"messages\[0\].content\[0\]: .*{cause}"):
            vetted(source, spelling)
    assert host.seen == []


def test_a_spare_key_does_not_become_the_source(tmp_path):
    assert vetted(str(tmp_path), lambda source: {"type": "image_url", "uuid": "a", "path": source}) is None


def test_a_vetted_video_keeps_its_sound():
    part = {"type": "video", "video": "data:,a", "use_audio": True}
    assert vetted_part(MediaGuard(ServerSettings(), None), part).use_audio


def test_a_listed_host_is_reached_at_the_address_that_was_vetted(host):
    asked = []
    assert (
        vetted(f"{host.url}/to?/a", resolver=lambda name: asked.append(name) or ["127.0.0.1"], **LISTED) == b"content"
    )
    assert asked == ["media.test"] * 2
    assert host.seen == [("media.test", "/to?/a"), ("media.test", "/a")]


def test_redirects_are_vetted(host, tmp_path, monkeypatch):
    inner = f"{host.url}/to?http://inner.test:{host.server_port}/a"
    with pytest.raises(InputError, match=r"inner\.test is not among"):
        vetted(inner, **LISTED)
    with pytest.raises(InputError, match="must be http"):
        vetted(f"{host.url}/to?{tmp_path.as_uri()}", **LISTED)
    verdicts = iter([True, False])  # the first hop plays a public host
    monkeypatch.setattr("omnizoo.serve.download.is_public", lambda _: next(verdicts))
    with pytest.raises(InputError, match=r"inner\.test has a private"):
        vetted(inner)
    assert [name for name, _ in host.seen] == ["media.test"] * 3


@pytest.mark.parametrize(
    ("path", "cause"), [("large", "fetch-bytes"), ("packed", "fetch-bytes"), ("loop", "redirects"), ("absent", "404")]
)
def test_downloads_have_limits(host, path, cause):
    with pytest.raises(InputError, match=cause):
        vetted(f"{host.url}/{path}", max_fetch_bytes=1000, **LISTED)


def test_a_slow_download_is_given_up(host):
    with pytest.raises(InputError, match="fetch-seconds"):
        vetted(f"{host.url}/drip", max_fetch_seconds=0.2, **LISTED)


def test_addresses_are_judged_by_what_they_wrap():
    private = ["10.0.0.1", "169.254.0.1", "100.64.0.1", "0.0.0.0", "224.0.0.1", "::1", "fe80::1", "fd00::1", "fec0::1"]
    assert not any(map(is_public, [*private, "::ffff:127.0.0.1", "64:ff9b::a00:1", "2002:a00:1::", "::127.0.0.1"]))
    assert all(map(is_public, ["11.0.0.1", "::ffff:11.0.0.1", "2a00::1"]))


def test_files_are_read_only_under_the_folder(tmp_path):
    (folder := tmp_path / "open").mkdir()
    (folder / "link").symlink_to(tmp_path / "secret")
    assert vetted((folder / "a b.png").as_uri(), folder=str(folder)) == folder.resolve() / "a b.png"
    for source in (f"{folder}/link", f"{folder}/../secret", f"{folder.as_uri()}/%2e%2e/secret", f"{folder}-not/a"):
        with pytest.raises(InputError, match="not under"):
            vetted(source, folder=str(folder))


def test_health_tells_that_the_engine_died(monkeypatch):
    settings = ServerSettings()
    models = ServedModels(EngineArgs(model=pack("qwen2-vl").model), settings)
    client = TestClient(build_app(models, settings, MediaGuard(settings, None)))
    assert client.get("/health").status_code == 200
    monkeypatch.setattr("omnizoo.engine.engine.Engine.step", lambda _: 1 / 0)
    assert client.post("/v1/completions", json={"prompt": "A"}).status_code in (500, 503)
    assert (client.get("/health").status_code, client.get("/metrics").status_code) == (503, 200)


def fetched(host, holding, *paths, **settings):
    guard = MediaGuard(ServerSettings(**LISTED, **settings), None, lambda _: ["127.0.0.1"])
    parts = [{"image_url": f"{host.url}/{path}"} for path in paths]
    return guard.vet(read_chat([{"role": "user", "content": parts}]), holding)


def test_chats_of_several_downloads_do_not_wait_for_each_other_for_ever(host):
    quotas = RequestQuotas.of(16_000, True)  # for three of the files

    async def status():
        with Holding(quotas, 60) as holding:
            try:
                chat = await fetched(host, holding, "large", "large", "large", max_fetch_seconds=600)
            except InputError as error:
                return error.status
            return 200 if [part.payload for part in chat.media] == [bytes(2000)] * 3 else None

    async def main():
        return await asyncio.wait_for(asyncio.gather(*(status() for _ in range(6))), 30)

    assert {200} <= set(asyncio.run(main())) <= {200, 429}
    assert quotas.kept.claim_now(quotas.kept.largest_claim)


def test_a_download_that_lost_time_waiting_for_memory_gets_429(host):
    quotas = RequestQuotas.of(16_000, True)
    other = quotas.kept.claim(quotas.kept.largest_claim)

    async def main(holding):
        fetching = asyncio.ensure_future(fetched(host, holding, "large", "drip", max_fetch_seconds=1))
        while not (holding.num_waits or fetching.done()):
            await asyncio.sleep(0.01)
        other.release()
        await fetching

    with Holding(quotas, 60) as holding, pytest.raises(InputError, match="Retry soon"):
        asyncio.run(main(holding))


def test_only_a_limit_that_was_given_refuses_downloads_beyond_the_plan(host):
    with Holding(RequestQuotas.of(8000, False), 60) as holding:
        assert len(asyncio.run(fetched(host, holding, "large", "large", "large")).media) == 3
    with Holding(RequestQuotas.of(8000, True), 60) as holding, pytest.raises(InputError, match="--request-memory"):
        asyncio.run(fetched(host, holding, "large", "large", "large"))
