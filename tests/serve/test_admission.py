"""Bodies wait for memory unread, and the server says what it did. Each request is driven through the ASGI app."""

import asyncio
import json
import logging
import time

import pytest

from conformance import pack
from omnizoo import EngineArgs
from omnizoo.log import logger
from omnizoo.serve.app import build_app
from omnizoo.serve.media import MediaGuard
from omnizoo.serve.models import ServedModels
from omnizoo.serve.settings import ServerSettings

MIB = 1 << 20


@pytest.fixture(scope="module")
def models():
    served = ServedModels(EngineArgs(model=pack("qwen2-vl").model, request_memory_bytes=4 * MIB), ServerSettings())
    with served.front:
        yield served


def app_of(models, **options):
    settings = ServerSettings(**options)
    return build_app(models, settings, MediaGuard(settings, None))


class Client:
    """It uploads only once `may_send` is set, and never leaves."""

    def __init__(self, app, padding=0, may_send=True, path="/v1/completions", **fields):
        self.data = json.dumps({"prompt": "A secret", "max_tokens": 2, **fields}).encode() + b" " * padding
        self.was_read, self.may_send, self.has_heard = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self.status, self.headers, self.parts = None, {}, []
        if may_send:
            self.may_send.set()
        headers = [(b"content-length", b"%d" % len(self.data)), (b"authorization", b"Bearer secret")]
        scope = {"type": "http", "method": "POST", "path": path, "query_string": b"", "headers": headers}
        self.task = asyncio.ensure_future(app(scope, self.receive, self.send))

    async def receive(self):
        if self.was_read.is_set():
            await asyncio.Event().wait()
        self.was_read.set()
        await self.may_send.wait()
        return {"type": "http.request", "body": self.data}

    async def send(self, message):
        if "status" in message:
            self.status, self.headers = message["status"], dict(message["headers"])
        else:
            self.parts.append(message["body"])
            self.has_heard.set()

    async def done(self):
        await asyncio.wait_for(self.task, 60)
        return self


def test_a_large_body_waits_unread_while_small_ones_pass(models):
    async def main(app):
        first = Client(app, MIB, may_send=False)
        await first.was_read.wait()
        second = Client(app, MIB)
        assert (await Client(app).done()).status == (await Client(app, 100_000).done()).status == 200
        assert not second.was_read.is_set()
        first.may_send.set()
        assert (await first.done()).status == (await second.done()).status == 200

    asyncio.run(main(app_of(models)))


def test_a_body_that_waits_too_long_gets_429_and_one_that_never_fits_413(models):
    async def main():
        first = Client(app_of(models), MIB, may_send=False)
        await first.was_read.wait()
        late = await Client(app_of(models, max_body_seconds=0.05), MIB).done()
        assert (late.status, late.headers[b"retry-after"], late.was_read.is_set()) == (429, b"1", False)
        huge = await Client(app_of(models), 2 * MIB).done()
        assert (huge.status, huge.was_read.is_set()) == (413, False) and b"--request-memory-bytes" in huge.parts[0]
        first.may_send.set()
        assert (await first.done()).status == (await Client(app_of(models), MIB).done()).status == 200

    asyncio.run(main())


def test_a_large_reply_is_sent_in_parts_that_make_one_document(models):
    async def main():
        return await Client(app_of(models), n=16, logprobs=20, max_tokens=40, ignore_eos=True).done()

    client = asyncio.run(main())
    body = b"".join(client.parts)
    assert len(client.parts) > 1 and len(body) == int(client.headers[b"content-length"])
    assert [len(choice["logprobs"]["tokens"]) for choice in json.loads(body)["choices"]] == [40] * 16


def test_a_stream_that_shutdown_cuts_ends_with_an_error_event(models):
    async def main():
        client = Client(app_of(models), stream=True, max_tokens=4000, ignore_eos=True)
        await client.has_heard.wait()
        client.task.cancel()  # as uvicorn does
        return await client.done()

    *_, error, end = b"".join(asyncio.run(main()).parts).strip().split(b"\n\n")
    assert "--shutdown-timeout" in json.loads(error.removeprefix(b"data: "))["error"]["message"]
    assert end == b"data: [DONE]"


def test_each_request_gets_a_line_without_its_content(models, caplog):
    async def main():
        for flag in ("disable_log_requests", "disable_uvicorn_access_log"):
            await Client(app_of(models, **{flag: True}), path="/tokenize").done()
        await Client(app := app_of(models), ignore_eos=True).done()
        await Client(app, path="/secret").done()

    with caplog.at_level(logging.INFO, logger.name):
        asyncio.run(main())
        deadline = time.monotonic() + 60
        while "(another path)" not in caplog.text and time.monotonic() < deadline:
            time.sleep(0.01)
    answered, refused = (line for line in caplog.messages if line.startswith("POST"))
    assert answered.startswith("POST /v1/completions 200 seconds=") and answered.endswith("completion_tokens=2")
    assert refused.startswith("POST (another path) 404") and "secret" not in caplog.text
