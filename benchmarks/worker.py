"""An engine's own process: python -m benchmarks.worker MODULE SETTINGS. It times each call that it is sent."""

import importlib
import json
import os
import resource
import sys
import time
from dataclasses import asdict

from PIL import Image

from benchmarks.calls import Call, Timed
from benchmarks.engines import Engine


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def serve(name: str, settings: str) -> None:
    # Replies keep the real stdout, and whatever the engine prints goes to stderr.
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    engine: Engine = importlib.import_module(f"benchmarks.engines.{name}").Engine(**json.loads(settings))
    print(json.dumps(asdict(engine.describe())), file=replies)
    for line in sys.stdin:
        call = Call(**json.loads(line))
        images = [Image.open(path).convert("RGB") for path in call.images]
        if call.is_page and hasattr(engine, "clear_caches"):
            engine.clear_caches()
        start_time = time.time()
        generated = engine.generate(call, images)
        end_time, peak = time.time(), getattr(engine, "peak_bytes", peak_bytes)()
        timed = Timed(start_time=start_time, end_time=end_time, peak_bytes=peak, **asdict(generated))
        print(json.dumps(asdict(timed)), file=replies)


if __name__ == "__main__":
    serve(*sys.argv[1:])
