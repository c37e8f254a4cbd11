"""Published sizes with dummy weights on a GPU, with default options and the checkpoint's own sampling."""

import argparse
import json
import logging
import multiprocessing
import random
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from benchmarks.gpu_profile import kernel_table
from benchmarks.published_sizes import PACKS, QWEN2_VL_7B, two_layers, write_published_size
from omnizoo import LLM

BANDWIDTH_TARGET = 0.7
THROUGHPUT_TARGET = 5
PAD = "<|image_pad|>"
PROMPT = f"<|im_start|>user\n<|vision_start|>{PAD}<|vision_end|>Describe it.<|im_end|>\n<|im_start|>assistant\n"
SMALL, LARGE, HYBRID = "Qwen2-VL-2B", "Qwen2-VL-7B", "Qwen3.5-0.8B"
MODELS = {SMALL: ("qwen2-vl", {}), LARGE: ("qwen2-vl", QWEN2_VL_7B), HYBRID: ("qwen3.5", {})}
MEASUREMENTS = {
    "decode-2b": (SMALL, "decode"),
    "images": (SMALL, "images"),
    "first-token": (SMALL, "first_token"),
    "text": (SMALL, "text"),
    "decode-7b": (LARGE, "decode"),
    "decode-hybrid": (HYBRID, "decode"),
}
CHOICES = [*MEASUREMENTS, "transformers", "profile"]


@dataclass(frozen=True, kw_only=True)
class Workload:
    num_pictures: int = 64
    side: int = 448
    num_texts: int = 512
    num_tokens: int = 128
    """In an answer, and in a prompt of text."""
    num_runs: int = 3
    is_rehearsal: bool = False


REHEARSAL = Workload(num_pictures=2, side=56, num_texts=2, num_tokens=8, num_runs=1, is_rehearsal=True)


class Trial:
    """One model in a process of its own, so that neither its memory nor its faults reach the next."""

    def __init__(self, name: str, folder: Path, work: Workload, **options: Any) -> None:
        self.name, self.folder, self.work = name, folder, work
        self.faults: list[str] = []
        self.image_seconds: float | None = None
        self.tables: list[Callable[[], str]] = []
        """To be made after all timing, since launches are slower once the profiler has run."""
        start = time.perf_counter()
        self._llm = LLM(str(folder), load_format="dummy", **options)
        self.start_seconds = time.perf_counter() - start

    def decode(self) -> str:
        prompt, count = texts(1, 8), self.work.num_tokens
        whole, first = (self._seconds(lambda: prompt, length) for length in (1 + count, 1))
        self._profile_steps("one sequence", prompt)
        figure = f"decodes one sequence at {(rate := count / (whole - first)):.1f} tokens/s"
        if self.name == HYBRID:
            return figure
        size, (limit, source) = step_bytes(self.folder), bandwidth_limit()
        if (share := rate * size / limit) < BANDWIDTH_TARGET and self.name == LARGE and not self.work.is_rehearsal:
            self.faults.append("the target for decoding")
        figure += f", reading {size / 1e9:.3g} GB a token: {share:.1%} of {limit / 1e9:.0f} GB/s ({source})"
        return figure + f". Target: {BANDWIDTH_TARGET:.0%}" * (self.name == LARGE)

    def images(self) -> str:
        work, new = self.work, partial(self._about_pictures, self.work.num_pictures)
        seconds = self.image_seconds = self._seconds(new, work.num_tokens)
        length = self._llm.count_tokens(new()[0])
        self._profile_steps(f"{work.num_pictures} sequences", texts(work.num_pictures, length))
        title = f"{self.name}, encoding and prefilling {work.num_pictures} pictures"
        self.tables.append(partial(kernel_table, title, partial(self._generate, new(), 1)))
        return f"answers {work.num_pictures} image requests of {length} + {work.num_tokens} tokens in {seconds:.3f} s"

    def first_token(self) -> str:
        seconds = self._seconds(partial(self._about_pictures, 1), 1)
        return f"gives the first token about one picture after {seconds * 1e3:.1f} ms"

    def text(self) -> str:
        count, length = self.work.num_texts, self.work.num_tokens
        seconds = self._seconds(partial(texts, count, length), length, num_runs=1)
        return f"writes {count * length / seconds:,.0f} tokens/s for {count} requests of {length} + {length} tokens"

    def _about_pictures(self, count: int) -> list[Any]:
        return [{"prompt": PROMPT, "multi_modal_data": {"image": image}} for image in pictures(count, self.work.side)]

    def _generate(self, prompts: list[Any], count: int) -> float:
        params = self._llm.get_default_sampling_params()
        params.max_tokens, params.ignore_eos = count, True
        start = time.perf_counter()
        answers = [output.outputs[0] for output in self._llm.generate(prompts, params, use_tqdm=False)]
        seconds = time.perf_counter() - start
        assert all(len(answer.token_ids) == count for answer in answers)
        if not self.work.is_rehearsal and any(answer.num_accepted_tokens for answer in answers):
            raise RuntimeError("Drafts were accepted. Random weights repeat themselves, so the figure would flatter.")
        return seconds

    def _seconds(self, prompts: Callable[[], list[Any]], count: int, num_runs: int | None = None) -> float:
        """The median, after a short run that compiles what start-up did not."""
        self._generate(prompts(), min(count, 8))
        return statistics.median(self._generate(prompts(), count) for _ in range(num_runs or self.work.num_runs))

    def _profile_steps(self, what: str, prompts: list[Any], count: int = 16) -> None:
        def table() -> str:
            whole, first = (partial(self._generate, prompts, length) for length in (1 + count, 1))
            for _ in range(2):  # so that both find the prompts cached, and their kernels compiled
                first()
            return kernel_table(f"{self.name}, a step of {what}", whole, first, count)

        self.tables.append(table)


def pictures(count: int, side: int) -> list[Image.Image]:
    """New ones each time, so that no cache helps."""
    return [Image.frombytes("RGB", (side, side), random.randbytes(3 * side * side)) for _ in range(count)]


def texts(count: int, length: int) -> list[Any]:
    return [{"prompt_token_ids": random.choices(range(256), k=length)} for _ in range(count)]


def step_bytes(folder: Path) -> int:
    """Of Qwen2-VL's matrices in 16 bits, which each step reads once."""
    config = json.loads((folder / "config.json").read_text())
    width = config["hidden_size"]
    keys = width // config["num_attention_heads"] * config["num_key_value_heads"]
    layer = 2 * width + 2 * keys + 3 * config["intermediate_size"]
    return int(2 * width * (config["num_hidden_layers"] * layer + config["vocab_size"]))


def bandwidth_limit() -> tuple[float, str]:
    """Bytes a second, and how that is known."""
    card: Any = torch.cuda.get_device_properties(0) if torch.cuda.is_available() else None
    if getattr(card, "memory_clock_rate", 0):  # in kHz, with two transfers a cycle
        return 2 * card.memory_clock_rate * 1e3 * card.memory_bus_width / 8, "the card's memory clock and bus"
    source = torch.ones(1 << (29 if card else 22), dtype=torch.uint8, device="cuda" if card else "cpu")
    target = source.clone()
    target[0].item()
    start = time.perf_counter()
    [target.copy_(source) for _ in range(40)][-1][0].item()
    return 40 * 2 * source.nbytes / (time.perf_counter() - start), "a measured copy"


def write_model(name: str, folder: Path, work: Workload, *, is_shallow: bool = False) -> Path:
    pack, changes = MODELS[name]
    if work.is_rehearsal:
        return PACKS / pack / "files"
    return write_published_size(pack, folder, changes | (two_layers(pack) if is_shallow else {}))


def compile_kernels(name: str, methods: list[str], work: Workload, scratch: Path) -> None:
    """Two layers in a part of the card take the same kernels, so all models can fill Triton's cache at once."""
    torch.set_num_threads(4)
    logging.disable(logging.INFO)
    memory = None if work.is_rehearsal else 0.28 * torch.cuda.get_device_properties(0).total_memory
    folder = write_model(name, scratch / f"{name}-shallow", work, is_shallow=True)
    trial = Trial(name, folder, replace(work, num_tokens=4, num_runs=1), memory=memory)
    for method in methods:
        getattr(trial, method)()


def measure(
    name: str, methods: list[str], work: Workload, scratch: Path, profile: Path | None
) -> tuple[list[str], float | None]:
    """What failed or was missed, and the seconds that the image requests took."""
    trial = Trial(name, write_model(name, scratch / name, work), work)
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "the CPU"
    print(f"{name} starts on {device} in {trial.start_seconds:.1f} s.", flush=True)
    for method in methods:
        with _noting(f"{method} of {name}", trial.faults):
            print(f"{name} {getattr(trial, method)()}.", flush=True)
    for table in trial.tables if profile else ():
        with _noting(f"a profile of {name}", trial.faults), open(str(profile), "a", encoding="utf-8") as file:
            print(table(), file=file)
    return trial.faults, trial.image_seconds


def time_transformers(work: Workload, scratch: Path) -> float:
    """Its better run of two, with the same requests in one batch, its default processor and SDPA."""
    import transformers

    transformers.logging.set_verbosity_error()
    folder, device = write_model(SMALL, scratch / "theirs", work), "cpu" if work.is_rehearsal else "cuda"
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device(device):
        model = transformers.AutoModelForImageTextToText.from_config(
            config, dtype=torch.bfloat16, attn_implementation="sdpa"
        ).eval()
    model.generation_config = transformers.GenerationConfig.from_pretrained(folder, eos_token_id=None)
    processor = transformers.Qwen2VLImageProcessor.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    @torch.inference_mode()
    def seconds(count: int) -> float:
        images, start = pictures(work.num_pictures, work.side), time.perf_counter()
        pixels = processor(images=images, return_tensors="pt")
        prompts = [PROMPT.replace(PAD, PAD * (int(grid.prod()) // 4)) for grid in pixels["image_grid_thw"]]
        inputs = tokenizer(prompts, return_tensors="pt").to(device)
        kinds = (inputs["input_ids"] == config.image_token_id).int()
        whole = model.generate(**inputs, **pixels.to(device), mm_token_type_ids=kinds, max_new_tokens=count)
        answers = whole[:, kinds.shape[1] :].tolist()
        assert len(answers[0]) == count
        return time.perf_counter() - start

    seconds(2)
    best = min(seconds(work.num_tokens) for _ in range(2))
    print(f"transformers {transformers.__version__} with {type(processor).__name__} takes {best:.2f} s.", flush=True)
    return best


@contextmanager
def _noting(what: str, faults: list[str]) -> Iterator[None]:
    """One failure does not lose the other figures."""
    try:
        yield
    except Exception:
        traceback.print_exc()
        faults.append(what)


def _in_processes(*jobs: Callable[[], Any]) -> list[Future[Any]]:
    """Forked, which saves importing. So this process must never touch the GPU."""
    with ProcessPoolExecutor(len(jobs), multiprocessing.get_context("fork")) as pool:
        return [pool.submit(job) for job in jobs]


def run_all(args: argparse.Namespace, scratch: Path) -> list[str]:
    work, faults, ours = REHEARSAL if args.rehearse else Workload(), [], None
    chosen: dict[str, list[str]] = {}
    for name, method in (MEASUREMENTS[key] for key in MEASUREMENTS if key in args.only):
        chosen.setdefault(name, []).append(method)
    if len(chosen) > 1 and not args.compiled:
        start = time.perf_counter()
        for job in _in_processes(*(partial(compile_kernels, *pair, work, scratch) for pair in chosen.items())):
            if job.exception():
                print(f"Compiling ahead failed, which costs only time: {job.exception()!r}")
        print(f"Compiling for all models at once took {time.perf_counter() - start:.0f} s.", flush=True)
    profile = args.output / "profile.txt" if "profile" in args.only else None
    if profile:
        args.output.mkdir(parents=True, exist_ok=True)
        profile.write_text("")
        print(f"The profile goes to {profile}.", flush=True)
    for name, methods in chosen.items():
        with _noting(name, faults):
            own, seconds = _in_processes(partial(measure, name, methods, work, scratch, profile))[0].result()
            faults, ours = faults + own, ours or seconds
    if "transformers" in args.only:
        with _noting("transformers", faults):
            theirs = _in_processes(partial(time_transformers, work, scratch))[0].result()
            if ours:
                print(f"That is {theirs / ours:.2f} times as long as ours. Target: {THROUGHPUT_TARGET}.")
                faults += ["the target for images"] * (theirs / ours < THROUGHPUT_TARGET and not args.rehearse)
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CHOICES, default=CHOICES, help="make just these measurements")
    parser.add_argument("--output", type=Path, default=Path(tempfile.gettempdir()), help="the folder for profile.txt")
    parser.add_argument("--compiled", action="store_true", help="Triton's cache is filled, so do not compile ahead")
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU at tiny sizes, judging no speed")
    args = parser.parse_args()
    if _in_processes(torch.cuda.is_available)[0].result() == args.rehearse:
        parser.error("Pass --rehearse where PyTorch finds no GPU, and only there.")
    with tempfile.TemporaryDirectory() as scratch:
        if faults := run_all(args, Path(scratch)):
            sys.exit(f"Failed or missed: {', '.join(faults)}.")


if __name__ == "__main__":
    main()
