"""Measure a model's speed and memory on this machine, with made-up media of each kind that it takes."""

import argparse
import json
import os
import platform
import re
import sys
import time
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any

from omnizoo.cli import console
from omnizoo.cli.flags import add_engine_flags, read_engine_args
from omnizoo.cli.parser import Parser, flag_for
from omnizoo.sampling_params import SamplingParams
from omnizoo.types import Audio, InputError

if TYPE_CHECKING:
    from omnizoo.frontend import Frontend
    from omnizoo.outputs import RequestOutput
    from omnizoo.prompt.inputs import PromptInput

_NOTABLE_FEATURES = (
    "avx2",
    "avx_vnni",
    "avx512f",
    "avx512_vnni",
    "avx512_bf16",
    "amx_bf16",
    "asimd",
    "asimddp",
    "i8mm",
    "bf16",
)
_COUNTS = {
    "repeats": (3, 1, "Single requests of each kind; the median is shown."),
    "new_tokens": (32, 2, "Tokens in each answer."),
    "batch_size": (8, 1, "Requests in the batch of each kind."),
    "image_size": (512, 1, "Pixels along each side of an image or a frame."),
    "seconds": (4, 1, "Length of a sound, and frames in a video."),
}


def add_arguments(parser: Parser) -> None:
    for name, (default, _, text) in _COUNTS.items():
        parser.add_argument(flag_for(name), type=int, default=default, metavar="N", help=f"{text} Default: {default}.")
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    add_engine_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    args = read_engine_args(arguments)
    args.speculative_config = args.speculative_config or False  # answers to noise repeat themselves
    for name, (_, least, _) in _COUNTS.items():
        if getattr(arguments, name) < least:
            raise InputError(f"{flag_for(name)} must be at least {least}.")
    start = time.perf_counter()
    import torch

    from omnizoo.frontend import Frontend

    with Frontend(args) as front:
        load_seconds, config = time.perf_counter() - start, front.config
        bench = _Bench(front, arguments)
        kinds = ("text", *config.worst_cases) if front.abilities.chats else config.worst_cases
        report = {
            "model": args.model,
            "family": config.family.name,
            "device": str(config.precision.device),
            "dtype": args.dtype,
            "quantization": args.quantization,
            "kernels": front.model.kernels.name,
            "threads": torch.get_num_threads(),
            "settings": {name: getattr(arguments, name) for name in _COUNTS},
            "load_seconds": load_seconds,
            "inputs": {kind: bench.measure(kind) for kind in kinds},
            "peak_bytes": _peak_bytes(),
            "machine": describe_machine(),
            "versions": {name: metadata.version(name) for name in ("omnizoo", "torch")},
        }
    print(json.dumps(report, indent=2) if arguments.json else "\n".join(_lines(report)))
    return 0


def count_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cpu_features() -> list[str]:
    facts = _cpu_facts()
    present = facts.get("flags", facts.get("Features", "")).split()
    return [feature for feature in _NOTABLE_FEATURES if feature in present]


def describe_machine() -> str:
    name = _cpu_facts().get("model name") or platform.processor() or platform.machine()
    system = f"{platform.system()} {platform.machine()}, Python {platform.python_version()}"
    return ", ".join(filter(None, [name, f"{count_cpus()} cores", " ".join(cpu_features()), system]))


class _Bench:
    """Every request has new media and a new salt, so that no cache answers for the model."""

    def __init__(self, front: "Frontend", arguments: argparse.Namespace) -> None:
        import numpy as np

        self._front, self._arguments, self._random = front, arguments, np.random.default_rng(0)
        self._params = SamplingParams(temperature=0, max_tokens=arguments.new_tokens, ignore_eos=True)

    def measure(self, kind: str) -> dict[str, Any]:
        console.note(f"Measuring {kind}...")
        self._answer(kind, 1)  # starts the threads and pages in the weights
        first_tokens, decode_rates = [], []
        for _ in range(self._arguments.repeats):
            start, (output,), end = self._answer(kind, 1)
            assert output.metrics and output.metrics.first_token_time
            first_tokens.append(output.metrics.first_token_time - start)
            decode_rates.append((len(output.outputs[0].token_ids) - 1) / (end - output.metrics.first_token_time))
        start, outputs, end = self._answer(kind, self._arguments.batch_size)
        return {
            "prompt_tokens": len(output.prompt_token_ids),
            "first_token_seconds": median(first_tokens),
            "decode_tokens_per_second": median(decode_rates),
            "batch_tokens_per_second": sum(len(one.outputs[0].token_ids) for one in outputs) / (end - start),
        }

    def _answer(self, kind: str, count: int) -> tuple[float, list["RequestOutput"], float]:
        front, salt = self._front, self._random.bytes(8).hex()
        contents = [self._content(kind) for _ in range(count)]
        start = time.time()
        requests = [front.prepare(front.next_id(), self._prompt(one, salt), self._params) for one in contents]
        outputs = list(front.handle().results(requests))
        end = time.time()
        for output in outputs:
            if output.error:
                raise output.error
            if len(output.outputs[0].token_ids) != self._params.max_tokens:
                raise InputError(f"The context has no room for the answer about {kind}. Lower --new-tokens.")
        return start, outputs, end

    def _prompt(self, content: list[Any], salt: str) -> "PromptInput":
        from omnizoo.prompt.inputs import read_prompt
        from omnizoo.prompt.messages import read_chat

        if self._front.abilities.chats:
            return read_chat([{"role": "user", "content": content}], cache_salt=salt)
        kind = content[0]["type"]
        media = {kind: content[0][kind]}
        return read_prompt({"prompt_token_ids": [0], "multi_modal_data": media, "cache_salt": salt}, None)

    def _content(self, kind: str) -> list[Any]:
        from PIL import Image

        side, seconds = self._arguments.image_size, self._arguments.seconds
        question = f"{self._random.integers(1000, 10000)}: describe what you notice, in as much detail as you can."
        if kind == "text":
            return [question]
        media: Any
        if kind == "audio":
            media = Audio(self._random.uniform(-0.5, 0.5, seconds * 16000).astype("float32"), 16000)
        elif kind == "video":
            media = self._random.integers(256, size=(seconds, side, side, 3), dtype="uint8")
        else:
            media = Image.fromarray(self._random.integers(256, size=(side, side, 3), dtype="uint8"))
        return [{"type": kind, kind: media}, question]


def _cpu_facts() -> dict[str, str]:
    cpuinfo = Path("/proc/cpuinfo")
    return dict(re.findall(r"^(.+?)\s*: (.*)$", cpuinfo.read_text() if cpuinfo.exists() else "", re.MULTILINE))


def _peak_bytes() -> int:
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _lines(report: dict[str, Any]) -> Iterator[str]:
    yield "{model} ({family}) on {device}, dtype {dtype}, quantization {quantization}".format(**report)
    batch = f"Batch of {report['settings']['batch_size']}, tokens/s"
    yield f"\nInput  Prompt tokens  First token, s  Decode, tokens/s  {batch}"
    for kind, figures in report["inputs"].items():
        tokens, first_token, decode, throughput = figures.values()
        yield f"{kind:5}  {tokens:13,}  {first_token:14.3f}  {decode:16.1f}  {throughput:{len(batch)}.1f}"
    yield f"\nLoaded in {report['load_seconds']:.1f} s; peak resident memory {report['peak_bytes'] / 2**20:,.0f} MiB"
    yield report["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    yield f"{versions}, {report['kernels']} kernels, {report['threads']} threads"
