"""Bodies wait for memory unread, and the server says what it did. Each request is driven through the ASGI app."""

import asyncio
import json
import logging
import math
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
    """With room for two bodies of a MiB, and for parsing one."""
    served = ServedModels(EngineArgs(model=pack("qwen2-vl").model, request_memory_bytes=5 * MIB), ServerSettings())
    with served.front:
        yield served


def app_of(models, logs=False, **options):
    """Lines are written by a thread, so one test's could turn up in the next one's log."""
    settings = ServerSettings(enable_log_requests=logs, **options)
    return build_app(models, settings, MediaGuard(settings, None))


class Client:
    """It uploads only once `may_send` is set, and never leaves. With `chunk_bytes` it gives no length."""

    def __init__(self, app, padding=0, may_send=True, path="/v1/completions", chunk_bytes=None, data=None, **fields):
        self.data = data or json.dumps({"prompt": "A secret", "max_tokens": 2, **fields}).encode() + b" " * padding
        self.chunk_bytes = chunk_bytes or len(self.data)
        self.was_read, self.may_send, self.has_heard = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self.status, self.headers, self.parts = None, {}, []
        if may_send:
            self.may_send.set()
        headers = [(b"authorization", b"Bearer secret")]
        headers += [] if chunk_bytes else [(b"content-length", b"%d" % len(self.data))]
        scope = {"type": "http", "method": "POST", "path": path, "query_string": b"", "headers": headers}
        self.task = asyncio.ensure_future(app(scope, self.receive, self.send))

    async def receive(self):
        if not self.data:
            await asyncio.Event().wait()
        self.was_read.set()
        await self.may_send.wait()
        await asyncio.sleep(0)  # uploads overlap
        chunk, self.data = self.data[: self.chunk_bytes], self.data[self.chunk_bytes :]
        return {"type": "http.request", "body": chunk, "more_body": bool(self.data)}

    async def send(self, message):
        if "status" in message:
            self.status, self.headers = message["status"], dict(message["headers"])
        else:
            self.parts.append(message["body"])
            self.has_heard.set()

    async def done(self):
        await asyncio.wait_for(self.task, 60)
        return self


async def stalled(app, padding=MIB):
    await (client := Client(app, padding, may_send=False)).was_read.wait()
    return client


async def statuses(*clients):
    for client in clients:
        client.may_send.set()
    return [(await client.done()).status for client in clients]


def test_a_slow_upload_holds_only_its_length_and_a_body_without_room_waits_unread(models):
    async def main(app):
        first = await stalled(app)
        assert await statuses(Client(app, MIB)) == [200]
        second, third = await stalled(app), Client(app, MIB)
        assert await statuses(Client(app), Client(app, 100_000)) == [200, 200]
        assert not third.was_read.is_set()
        assert await statuses(first, second, third) == [200] * 3

    asyncio.run(main(app_of(models)))


def test_a_body_that_waits_too_long_gets_429_and_one_that_never_fits_413(models):
    async def main(app, impatient):
        slow = await stalled(app), await stalled(app)
        late = await Client(impatient, MIB).done()
        assert (late.status, late.headers[b"retry-after"], late.was_read.is_set()) == (429, b"1", False)
        assert await statuses(Client(impatient, MIB, chunk_bytes=MIB // 4)) == [429]
        huge = await Client(app, 2 * MIB).done()
        assert (huge.status, huge.was_read.is_set()) == (413, False) and b"--request-memory-bytes" in huge.parts[0]
        assert await statuses(*slow, Client(app, MIB)) == [200] * 3

    asyncio.run(main(app_of(models), app_of(models, max_body_seconds=0.2)))


def test_uploads_without_a_length_are_answered_in_turn(models):
    async def main(app):
        return await statuses(*(Client(app, MIB, chunk_bytes=4096) for _ in range(8)))

    assert asyncio.run(main(app_of(models, max_body_seconds=20))) == [200] * 8


def test_an_upload_that_falls_silent_is_given_up_early(models, monkeypatch):
    async def main():
        return await Client(app_of(models, max_body_seconds=0.4), MIB, may_send=False).done()

    monkeypatch.setattr("omnizoo.serve.bodies._LEAST_SILENCE_SECONDS", 0)
    client = asyncio.run(main())
    assert client.status == 408 and b"sent nothing for 0.05 s" in client.parts[0]


@pytest.mark.parametrize(
    ("fields", "encoding", "status"),
    [
        (r'"user": "\ud800"', "utf-8", 200),
        (r'"user": "\udc00 é"', "utf-8", 200),
        (r'"user": "\ud800\u0041", "\ud800\n": 1', "utf-8-sig", 200),
        ('"user": "\ud800"', "utf-8", 200),
        ('"user": "é"', "utf-16", 200),
        (r'"prompt": "\ud800"', "utf-8", 400),
    ],
    ids=range(6),
)
def test_a_body_s_size_does_not_decide_what_is_json(models, fields, encoding, status):
    async def main(padding):
        data = f'{{"prompt": "A", {fields}}}{" " * padding}'.encode(encoding, "surrogatepass")
        client = await Client(app_of(models), path="/tokenize", data=data).done()
        return client.status, client.parts

    small = asyncio.run(main(0))
    assert small == asyncio.run(main(70_000)) and small[0] == status


def test_an_adapter_without_room_beside_one_in_use_gets_429():
    qwen = pack("qwen2-vl")
    listed = (qwen.json(f"adapters/{name}/tensors.json")["tensors"].values() for name in qwen.adapters)
    room = max(4 * sum(math.prod(tensor["shape"]) for tensor in tensors) for tensors in listed)
    settings = ServerSettings(lora_modules=[f"{name}={qwen.model}/adapters/{name}" for name in qwen.adapters])
    models = ServedModels(EngineArgs(model=qwen.model, lora_memory_bytes=room, language_model_only=True), settings)
    first, second, *_ = qwen.adapters

    async def main(app):
        in_use = models.front.variant(models.adapter(first))
        refused = await Client(app, model=second).done()
        assert (refused.status, refused.headers[b"retry-after"]) == (429, b"1")
        assert await statuses(Client(app, model=first)) == [200]
        del in_use
        assert await statuses(Client(app, model=second)) == [200]

    with models.front:
        asyncio.run(main(app_of(models)))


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
            await Client(app_of(models, logs=True, **{flag: True}), path="/tokenize").done()
        await Client(app := app_of(models, logs=True), ignore_eos=True).done()
        await Client(app, path="/secret").done()

    with caplog.at_level(logging.INFO, logger.name):
        asyncio.run(main())
        deadline = time.monotonic() + 60
        while "(another path)" not in caplog.text and time.monotonic() < deadline:
            time.sleep(0.01)
    answered, refused = (line for line in caplog.messages if line.startswith("POST"))
    assert answered.startswith("POST /v1/completions 200 seconds=") and answered.endswith("completion_tokens=2")
    assert refused.startswith("POST (another path) 404") and "secret" not in caplog.text
