"""Heavy clients against a server with little memory: python -m benchmarks.loads [LOAD ...].

For each load it prints the peak resident memory of the server and its workers, less that of an idle Python with torch,
and the longest that a small request and /health waited meanwhile. It fails if the peak exceeds --memory, or if a client
gets another status than it should. Linux only.
"""

import argparse
import asyncio
import base64
import io
import itertools
import json
import re
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image

from benchmarks.published_sizes import PACKS
from benchmarks.serving import exchange, server

MIB = 1 << 20
MEMORY = 1536 * MIB
SEES = (
    *(str(PACKS / "qwen2-vl" / "files"), "--limit-mm-per-prompt"),
    json.dumps({"image": {"width": 224, "height": 224}, "video": 0}),
)
HEARS = (str(PACKS / "qwen2-audio" / "files"),)
_numbers = itertools.count()
_hosted: dict[str, bytes] = {}


@dataclass(frozen=True)
class Load:
    bodies: Callable[[str], list[bytes]]
    """Given the address of the files' host."""
    model: tuple[str, ...] = SEES
    statuses: tuple[str, ...] = ("200",)
    leave_after: float | None = None
    clients: int | None = None
    """How many send at once, if not all."""


def chat(*parts: Any, **fields: Any) -> bytes:
    messages = [{"role": "user", "content": [*parts, "What is this? \N{THINKING FACE}"]}]
    return json.dumps({"messages": messages, "max_tokens": 1, **fields}, ensure_ascii=False).encode()


def part(kind: str, data: bytes) -> dict[str, str]:
    """Bytes after a file's end keep it out of the cache."""
    return {f"{kind}_url": "data:;base64," + base64.b64encode(data + b"%d" % next(_numbers)).decode()}


def picture(form: str, width: int, height: int, grain: int = 100, mode: str = "RGB", **options: Any) -> bytes:
    noise = np.random.default_rng(0).integers(256, size=(height // grain, width // grain, len(mode)), dtype=np.uint8)
    Image.fromarray(noise).resize((width, height), Image.Resampling.NEAREST).save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def pictures(count: int, *arguments: Any, **options: Any) -> Callable[[str], list[bytes]]:
    return lambda _: [chat(part("image", data)) for data in [picture(*arguments, **options)] * count]


def downloads(host: str) -> list[bytes]:
    data = picture("BMP", 4500, 4500)
    _hosted.update({f"/{number}": data[:-1] + bytes([number]) for number in range(12)})
    return [chat({"image_url": host + path}) for path in _hosted]


def document(pages: int) -> bytes:
    random = np.random.default_rng(0)
    first, *rest = (Image.fromarray(random.integers(256, size=(800, 600), dtype=np.uint8)) for _ in range(pages))
    first.save(file := io.BytesIO(), "PDF", save_all=True, append_images=rest)
    return file.getvalue()


def sound(seconds: int) -> bytes:
    """An MP3 of one second, over and over."""
    options = {"write_xing": "0", "id3v2_version": "0"}
    with av.open(file := io.BytesIO(), "w", "mp3", container_options=options) as container:
        track = container.add_stream("mp3", rate=44100, layout="mono", bit_rate=32000, options={"reservoir": "0"})
        frame = av.AudioFrame.from_ndarray(np.sin(np.arange(44100, dtype=np.float32) / 9)[None], "fltp", "mono")
        frame.sample_rate = 44100
        container.mux([*track.encode(frame), *track.encode(None)])
    return file.getvalue() * seconds


def turned() -> Image.Exif:
    exif = Image.Exif()
    exif[274] = 6
    return exif


LOADS = {
    "16 bodies of 58 MiB": Load(pictures(16, "BMP", 3900, 3900)),
    "12 downloads of 58 MiB": Load(downloads),
    "8 JPEGs of 48 megapixels": Load(pictures(8, "JPEG", 8000, 6000, exif=turned())),
    "4 PNGs of 64 megapixels": Load(pictures(4, "PNG", 8000, 8000)),
    "a PDF of 100 pages": Load(lambda _: [chat(part("image", document(100)))]),
    "32 answers with 20 logprobs": Load(
        lambda _: [chat(n=32, logprobs=True, top_logprobs=20, max_tokens=500, ignore_eos=True)]
    ),
    "100,000 empty messages": Load(
        lambda _: [chat(messages=[{"role": "user", "content": ""}] * 100_000)], statuses=("400",)
    ),
    "2,000 small WebP pictures": Load(pictures(2000, "WEBP", 200, 200), clients=32),
    "16 MP3s of 30 minutes, left": Load(
        lambda _: [chat(part("audio", data)) for data in [sound(1800)] * 16], HEARS, ("left",), leave_after=2
    ),
}


class Host(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.send_response(200)
        self.send_header("Content-Length", str(len(_hosted[self.path])))
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(_hosted[self.path])

    def log_message(self, *_: Any) -> None:
        pass


def figure(pid: int | str, key: str) -> int:
    with suppress(OSError, IndexError):
        return int(re.findall(rf"{key}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0])
    return 0


def resident_bytes(pid: int) -> int:
    family = [str(pid)]
    for task in Path(f"/proc/{pid}/task").iterdir():
        with suppress(OSError):
            family += (task / "children").read_text().split()
    return sum(figure(member, "VmRSS") for member in family) << 10


def idle_bytes() -> int:
    code = "import torch; print(open('/proc/self/status').read())"
    return int(re.findall(r"VmRSS:\s*(\d+)", subprocess.check_output([sys.executable, "-c", code], text=True))[0]) << 10


async def status_of(port: int, body: bytes | None, patience: float | None = None) -> str:
    try:
        return (await asyncio.wait_for(exchange(port, body), patience))[9:12].decode()
    except TimeoutError:
        return "left"


async def longest_wait(port: int, body: Callable[[], bytes | None], load: asyncio.Future[Any]) -> float:
    """Asks once more after the load has ended, to see whether its work has."""
    longest, is_last = 0.0, False
    while not is_last:
        is_last, started = load.done(), time.perf_counter()
        if (status := await status_of(port, body())) != "200":
            sys.exit(f"A small request got {status}.")
        longest = max(longest, time.perf_counter() - started)
        await asyncio.wait([load], timeout=0.2)
    return longest


async def run(name: str, bodies: list[bytes], port: int, pid: int, idle: int) -> bool:
    load = LOADS[name]
    kind, small = ("audio", sound(1)) if load.model == HEARS else ("image", picture("JPEG", 200, 200))
    await status_of(port, chat(part(kind, small)))
    places, peak, started = asyncio.Semaphore(load.clients or len(bodies)), 0, time.perf_counter()

    async def send(body: bytes) -> str:
        async with places:
            return await status_of(port, body, load.leave_after)

    heavy = asyncio.gather(*map(send, bodies))
    waits = asyncio.gather(
        longest_wait(port, lambda: chat(part(kind, small)), heavy), longest_wait(port, lambda: None, heavy)
    )
    while not (await asyncio.wait([waits], timeout=0.01))[0]:
        peak = max(peak, resident_bytes(pid) - idle)
    seconds, statuses = time.perf_counter() - started, Counter(heavy.result())
    await asyncio.sleep(1)
    after, (request, health) = resident_bytes(pid) - idle, waits.result()
    cells = name, f"{seconds:.1f}", peak // MIB, after // MIB, figure(pid, "Threads"), f"{request:.2f}", f"{health:.2f}"
    is_kept = peak <= MEMORY and set(statuses) <= set(load.statuses)
    print("|", " | ".join(map(str, cells)), "|", *(() if is_kept else ("a miss:", dict(statuses))), flush=True)
    return is_kept


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.loads", description=__doc__)
    parser.add_argument("words", nargs="*", metavar="LOAD", help=f"A word of a load's name: {'; '.join(LOADS)}.")
    words = parser.parse_args().words or [""]
    if not (names := [name for name in LOADS if any(word in name for word in words)]):
        parser.error("no load has such a name")
    flags = "--load-format", "dummy", "--memory", str(MEMORY), "--allowed-media-domains", "127.0.0.1"
    idle, kept = idle_bytes(), []
    print("| Load | Seconds | Peak, MiB | Afterwards, MiB | Threads | Small request, s | /health, s |")
    print("|---|---|---|---|---|---|---|")
    with ThreadingHTTPServer(("127.0.0.1", 0), Host) as host:
        threading.Thread(target=partial(host.serve_forever, 0.1), daemon=True).start()
        for name in names:
            bodies = LOADS[name].bodies(f"http://127.0.0.1:{host.server_port}")
            with server(*LOADS[name].model, *flags) as (port, pid):
                kept.append(asyncio.run(run(name, bodies, port, pid, idle)))
    return int(not all(kept))


if __name__ == "__main__":
    sys.exit(main())
