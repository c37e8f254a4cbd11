"""How long a quantised model takes to start, beside importing PyTorch: python -m benchmarks.start_time MODEL ...

A model is a GGUF or a quantised checkpoint, or an ordinary one with `=int8` or `=int4` after it. Each round launches
three processes in turn: one with an empty disk cache, one with the cache that this left, and one that imports torch.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from statistics import median

from benchmarks.process import OFFLINE_AND_QUIET

MOST_SECONDS_OVER_TORCH = 2
_TORCH = "import time, torch; print(time.time())"
_ENGINE = """
import sys, time
from omnizoo import LLM, SamplingParams
llm = LLM(sys.argv[1], quantization=sys.argv[2] or None)
times = [time.time()]
for text in ("One, two", "Red, green"):
    llm.generate(text, SamplingParams(max_tokens=1), use_tqdm=False)
    times.append(time.time())
print(*times)
"""


def _seconds(code: str, *arguments: str, cache: str) -> list[float]:
    """From the launch to each time that the program prints."""
    environment = os.environ | OFFLINE_AND_QUIET | {"OMNIZOO_CACHE_DIR": cache, "OMNIZOO_CACHE_GIB": "1000"}
    launch = time.time()
    printed = subprocess.check_output([sys.executable, "-c", code, *arguments], env=environment, text=True)
    return [float(moment) - launch for moment in printed.split()]


def _round(model: str) -> tuple[float, ...]:
    """What a first request takes beyond a second one counts as part of the start."""
    path, _, quantization = model.rpartition("=") if model.endswith(("=int8", "=int4")) else (model, "", "")
    with tempfile.TemporaryDirectory(prefix="omnizoo-start-") as cache:
        first, *_ = _seconds(_ENGINE, path, quantization, cache=cache)
        os.sync()  # or writing the cache back would compete with the second start
        second, answered, answered_again = _seconds(_ENGINE, path, quantization, cache=cache)
        (torch,) = _seconds(_TORCH, cache=cache)
    deferred = max((answered - second) - (answered_again - answered), 0)
    return first, second, deferred, torch, second + deferred - torch


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", metavar="MODEL")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args(arguments)
    print(
        "| Model | First start, s | Second start, s | Left to the first request, s | `import torch`, s | Over it, s |"
    )
    print("|---" * 6 + "|")
    missed = []
    for model in options.models:
        rounds = [_round(model) for _ in range(options.rounds)]
        medians = [median(column) for column in zip(*rounds, strict=True)]
        print(f"| {model} |", *(f"{seconds:.2f} |" for seconds in medians), flush=True)
        if medians[-1] > MOST_SECONDS_OVER_TORCH:
            missed.append(model)
    if missed:
        print(f"More than {MOST_SECONDS_OVER_TORCH} s over importing torch: {', '.join(missed)}")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
