"""Time and memory at ten times the requests, images, pages, tokens and appends: python -m benchmarks.scaling [JOB]

The model is tiny, so that the engine's own bookkeeping shows. Each job has a process of its own. Attention's work
grows with the square of the context, so a long prompt is allowed that, while each new token is not.
"""

import multiprocessing
import os
import random
import resource
import shutil
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from PIL import Image

from benchmarks.loads import document
from benchmarks.published_sizes import PACKS

FACTOR = 10
JOBS = {
    "requests": 200,
    "images": 30,
    "images in one prompt": 20,
    "prompt tokens": 800,
    "new tokens": 300,
    "appends": 50,
    "pages of a PDF": 10,
}
_PLACEHOLDER = "<|vision_start|><|image_pad|><|vision_end|>"
_OPTIONS: dict[str, Any] = {
    "hf_overrides": {"max_position_embeddings": 32768},
    "limit_mm_per_prompt": {"image": {"width": 112, "height": 112}},
}
_NOISE = 1.5
_LEAST_MIB = 8  # below this, the allocator's own steps hide the job


def job(name: str, size: int) -> tuple[list[Any], int]:
    """The prompts, and the length of each answer."""
    chance = random.Random(size)

    def text(length: int) -> Any:
        return {"prompt_token_ids": chance.choices(range(10, 200), k=length)}

    def pictures(count: int) -> Any:
        images = [Image.frombytes("RGB", (112, 112), chance.randbytes(112 * 112 * 3)) for _ in range(count)]
        return {"prompt": _PLACEHOLDER * count, "multi_modal_data": {"image": images}}

    match name:
        case "requests":
            return [text(32) for _ in range(size)], 8
        case "images":
            return [pictures(1) for _ in range(size)], 2
        case "images in one prompt":
            return [pictures(size)], 2
        case "prompt tokens":
            return [text(size)], 2
        case "pages of a PDF":
            return [{"role": "user", "content": [{"type": "image", "image": document(size)}]}], 2
        case "appends":
            return [f"Line {index} of it. " for index in range(size)], 2
    return [text(8)], size


def measure(folder: str, name: str, size: int) -> tuple[float, float]:
    """CPU seconds on one thread, and the MiB by which the process's peak grew."""
    import torch

    from omnizoo import LLM, SamplingParams

    torch.set_num_threads(1)
    with LLM(folder, load_format="dummy", device="cpu", speculative_config=False, **_OPTIONS) as llm:
        # Pages are decoded in workers, whose CPU time is not this process's.
        ask, clock = (llm.chat, time.perf_counter) if name == "pages of a PDF" else (llm.generate, time.process_time)
        ask(job(name, 4)[0], SamplingParams(max_tokens=2), use_tqdm=False)
        prompts, length = job(name, size)
        params = SamplingParams(temperature=0, max_tokens=length, ignore_eos=True)
        peak, start = _peak_mib(), clock()
        if name == "appends":
            with llm.session() as session:
                for line in prompts:
                    session.append({"role": "user", "content": line})
                session.generate(params)
        else:
            ask(prompts, params, use_tqdm=False)
        return clock() - start, _peak_mib() - peak


def _peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> int:
    os.environ.setdefault("OMNIZOO_LOG_LEVEL", "WARNING")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["omnizoo.llm"])
    too_steep = []
    print("| Job | Size | Seconds | Growth | MiB | Growth |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        shutil.copytree(PACKS / "qwen2-vl" / "files", folder, dirs_exist_ok=True)
        for name, size in JOBS.items():
            if not any(word in name for word in sys.argv[1:] or [""]):
                continue
            small, large = (pool.submit(measure, folder, name, count).result() for count in (size, FACTOR * size))
            slower, larger = large[0] / small[0], large[1] / max(small[1], _LEAST_MIB)
            print(
                f"| {name} | {size} to {FACTOR * size} | {small[0]:.2f} to {large[0]:.2f} | {slower:.1f} "
                f"| {small[1]:.0f} to {large[1]:.0f} | {larger:.1f} |",
                flush=True,
            )
            if slower > _NOISE * FACTOR ** (2 if name == "prompt tokens" else 1) or larger > _NOISE * FACTOR:
                too_steep.append(name)
    if too_steep:
        print(f"\nThese grow faster than the job: {', '.join(too_steep)}.")
    return int(bool(too_steep))


if __name__ == "__main__":
    raise SystemExit(main())
