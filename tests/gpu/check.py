"""Check the GPU path from a bare checkout, with no network and no install step: python tests/gpu/check.py

It runs the kernel tests, the conformance and quantised packs, and a benchmark against transformers. Any may fail it.
"""

import argparse
import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PARTS = ("kernels", "packs", "benchmark")
_REHEARSED = "(shrinking or smallest) and (qwen2-vl or qwen2-audio) or (quantised_experts and fp8)"


def commands(rehearse):
    pytest = ["-m", "pytest", "-p", "gpu.checkout", "-p", "no:cacheprovider", "-q", "-rsfE"]
    benchmark = "import gpu.checkout; from benchmarks.gpu import main; main()"
    return {
        "kernels": [*pytest, "tests/triton"],
        "packs": [*pytest, "tests/gpu/packs.py", "-v", *(["-k", _REHEARSED] if rehearse else [])],
        "benchmark": ["-c", benchmark, *(["--rehearse"] if rehearse else [])],
    }


def environment(rehearse):
    folders = [ROOT / "core", *sorted(ROOT.glob("plugins/*")), ROOT / "tests", ROOT]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [*map(str, folders), os.environ.get("PYTHONPATH")])),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "TRITON_INTERPRET": "1" if rehearse else "0",
        **({"CUDA_VISIBLE_DEVICES": ""} if rehearse else {}),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="run just these parts")
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU at tiny sizes, judging no speed")
    args = parser.parse_args()
    if not (args.rehearse or import_module("torch").cuda.is_available()):
        parser.error("PyTorch finds no GPU. Pass --rehearse to try the script on the CPU.")
    print(", ".join(f"{name} {import_module(name).__version__}" for name in ("torch", "triton", "PIL")))
    failed = []
    for part in args.only:
        print(f"\n== {part} ==", flush=True)
        command = [sys.executable, *commands(args.rehearse)[part]]
        if subprocess.run(command, cwd=ROOT, env=environment(args.rehearse), check=False).returncode:
            failed.append(part)
    print("\n" + ", ".join(f"{part}: {'FAILED' if part in failed else 'passed'}" for part in args.only))
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
