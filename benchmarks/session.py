"""Time to the first token after frames were appended to a session, against the same frames sent at once.

Run with `python -m benchmarks.session`.
"""

import argparse
import statistics
import time
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.inputs import MODEL
from omnizoo import LLM, SamplingParams

_ONE_TILE = {"do_image_splitting": False}
_FIRST_TOKEN = SamplingParams(temperature=0, max_tokens=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=20)
    count = parser.parse_args().frames
    noise = np.random.default_rng(0).integers(0, 256, (count + 1, 512, 512, 3), dtype=np.uint8)
    frames: list[Any] = [{"type": "image", "image": Image.fromarray(pixels)} for pixels in noise]
    warm_up, *parts = [*frames, "What happens in this video?"]
    with LLM(MODEL, mm_processor_kwargs=_ONE_TILE) as llm:
        llm.chat([{"role": "user", "content": [warm_up]}], _FIRST_TOKEN)
        with llm.session() as session:
            times = [time.perf_counter()]
            for part in parts:
                session.append({"role": "user", "content": [part]})
                times.append(time.perf_counter())
            streamed = session.generate(_FIRST_TOKEN)
            answered = time.perf_counter()
        llm.reset_mm_cache()
        llm.reset_prefix_cache()
        start = time.perf_counter()
        (whole,) = llm.chat([{"role": "user", "content": parts}], _FIRST_TOKEN)
        at_once = time.perf_counter() - start
    if streamed.prompt_token_ids != whole.prompt_token_ids:
        raise SystemExit("The session and the chat have different prompts.")
    print(f"{count} frames, {len(whole.prompt_token_ids)} tokens, sent at once: {at_once:.2f} s")
    print(f"appending one frame (median): {statistics.median(np.diff(times[:-1])):.3f} s")
    for name, seconds in (
        ("generate", answered - times[-1]),
        ("the question's append and generate", answered - times[-2]),
    ):
        print(f"{name}: {seconds:.3f} s, {at_once / seconds:.0f} times sooner")


if __name__ == "__main__":
    main()
