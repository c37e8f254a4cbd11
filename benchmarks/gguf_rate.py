"""omnizoo beside llama.cpp on the very same GGUF files: python -m benchmarks.gguf_rate PEERS

`benchmarks.gguf_files` makes them. The exit status is 1 if a target is missed.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.calls import Call
from benchmarks.entrants import Entrant
from benchmarks.inputs import Inputs
from benchmarks.process import EngineProcess
from benchmarks.workloads import small_images
from omnizoo.cli.bench import count_cpus

TYPES = ("Q4_K_M", "Q8_0")
NEW_TOKENS = 64
LEAST_DECODE_RATIO, LEAST_FIRST_TOKEN_RATIO, MOST_MEMORY_OVER_FILES = 1, 2, 1.2


@dataclass(frozen=True)
class Model:
    call: Callable[[Inputs], Call]
    pack: str | None = None
    """Whose published sizes get random weights. None: the real SmolVLM."""
    placeholder: str = "<image>"
    """What stands for an image in omnizoo's prompt. llama.cpp adds the markup by itself."""


def _qwen_call(inputs: Inputs) -> Call:
    prompt = "<|im_start|>user\n<image>Describe this image.<|im_end|>\n<|im_start|>assistant\n"
    return Call(prompts=[prompt], images=[inputs.image(504)], num_prompt_tokens=339, num_new_tokens=NEW_TOKENS)


MODELS = {
    "smolvlm-256m": Model(lambda inputs: small_images(inputs, 1, NEW_TOKENS)),
    "qwen2.5-vl-3b": Model(_qwen_call, "qwen2.5-vl", "<|vision_start|><|image_pad|><|vision_end|>"),
}


def entrants(peers: Path, file: Path, tower: Path) -> tuple[Entrant, Entrant]:
    theirs = {"server": peers / "llama.cpp/bin/llama-server", "model": file, "tower": tower, "threads": count_cpus()}
    return (
        Entrant(name="omnizoo", module="omnizoo", settings={"model": file, "mmproj": tower}),
        Entrant(name="llama.cpp", module="llama_cpp", settings=theirs | {"precision": ""}, extra_image_tokens=2),
    )


def measure(model: Model, pair: tuple[Entrant, Entrant], repeats: int) -> list[tuple[float, float, int]]:
    """For each engine: seconds to the first token, tokens a second after it, and the peak of resident bytes."""
    with ExitStack() as stack:
        inputs = Inputs("gguf", Path(stack.enter_context(tempfile.TemporaryDirectory())))
        ours, theirs = (stack.enter_context(EngineProcess(entrant)) for entrant in pair)
        runs = {ours: [], theirs: []}
        for repeat in range(1 + repeats):  # the first warms up
            call = model.call(inputs)
            own = replace(call, prompts=[call.prompts[0].replace("<image>", model.placeholder)])
            for engine in (ours, theirs)[:: 1 if repeat % 2 else -1]:
                runs[engine].append(engine.run(own if engine is ours else call))
    return [
        (
            statistics.median(run.first_token_time - run.start_time for run in timed[1:]),
            statistics.median((NEW_TOKENS - 1) / (run.end_time - run.first_token_time) for run in timed[1:]),
            timed[-1].peak_bytes,
        )
        for timed in runs.values()
    ]


def python_and_torch_bytes() -> int:
    program = "import torch; from benchmarks.worker import peak_bytes; print(peak_bytes())"
    return int(subprocess.check_output([sys.executable, "-c", program]))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gguf_rate", description=__doc__)
    parser.add_argument("peers", type=Path, help="Where install_peers put llama.cpp.")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--types", nargs="+", choices=TYPES, default=TYPES)
    parser.add_argument("--mmproj", default="mmproj-BF16.gguf", help="The file's name in each model's folder.")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    peers, baseline, missed = arguments.peers.resolve(), python_and_torch_bytes(), False
    print("Each cell has omnizoo's figure, then llama.cpp's.\n")
    print("| Model | File | First token, s | Decode, tokens/s | Peak, MiB | Allowed, MiB |\n" + "|---" * 6 + "|")
    for name in arguments.models:
        for kind in arguments.types:
            files = [peers / "models" / name / file for file in (f"model-{kind}.gguf", arguments.mmproj)]
            figures = measure(MODELS[name], entrants(peers, *files), arguments.repeats)
            first, decode, peak = zip(*figures, strict=True)
            allowed = MOST_MEMORY_OVER_FILES * sum(file.stat().st_size for file in files) + baseline
            sooner, faster = first[1] / first[0], decode[0] / decode[1]
            print(
                f"| {name} | {kind} | {first[0]:.2f}, {first[1]:.2f} ({sooner:.2f}x) "
                f"| {decode[0]:.1f}, {decode[1]:.1f} ({faster:.2f}x) "
                f"| {peak[0] >> 20}, {peak[1] >> 20} | {int(allowed) >> 20} |",
                flush=True,
            )
            missed |= sooner < LEAST_FIRST_TOKEN_RATIO or faster < LEAST_DECODE_RATIO or peak[0] > allowed
    return int(missed)


if __name__ == "__main__":
    raise SystemExit(main())
