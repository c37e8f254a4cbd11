"""200 clients at once, a tenth of them bad or leaving, against the offline API on the good ones' requests."""

import argparse
import asyncio
import base64
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.inputs import MODEL, Inputs
from omnizoo import LLM, SamplingParams

CLIENTS = 200
LEAST_RATIO = 0.9
BAD_BODIES = [
    b'{"messages": ',
    b"[" * 10_000,
    b'{"messages": [{"role": "user", "content": "Hi"}], "temperature": -1}',
    b'{"messages": [{"role": "user", "content": [{"image_url": "data:image/png;base64,AAAA"}]}]}',
    b'{"messages": [{"role": "user", "content": "' + b"word " * 200_000 + b'"}]}',
]


def conversations(seed: str, count: int) -> list[list[dict[str, Any]]]:
    """Short questions that begin differently, every 60th about a picture."""
    made = []
    with tempfile.TemporaryDirectory() as folder:
        inputs = Inputs(seed, Path(folder))
        for number in range(count):
            content: list[Any] = [f"{number} {seed}: name some things that are red."]
            if number % 60 == 0:
                data = base64.b64encode(Path(inputs.image(256)).read_bytes()).decode()
                content.insert(0, {"image_url": f"data:image/png;base64,{data}"})
            made.append([{"role": "user", "content": content}])
    return made


@contextmanager
def server(model: str, *flags: str) -> Iterator[tuple[int, int]]:
    """Its port and its process's id."""
    command = [sys.executable, "-m", "omnizoo", "serve", model, "--port", "0", "--speculative-config=false", *flags]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stderr=log) as process:
        try:
            while not (found := re.search(r"at http://127.0.0.1:(\d+)\n", text := Path(log.name).read_text())):
                if process.poll() is not None:
                    sys.exit(text)
                time.sleep(0.1)
            yield int(found[1]), process.pid
        finally:
            process.terminate()


async def exchange(port: int, body: bytes | None, leave: bool = False) -> bytes:
    """Bare HTTP/1.0, since a full client would take a share of the cores that are being measured."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    start = "GET /health" if body is None else "POST /v1/chat/completions"
    writer.write(f"{start} HTTP/1.0\r\nContent-Length: {len(body or b'')}\r\n\r\n".encode())
    try:
        for start_byte in range(0, len(body or b""), 1 << 20):
            writer.write((body or b"")[start_byte : start_byte + (1 << 20)])
            await writer.drain()
        return await (reader.readuntil(b"data: ") if leave else reader.read())
    finally:
        writer.close()


def streamed(messages: Any, sampling: dict[str, Any]) -> bytes:
    body = {"messages": messages, **sampling, "stream": True, "stream_options": {"include_usage": True}}
    return json.dumps(body).encode()


async def storm(port: int, good: list[Any], sampling: dict[str, Any]) -> tuple[float, int, int, float]:
    """Seconds, whole answers, refusals with 4xx, and the slowest `/health`."""
    num_each = (CLIENTS - len(good)) // 2
    leaving = [streamed(m, {**sampling, "max_tokens": 1000}) for m in conversations("leaving", num_each + 1)[1:]]
    bodies = [streamed(messages, sampling) for messages in good]
    started, slowest = time.perf_counter(), 0.0
    left = asyncio.gather(*(exchange(port, body, leave=True) for body in leaving))
    refusals = asyncio.gather(*(exchange(port, BAD_BODIES[n % len(BAD_BODIES)]) for n in range(num_each)))
    answers = asyncio.gather(*(exchange(port, body) for body in bodies))
    while not (await asyncio.wait([answers], timeout=0.25))[0]:
        asked = time.perf_counter()
        await exchange(port, None)
        slowest = max(slowest, time.perf_counter() - asked)
    seconds = time.perf_counter() - started
    await left
    usage = b'"completion_tokens": %d,' % sampling["max_tokens"]
    num_whole = sum(usage in answer and answer.endswith(b"data: [DONE]\n\n") for answer in answers.result())
    return seconds, num_whole, sum(reply.startswith(b"HTTP/1.1 4") for reply in await refusals), slowest


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--tokens", type=int, default=16, help="In each answer. Default: %(default)s.")
    arguments = parser.parse_args()
    options = {"do_image_splitting": False} if arguments.model == MODEL else {}
    sampling: dict[str, Any] = {"temperature": 0, "max_tokens": arguments.tokens, "ignore_eos": True}
    sampling["repetition_penalty"] = 1.0
    good, (warm_up,) = conversations("good", CLIENTS * 9 // 10), conversations("warm-up", 1)

    with server(arguments.model, "--mm-processor-kwargs", json.dumps(options)) as (port, _):
        asyncio.run(exchange(port, streamed(warm_up, sampling)))
        served, num_whole, num_refused, slowest = asyncio.run(storm(port, good, sampling))
    llm = LLM(arguments.model, mm_processor_kwargs=options, speculative_config=False)
    llm.chat(warm_up, SamplingParams(**sampling), use_tqdm=False)
    started = time.perf_counter()
    llm.chat(good, SamplingParams(**sampling), use_tqdm=False)
    offline = time.perf_counter() - started

    num_tokens, num_bad = len(good) * arguments.tokens, (CLIENTS - len(good)) // 2
    print(f"Good requests answered in full: {num_whole} of {len(good)}")
    print(f"Bad requests refused with 4xx: {num_refused} of {num_bad}")
    print(f"Slowest /health: {slowest * 1000:.0f} ms")
    print(f"Tokens/s: {num_tokens / served:.1f} served, {num_tokens / offline:.1f} offline")
    print(f"Served / offline: {offline / served:.2f} (goal: {LEAST_RATIO})")
    return int(num_whole < len(good) or num_refused < num_bad or offline / served < LEAST_RATIO)


if __name__ == "__main__":
    sys.exit(main())
