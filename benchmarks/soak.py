"""Resident memory over many requests with distinct images: python -m benchmarks.soak [--requests N].

The model is tiny and the caches are small, so that they fill early and any later growth is a leak.
"""

import argparse
import io
import re
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.published_sizes import PACKS
from omnizoo import LLM, SamplingParams

BATCH = 20
MIB = 1 << 20


def resident_mib() -> float:
    return int(re.findall(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def conversation(rng: np.random.Generator) -> list[dict[str, object]]:
    file = io.BytesIO()
    Image.fromarray(rng.integers(0, 256, (*rng.integers(100, 400, 2), 3), dtype=np.uint8)).save(file, "JPEG")
    data = file.getvalue() if rng.random() > 0.05 else file.getvalue()[:2000]  # some fail while they are decoded
    return [{"role": "user", "content": [{"type": "image", "image": data}, "Describe it."]}]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    total = parser.parse_args().requests
    caches = {"kv_cache_memory_bytes": 32 * MIB, "mm_processor_cache_gb": 1 / 64}
    llm = LLM(PACKS / "qwen2-vl" / "files", load_format="dummy", max_model_len=1024, **caches)
    rng, readings = np.random.default_rng(0), []
    for done in range(BATCH, total + 1, BATCH):
        batch = [conversation(rng) for _ in range(BATCH)]
        llm.chat(batch, SamplingParams(max_tokens=8), use_tqdm=False, on_error="return")
        readings.append(resident_mib())
        if done % 200 == 0:
            print(f"{done:6} requests  {readings[-1]:6.0f} MiB", flush=True)
    _, second, _, last = map(np.median, np.array_split(readings, 4))
    print(f"From the second quarter to the last, the median changed by {last - second:+.1f} MiB.")


if __name__ == "__main__":
    main()
