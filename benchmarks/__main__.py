"""Measure omnizoo beside its peers. The report goes to stdout, and progress to stderr."""

import argparse
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks import engines, report
from benchmarks.inputs import MODEL, Inputs
from benchmarks.process import BenchmarkError, EngineProcess
from benchmarks.workloads import WORKLOADS, warm_up


def read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--workloads", nargs="+", type=str.upper, choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--engines", nargs="+", choices=engines.NAMES, default=list(engines.NAMES))
    parser.add_argument("--repeats", type=int, default=3, help="Default: %(default)s.")
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    return arguments


def measure(processes: list[EngineProcess], workloads: list[str], repeats: int, folder: Path) -> report.Samples:
    for process in processes:
        warm_up(process, Inputs("warm-up", folder))
    samples: report.Samples = defaultdict(lambda: defaultdict(list))
    for repeat in range(1, repeats + 1):
        for workload in workloads:
            # The engines take turns, and turns at going first, so that a machine that drifts favours none.
            for process in processes if repeat % 2 else reversed(processes):
                for kind, value in WORKLOADS[workload](process, Inputs(f"{workload} {repeat}", folder)).items():
                    samples[kind][process.name].append(value)
                    figure = f"{report.number(value)} {kind.unit}"
                    print(f"[{repeat}/{repeats}] {kind.label}, {process.name}: {figure}", file=sys.stderr)
    return samples


def main() -> None:
    arguments = read_arguments()
    names, workloads = list(dict.fromkeys(arguments.engines)), sorted(set(arguments.workloads))
    model_folder = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        processes = [stack.enter_context(EngineProcess(name, model_folder)) for name in names]
        samples = measure(processes, workloads, arguments.repeats, folder)
    print(report.table(samples, names), end="\n\n")
    print(f"- Repeats: {arguments.repeats}; a cell is the median (least to most)")
    print(f"- Model: {MODEL}")
    print(f"- Machine: {report.describe_machine()}")
    for process in processes:
        print(f"- {process.name} {process.description}")


if __name__ == "__main__":
    try:
        main()
    except BenchmarkError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
