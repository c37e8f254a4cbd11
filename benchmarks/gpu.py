"""Qwen2-VL-2B's sizes with dummy weights on a GPU, beside transformers. tests/gpu/check.py runs it."""

import argparse
import gc
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image

from benchmarks.inputs import Inputs
from benchmarks.published_sizes import PACKS, write_published_size
from omnizoo import LLM, SamplingParams

BANDWIDTH_TARGET = 0.7
THROUGHPUT_TARGET = 5
PROMPT = "<|im_start|>user\n<|vision_start|><|image_pad|><|vision_end|>Describe it.<|im_end|>\n<|im_start|>assistant\n"


@dataclass(frozen=True, kw_only=True)
class Workload:
    device: str
    dtype: str
    num_requests: int
    side: int
    num_new_tokens: int
    num_runs: int


FULL = Workload(device="cuda", dtype="bfloat16", num_requests=64, side=448, num_new_tokens=128, num_runs=3)
REHEARSAL = Workload(device="cpu", dtype="float32", num_requests=2, side=56, num_new_tokens=3, num_runs=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU at tiny sizes, judging no speed")
    work = REHEARSAL if parser.parse_args().rehearse else FULL
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_published_size("qwen2-vl", Path(scratch, "model")) if work is FULL else PACKS / "qwen2-vl/files"
        inputs = Inputs("gpu", Path(scratch))
        # New pictures for each run, the warm-up too, so that no cache helps.
        batches = [
            [Image.open(inputs.image(work.side)).convert("RGB") for _ in range(work.num_requests)]
            for _ in range(work.num_runs + 1)
        ]
        step_seconds, our_seconds, prompt_ids = time_omnizoo(folder, work, batches)
        gc.collect()
        torch.cuda.empty_cache()
        their_seconds, step_bytes = time_transformers(folder, work, batches, prompt_ids)
    limit, source = bandwidth_limit(work.device)
    share, ratio = step_bytes / step_seconds / limit, their_seconds / our_seconds
    print(f"{_device_name(work.device)}, {work.dtype}, transformers {transformers.__version__}")
    print(
        f"Decoding one sequence: {1 / step_seconds:.1f} tokens/s, reading {step_bytes / 1e9:.3g} GB a token: "
        f"{share:.0%} of {limit / 1e9:.0f} GB/s ({source}). Target: {BANDWIDTH_TARGET:.0%}."
    )
    print(
        f"{work.num_requests} image requests of {len(prompt_ids)} + {work.num_new_tokens} tokens: {our_seconds:.2f} s, "
        f"transformers {their_seconds:.2f} s: {ratio:.2f} times its throughput. Target: {THROUGHPUT_TARGET}."
    )
    if work is REHEARSAL:
        print("A rehearsal: these figures mean nothing, and are not held to the targets.")
    elif share < BANDWIDTH_TARGET or ratio < THROUGHPUT_TARGET:
        sys.exit("A target was missed.")


def time_omnizoo(folder: Path, work: Workload, batches: list[list[Image.Image]]) -> tuple[float, float, list[int]]:
    """Seconds for a step of one sequence and for a batch, and a prompt's tokens."""
    llm = LLM(
        str(folder),
        load_format="dummy",
        kernels="triton",
        device=work.device,
        dtype=work.dtype,
        max_model_len=2048,
        max_num_batched_tokens=8192,
        limit_mm_per_prompt={"image": {"count": 1, "width": work.side, "height": work.side}, "video": 0},
    )

    def generate(prompts: list[Any], count: int) -> list[int]:
        params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
        outputs = llm.generate(prompts, params, use_tqdm=False)
        assert all(len(output.outputs[0].token_ids) == count for output in outputs)
        return list(outputs[0].prompt_token_ids)

    def about(images: list[Image.Image]) -> list[Any]:
        return [{"prompt": PROMPT, "multi_modal_data": {"image": image}} for image in images]

    first = _median_seconds(lambda _: generate(["Hello"], 1), batches)
    whole = _median_seconds(lambda _: generate(["Hello"], 1 + work.num_new_tokens), batches)
    seconds = _median_seconds(lambda images: generate(about(images), work.num_new_tokens), batches)
    prompt_ids = generate(about(batches[0][:1]), 1)
    llm.shutdown()
    return (whole - first) / work.num_new_tokens, seconds, prompt_ids


def time_transformers(
    folder: Path, work: Workload, batches: list[list[Image.Image]], prompt_ids: list[int]
) -> tuple[float, int]:
    """Seconds for a batch, given to one `generate`, and the bytes of weights that a decoding step must read."""
    transformers.logging.set_verbosity_error()
    config, dtype = transformers.AutoConfig.from_pretrained(folder), getattr(torch, work.dtype)
    with torch.device(work.device):
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=dtype).eval()
    model.generation_config.eos_token_id = None
    processor = transformers.Qwen2VLImageProcessor.from_pretrained(folder)

    def generate(images: list[Image.Image]) -> None:
        ids = torch.tensor([prompt_ids] * len(images), device=work.device)
        with torch.inference_mode():
            answers = model.generate(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                mm_token_type_ids=(ids == config.image_token_id).int(),
                **processor(images=images, return_tensors="pt").to(work.device),
                do_sample=False,
                max_new_tokens=work.num_new_tokens,
            ).tolist()
        assert len(answers[0]) == len(prompt_ids) + work.num_new_tokens

    read = [*model.model.language_model.layers.parameters(), model.lm_head.weight]
    return _median_seconds(generate, batches), sum(weight.nbytes for weight in read)


def bandwidth_limit(device: str) -> tuple[float, str]:
    """Bytes a second, and how that is known."""
    card: Any = torch.cuda.get_device_properties(device) if device == "cuda" else None
    if getattr(card, "memory_clock_rate", 0):  # in kHz, with two transfers a cycle
        return 2 * card.memory_clock_rate * 1e3 * card.memory_bus_width / 8, "the card's memory clock and bus"
    source = torch.ones(1 << (30 if card else 22), dtype=torch.uint8, device=device)
    target = torch.empty_like(source)
    seconds = _median_seconds(lambda _: [target.copy_(source) for _ in range(20)][-1][0].item(), [[]] * 4)
    return 20 * 2 * source.nbytes / seconds, "a measured copy"


def _median_seconds(run: Callable[[list[Image.Image]], object], batches: list[list[Image.Image]]) -> float:
    """The first batch only warms up."""
    seconds = []
    for batch in batches:
        start = time.perf_counter()
        run(batch)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])


def _device_name(device: str) -> str:
    return torch.cuda.get_device_name() if device == "cuda" else "CPU"
