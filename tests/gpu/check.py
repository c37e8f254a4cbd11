"""Check the GPU path from a bare checkout, with no network and no install step: python tests/gpu/check.py"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# These share one set of workers, the slowest tests first.
SMALL_PARTS = ("packs", "bfloat16", "steps", "quantised", "kernels")
PARTS = (*SMALL_PARTS, "published", "card", "benchmark")
SMALL_WORKER_BYTES, PUBLISHED_WORKER_BYTES = 1.2 * 2**30, 15.6 * 2**30
"""Of the card, with CUDA's own share."""
_KERNELS = ["tests/triton", "--ignore=tests/triton/test_compiling.py", "--ignore=tests/triton/test_packs.py"]
# These take up to 16 GiB, which PyTorch then keeps, so they would starve the other workers.
_HUGE = [
    "tests/triton/test_cache.py::test_pages_beyond_32_bits",
    "tests/triton/test_delta_net.py::test_slots_beyond_32_bits",
]
_TESTS = {"kernels": [*_KERNELS, *(f"--deselect={test}" for test in _HUGE)], "card": ["tests/gpu/card.py", *_HUGE]}
_REHEARSED = "qwen2-vl or interpreted or test_operations.py or card.py"


def share_out(parts, cores, memory):
    """Groups of parts that run side by side, each with its number of workers."""
    small, groups = [part for part in SMALL_PARTS if part in parts], []
    if "published" in parts:
        room = memory - bool(small) * cores * 3 // 4 * SMALL_WORKER_BYTES
        workers = max(1, min(int(room / PUBLISHED_WORKER_BYTES), cores // 3 if small else cores))
        groups.append((["published"], workers))
        cores, memory = cores - workers, memory - workers * PUBLISHED_WORKER_BYTES
    return [*groups, (small, max(1, min(cores, int(memory / SMALL_WORKER_BYTES))))] if small else groups


def stages(args, memory):
    """Each stage's commands, by name. A stage starts when the one before it is over."""
    in_parallel = args.workers > 1 and not args.rehearse
    if in_parallel:
        groups = share_out(args.only, args.workers, memory)
        yield {" ".join(parts): pytest_command(parts, workers, args) for parts, workers in groups}
    for part in PARTS[-2:] if in_parallel else PARTS:
        if part in args.only:
            yield {part: benchmark_command(args) if part == "benchmark" else pytest_command([part], 0, args)}


def pytest_command(parts, workers, args):
    command = ["-m", "pytest", "-p", "gpu.checkout", "-p", "gpu.logs", "-p", "no:cacheprovider", "-qq", "--tb=short"]
    command += ["--no-summary", "--continue-on-collection-errors", "-o", "faulthandler_timeout=180"]
    command += [f"--logs={args.output}", *(["-p", "xdist.plugin", f"-n{workers}", "--maxschedchunk=1"] * bool(workers))]
    # Float16 takes the paths of bfloat16, and would be half as much again to compile.
    is_brief = not (args.rehearse or os.environ.get("OMNIZOO_TEST_ALL_CASES"))
    chosen = [args.k or _REHEARSED * args.rehearse, "bfloat16 or not float16" * is_brief]
    command += ["-k", " and ".join(f"({words})" for words in chosen if words)]
    return command + [path for part in parts for path in _TESTS.get(part, [f"tests/gpu/{part}.py"])]


def benchmark_command(args):
    program = "import gpu.checkout; from benchmarks.gpu import main; main()"
    return ["-c", program, f"--output={args.output}", *["--rehearse"] * args.rehearse]


def environment(rehearse, is_benchmark):
    folders = [ROOT / "core", *sorted(ROOT.glob("plugins/*")), ROOT / "tests", ROOT]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [*map(str, folders), os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "TRITON_INTERPRET": "1" if rehearse else "0",
        **({"CUDA_VISIBLE_DEVICES": ""} if rehearse else {}),
        **({} if is_benchmark else {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "RAYON_NUM_THREADS": "1"}),
    }


def read_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    cores = min(len(os.sched_getaffinity(0)), 16) if find_spec("xdist") else 1
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="run just these parts")
    parser.add_argument("-k", help="and just the tests that match, as in pytest")
    parser.add_argument("--output", help="the folder for each part's log and the profile, instead of a temporary one")
    parser.add_argument("--workers", type=int, default=cores, help="the most tests at once")
    parser.add_argument("--rehearse", action="store_true", help="run a few tests on the CPU, and judge no speed")
    args = parser.parse_args()
    if int((pillow := import_module("PIL").__version__).split(".")[0]) < 13:
        parser.error(f"The packs' values need Pillow 13, and {pillow} resizes differently. Run: pip install -U pillow")
    if args.workers > 1 and not find_spec("xdist"):
        parser.error("Several workers need pytest-xdist. Install it, or leave --workers out.")
    if not (args.rehearse or import_module("torch").cuda.is_available()):
        parser.error("PyTorch finds no GPU. Pass --rehearse to try the script on the CPU.")
    args.output = Path(args.output or tempfile.mkdtemp(prefix="omnizoo-gpu-")).resolve()
    return args


def main():
    args, torch = read_arguments(), import_module("torch")
    args.output.mkdir(parents=True, exist_ok=True)
    card = None if args.rehearse else torch.cuda.get_device_properties(0)
    versions = ", ".join(f"{name} {import_module(name).__version__}" for name in ("torch", "triton", "PIL"))
    print(f"{card.name if card else 'CPU'}, {versions}. Logs go to {args.output}.")
    # pytest's 5 says that no test was chosen.
    passing, verdicts = (0, 5) if args.k else (0,), []
    for stage in stages(args, card and card.total_memory):
        start, running = time.perf_counter(), {}
        for name, command in stage.items():
            print(f"\n== {name} ==", flush=True)
            settings = environment(args.rehearse, name == "benchmark")
            running[name] = subprocess.Popen([sys.executable, *command], cwd=ROOT, env=settings)
        verdicts += [(name, process.wait() in passing) for name, process in running.items()]
        print(f"That took {time.perf_counter() - start:.0f} s.", flush=True)
    print("\n" + "\n".join(f"{name}: {'passed' if passed else 'FAILED'}" for name, passed in verdicts))
    return not all(passed for _, passed in verdicts)


if __name__ == "__main__":
    sys.exit(main())
