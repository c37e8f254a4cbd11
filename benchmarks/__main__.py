"""Measure omnizoo beside its peers. The report goes to stdout, and progress to stderr."""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks import chart, report, transcription
from benchmarks.entrants import BASELINE, OURS, Entrant, list_entrants
from benchmarks.inputs import MODEL, Inputs
from benchmarks.process import ROOT, BenchmarkError, EngineProcess, isolation
from benchmarks.results import Record, Results
from benchmarks.workloads import WORKLOADS, Figures, cold_start, first_call, warm_up
from omnizoo.cli.bench import describe_machine

_STARTED = time.monotonic()


def workload_name(text: str) -> str:
    return "W3" if text.upper() == "W4" else text.upper()


def read_repeats(text: str) -> dict[str, int]:
    name, _, count = text.rpartition("=")
    if not count.isdecimal() or int(count) < 1 or (name and workload_name(name) not in WORKLOADS):
        raise argparse.ArgumentTypeError(f"{text!r} is neither a count of at least 1 nor like W2=1")
    return dict.fromkeys([workload_name(name)] if name else WORKLOADS, int(count))


def read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--peers", type=Path, default=os.environ.get("OMNIZOO_PEERS") or None, help="Default: $OMNIZOO_PEERS.")
    add("--engines", nargs="+", metavar="NAME", help=", ".join(list_entrants("", Path())))
    add("--workloads", nargs="*", type=workload_name, choices=WORKLOADS, default=list(WORKLOADS), help="W3 has W4.")
    add("--repeats", nargs="+", type=read_repeats, default=[], metavar="[W=]N", help="Such as 3 W2=1. Default: 3.")
    add("--no-limits", action="store_true", help="Do not measure the machine's bandwidth and GEMM rates.")
    add("--save", type=Path, metavar="JSON", help="Write the results here, after every figure.")
    add("--load", nargs="+", type=Path, metavar="JSON", help="Measure nothing: merge these runs and report them.")
    add("--chart", type=Path, metavar="SVG", help="Draw the results here.")
    transcription.add_arguments(parser)
    return parser.parse_args()


def note(message: str) -> None:
    print(f"[{time.monotonic() - _STARTED:4.0f} s] {message}", file=sys.stderr)


def choose_entrants(names: list[str] | None, peers: Path | None) -> list[Entrant]:
    if peers and not peers.is_dir():
        raise BenchmarkError(f"There is no folder {peers}. benchmarks/install_peers.py makes one.")
    if peers and (peers / "models/hf").is_dir():
        model = str(peers.absolute() / "models/hf")
    else:
        model = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    known = list_entrants(model, peers and peers.absolute())
    chosen = []
    for name in dict.fromkeys(names or [name for name in known if known[name].is_default]):
        if name not in known:
            raise BenchmarkError(f"No engine is called {name}. Choose from {', '.join(known)}; most need --peers.")
        if not (missing := known[name].missing):
            chosen.append(known[name])
        elif names:
            raise BenchmarkError(f"{name} needs {missing[0]}. benchmarks/install_peers.py installs it.")
        else:
            note(f"{name} is left out: there is no {missing[0]}.")
    return chosen


class Run:
    """Each engine starts once and stays. One that fails is dropped, and the others go on."""

    def __init__(self, folder: Path, stack: ExitStack, file: Path | None) -> None:
        self.results = Results(machine=describe_machine(), is_isolated=bool(isolation()))
        self._folder, self._stack, self._file = folder, stack, file
        self._processes: list[EngineProcess] = []
        self._save()

    def measure_limits(self) -> None:
        done = subprocess.run([sys.executable, "-m", "benchmarks.limits"], stdout=subprocess.PIPE, cwd=ROOT)
        if done.returncode:
            note("The machine's limits could not be measured.")
        else:
            self.results.rates = json.loads(done.stdout)
            self._save()

    def start(self, entrant: Entrant, is_timed: bool) -> None:
        self.results.records[entrant.name] = Record(is_quantised=entrant.is_quantised)
        inputs, process = Inputs("start", self._folder), EngineProcess(entrant)
        call = first_call(inputs)
        try:
            figures = cold_start(self._stack.enter_context(process), call)
            warm_up(process, inputs)
        except BenchmarkError as error:
            self._drop(process, error)
            return
        self.results.records[entrant.name] = Record(is_quantised=entrant.is_quantised, **asdict(process.description))
        self._processes.append(process)
        note(f"{entrant.name} is ready, in {process.description.precision}")
        self._record(entrant.name, figures if is_timed else {})

    def take_turns(self, workload: str, repeat: int) -> None:
        # The order turns round with each repeat, so that a machine that drifts favours none.
        for process in self._processes[:: 1 if repeat % 2 else -1]:
            name = process.entrant.name
            # Each engine's own start was its first W5. Only those that W5's target compares start again.
            if workload == "W5" and (repeat == 1 or name not in (*OURS, BASELINE)):
                continue
            try:
                self._record(name, WORKLOADS[workload](process, Inputs(f"{workload} {repeat}", self._folder)))
            except BenchmarkError as error:
                self._processes.remove(process)
                self._drop(process, error)

    def _record(self, name: str, figures: Figures) -> None:
        for measure, value in figures.items():
            self.results.records[name].samples.setdefault(measure.label, []).append(value)
            note(f"{measure.label}, {name}: {report.number(value)} {measure.unit}")
        self._save()

    def _drop(self, process: EngineProcess, error: BenchmarkError) -> None:
        process.close()
        note(f"{process.entrant.name} is dropped. {error}")
        self.results.records[process.entrant.name].failure = str(error).splitlines()[0]
        self._save()

    def _save(self) -> None:
        if self._file:
            self.results.save(self._file)


def measure(arguments: argparse.Namespace) -> Results:
    repeats = dict.fromkeys(WORKLOADS, 3)
    for given in sorted(arguments.repeats, key=len, reverse=True):  # the general count first
        repeats |= given
    entrants = choose_entrants(arguments.engines, arguments.peers)
    with ExitStack() as stack:
        run = Run(Path(stack.enter_context(tempfile.TemporaryDirectory())), stack, arguments.save)
        if not arguments.no_limits:
            run.measure_limits()
        for entrant in entrants:
            run.start(entrant, is_timed="W5" in arguments.workloads)
        for repeat in range(1, max(repeats.values()) + 1):
            for workload in WORKLOADS:
                if workload in arguments.workloads and repeat <= repeats[workload]:
                    run.take_turns(workload, repeat)
    return run.results


def main() -> int:
    arguments = read_arguments()
    failed = bool(arguments.workloads or not arguments.speech) and report_workloads(arguments)
    if arguments.speech:
        print(transcription.measure(arguments))
    return int(failed)


def report_workloads(arguments: argparse.Namespace) -> bool:
    """Whether any engine failed."""
    results, *later_runs = map(Results.load, arguments.load) if arguments.load else [measure(arguments)]
    for later in later_runs:
        results.merge(later)
    print(report.write(results))
    if arguments.save:
        results.save(arguments.save)
    if arguments.chart:
        arguments.chart.write_text(chart.draw(results), encoding="utf-8")
    return any(record.failure for record in results.records.values())


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the engines end too
    try:
        sys.exit(main())
    except (BenchmarkError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
