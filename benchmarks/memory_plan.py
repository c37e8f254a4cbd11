"""Measured working memory against the plan, at published widths: python -m benchmarks.memory_plan [PACK:KIND ...].

Linux only. Each case runs in a process of its own, and the command fails if one lies outside the band.
"""

import argparse
import ctypes
import importlib
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.published_sizes import two_layers, write_published_size
from omnizoo import LLM, SamplingParams
from omnizoo.engine_args import EngineArgs
from omnizoo.startup.config import configure
from omnizoo.types import KINDS, AudioSize, ImageSize, Size

MIB = 1 << 20
BAND = (0.6, 1.0)
_FRAMES = {"num_frames": 4, "width": 640, "height": 480}
LIMITS: dict[str, dict[str, int]] = {
    "qwen2-vl:image": {"width": 896, "height": 896},
    "qwen2-vl:video": _FRAMES,
    "qwen2.5-vl:image": {"width": 896, "height": 896},
    "qwen2.5-vl:video": _FRAMES,
    "qwen2-audio:audio": {"length": 480_000},
    "phi3.5-vision:image": {"width": 1344, "height": 1344},
    "minicpm-v-2.6:image": {"width": 640, "height": 480},
    "minicpm-v-2.6:video": _FRAMES,
    "minicpm-o-2.6:audio": {"length": 480_000},
    "glm-4v:image": {"width": 1120, "height": 1120},
    "smolvlm:image": {"width": 1024, "height": 256},
    "smolvlm:video": _FRAMES,
}
_SMOLVLM = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"


def measure(case: str, folder: Path) -> tuple[int, int]:
    """The rise of the process's peak memory over one request, and what the plan set aside for that request."""
    pack, kind = case.split(":")
    options: dict[str, Any] = {
        **_shallow_model(pack, folder),
        "load_format": "dummy",
        "limit_mm_per_prompt": dict.fromkeys(KINDS, 0) | {kind: {"count": 1, **LIMITS[case]}},
        # These keep the decoder's share small, so that it cannot hide a wrong figure for the encoder.
        "max_num_seqs": 1,
        "max_num_batched_tokens": 64,
        "mm_processor_cache_gb": 0,
    }
    config = configure(EngineArgs(**options))
    (worst,), (cost,) = config.worst_cases.values(), config.sizing.media_costs.values()
    size = max(worst.layouts, key=lambda size: (max(worst.layouts[size].piece_costs), worst.layouts[size].num_rows))
    llm = LLM(**options, max_model_len=worst.num_rows + 128)
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)  # the plan has room for their logits
    if kind == "audio":
        importlib.import_module("librosa.filters")  # the plan counts it among the libraries
    llm.chat([{"role": "user", "content": "Hello."}], params)  # starts the threads and pages in the code
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _status_bytes("VmRSS")
    llm.chat([{"role": "user", "content": [{"type": kind, kind: _noise(size)}, "What is this?"]}], params)
    plan = llm.memory_plan
    cached = plan.encoder_cache_bytes + plan.kv_cache_bytes // plan.kv_cache_tokens * plan.max_model_len
    media = cost.costliest_bytes(plan.max_model_len)
    return _status_bytes("VmHWM") - before, plan.encoder_bytes + media + plan.decoder_bytes + cached


def _shallow_model(pack: str, folder: Path) -> dict[str, Any]:
    if pack == "smolvlm":
        overrides = {section: {"num_hidden_layers": 2} for section in ("text_config", "vision_config")}
        return {"model": _SMOLVLM, "hf_overrides": overrides}
    return {"model": write_published_size(pack, folder, two_layers(pack))}


def _noise(size: Size) -> Any:
    random = np.random.default_rng(0)
    if isinstance(size, AudioSize):
        return random.random(size.num_samples, np.float32) - 0.5, 16000
    if isinstance(size, ImageSize):
        return Image.fromarray(random.integers(256, size=(size.height, size.width, 3), dtype=np.uint8))
    return random.integers(256, size=(size.num_frames, size.height, size.width, 3), dtype=np.uint8)


def _status_bytes(key: str) -> int:
    return int(re.findall(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="PACK:KIND", help=", ".join(LIMITS))
    cases = parser.parse_args().cases or list(LIMITS)
    if unknown := set(cases) - set(LIMITS):
        parser.error(f"unknown case {min(unknown)}")
    if len(cases) > 1:
        return max(
            subprocess.run([sys.executable, "-m", "benchmarks.memory_plan", case]).returncode != 0 for case in cases
        )
    with tempfile.TemporaryDirectory() as folder:
        measured, planned = measure(cases[0], Path(folder))
    is_honest = BAND[0] <= measured / planned <= BAND[1]
    figures = f"{measured / MIB:.0f} of {planned / MIB:.0f} MiB, {measured / planned:.0%}"
    print(f"{cases[0]}: {figures}{'' if is_honest else ', a miss'}")
    return int(not is_honest)


if __name__ == "__main__":
    sys.exit(main())
