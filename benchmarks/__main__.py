"""Measure omnizoo beside its peers. The report goes to stdout, and progress to stderr."""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks import chart, pages, report, transcription
from benchmarks.entrants import NO_DRAFTS, PAGE_FOLDER, Entrant, list_entrants, list_page_entrants
from benchmarks.inputs import MODEL, PAGE_MODEL, Inputs
from benchmarks.process import ROOT, BenchmarkError, EngineProcess, isolation
from benchmarks.results import Record, Results
from benchmarks.workloads import WORKLOADS, Figures, cold_start, first_call, wake, warm_up
from omnizoo.cli.bench import describe_machine

_STARTED = time.monotonic()
_WORKLOAD_NAMES = [*WORKLOADS, "W7"]


def workload_name(text: str) -> str:
    return "W3" if text.upper() == "W4" else text.upper()


def engine_names(peers: Path | None) -> list[str]:
    return ["default", *list_page_entrants("", peers)]


def read_repeats(text: str) -> dict[str, int]:
    name, _, count = text.rpartition("=")
    if not count.isdecimal() or int(count) < 1 or (name and workload_name(name) not in _WORKLOAD_NAMES):
        raise argparse.ArgumentTypeError(f"{text!r} is neither a count of at least 1 nor like W2=1")
    return dict.fromkeys([workload_name(name)] if name else _WORKLOAD_NAMES, int(count))


def read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--peers", type=Path, default=os.environ.get("OMNIZOO_PEERS") or None, help="Default: $OMNIZOO_PEERS.")
    add("--engines", nargs="+", default=["default"], metavar="NAME", help=", ".join(engine_names(Path())))
    add("--workloads", nargs="*", type=workload_name, choices=_WORKLOAD_NAMES, help="W3 has W4. W7 needs --pages.")
    add("--pages", nargs="+", type=Path, metavar="PATH", help=f"PDFs, or the folder of {', '.join(pages.DOCUMENTS)}.")
    add("--page-tokens", type=int, default=2048, metavar="N", help="Cut a page's answer off here. Default: 2048.")
    add("--repeats", nargs="+", type=read_repeats, default=[], metavar="[W=]N", help="Such as 3 W2=1. Default: 3.")
    add("--no-limits", action="store_true", help="Do not measure the machine's bandwidth and GEMM rates.")
    add("--save", type=Path, metavar="JSON", help="Write the results here, after every figure.")
    add("--load", nargs="+", type=Path, metavar="JSON", help="Measure nothing: merge these runs and report them.")
    add("--chart", type=Path, metavar="SVG", help="Draw the results here.")
    transcription.add_arguments(parser)
    arguments = parser.parse_args()
    if arguments.workloads is None:
        arguments.workloads = _WORKLOAD_NAMES if arguments.pages else list(WORKLOADS)
    if ("W7" in arguments.workloads) != bool(arguments.pages):
        parser.error("W7 and --pages go together")
    if NO_DRAFTS in arguments.engines and not arguments.pages:
        parser.error(f"{NO_DRAFTS} runs only W7, which needs --pages")
    if arguments.page_tokens < 1:
        parser.error("--page-tokens is at least 1")
    return arguments


def note(message: str) -> None:
    print(f"[{time.monotonic() - _STARTED:4.0f} s] {message}", file=sys.stderr)


def find_model(model: str, peers: Path | None, folder: str) -> str:
    if peers and (peers / folder / "hf").is_dir():
        return str(peers / folder / "hf")
    return snapshot_download(model, allow_patterns=["*.json", "*.jinja", "*.txt", "*.safetensors"])


def choose_entrants(names: list[str], known: dict[str, Entrant]) -> list[Entrant]:
    chosen = []
    for name, entrant in known.items():
        if name not in names and not ("default" in names and entrant.is_default):
            continue
        if not (missing := entrant.missing):
            chosen.append(entrant)
        elif name in names:
            raise BenchmarkError(f"{name} needs {missing[0]}. benchmarks/install_peers.py installs it.")
        else:
            note(f"{name} is left out: there is no {missing[0]}.")
    return chosen


class Run:
    """Each engine starts once for a model, and stays. One that fails is dropped, and the others go on."""

    def __init__(self, folder: Path, file: Path | None) -> None:
        self.results = Results(machine=describe_machine(), is_isolated=bool(isolation()))
        self._folder, self._file = folder, file
        self._processes: list[EngineProcess] = []
        self._save()

    def measure_limits(self) -> None:
        done = subprocess.run([sys.executable, "-m", "benchmarks.limits"], stdout=subprocess.PIPE, cwd=ROOT)
        if done.returncode:
            note("The machine's limits could not be measured.")
        else:
            self.results.rates = json.loads(done.stdout)
            self._save()

    def measure_workloads(self, entrants: list[Entrant], repeats: dict[str, int]) -> None:
        def prepare(process: EngineProcess) -> None:
            figures = cold_start(process, call)
            warm_up(process, Inputs("warm", self._folder))
            self._record(process.entrant.name, figures if "W5" in repeats else {})

        call = first_call(Inputs("start", self._folder))
        with self._started(entrants, prepare):
            for repeat in range(1, max(repeats.values()) + 1):
                for workload, count in repeats.items():
                    if repeat > count or (workload, repeat) == ("W5", 1):  # each engine's own start was its first W5
                        continue
                    for process in self._turns(repeat):
                        with self._dropped_on_failure(process):
                            inputs = Inputs(f"{workload} {repeat}", self._folder)
                            wake(process, inputs)
                            self._record(process.entrant.name, WORKLOADS[workload](process, inputs))

    def measure_pages(self, entrants: list[Entrant], given: list[pages.Page], repeats: int) -> None:
        with self._started(entrants, lambda process: pages.warm_up(process, Inputs("warm", self._folder))):
            for repeat in range(1, repeats + 1):
                for process in self._turns(repeat):
                    with self._dropped_on_failure(process):
                        pages.warm_up(process, Inputs(f"W7 {repeat}", self._folder))  # as `wake` does
                        name, (figures, conversions) = process.entrant.name, pages.convert(process, given)
                        for each in conversions if repeat == 1 else ():
                            note(f"{each.page}, {name}: {each.num_new_tokens} tokens, from {each.opening!r}")
                        self.results.records[name].conversions += conversions
                        self._record(name, figures)

    @contextmanager
    def _started(self, entrants: list[Entrant], prepare: Callable[[EngineProcess], None]) -> Iterator[None]:
        self._processes = [EngineProcess(entrant) for entrant in entrants]
        with ExitStack() as stack:
            for process in self._turns(1):
                entrant = process.entrant
                record = self.results.records.setdefault(entrant.name, Record(is_quantised=entrant.is_quantised))
                with self._dropped_on_failure(process):
                    prepare(stack.enter_context(process))
                    if not record.version:
                        vars(record).update(vars(process.description))
                    note(f"{entrant.name} is ready, in {process.description.precision}")
            yield

    def _turns(self, repeat: int) -> list[EngineProcess]:
        """The order turns round with each repeat, so that a machine that drifts favours none."""
        return self._processes[:: 1 if repeat % 2 else -1]

    def _record(self, name: str, figures: Figures) -> None:
        for measure, value in figures.items():
            self.results.records[name].samples.setdefault(measure.label, []).append(value)
            note(f"{measure.label}, {name}: {report.number(value)} {measure.unit}")
        self._save()

    @contextmanager
    def _dropped_on_failure(self, process: EngineProcess) -> Iterator[None]:
        try:
            yield
        except BenchmarkError as error:
            self._processes.remove(process)
            process.close()
            note(f"{process.entrant.name} is dropped. {error}")
            self.results.records[process.entrant.name].failure = str(error).splitlines()[0]
            self._save()

    def _save(self) -> None:
        if self._file:
            self.results.save(self._file)


def measure(arguments: argparse.Namespace) -> Results:
    peers = arguments.peers and arguments.peers.absolute()
    if peers and not peers.is_dir():
        raise BenchmarkError(f"There is no folder {peers}. benchmarks/install_peers.py makes one.")
    known = engine_names(peers)
    if unknown := [name for name in arguments.engines if name not in known]:
        raise BenchmarkError(f"No engine is called {unknown[0]}. Choose from {', '.join(known)}; most need --peers.")
    counts = dict.fromkeys(_WORKLOAD_NAMES, 3)
    for given in sorted(arguments.repeats, key=len, reverse=True):  # the general count first
        counts |= given
    repeats = {workload: counts[workload] for workload in WORKLOADS if workload in arguments.workloads}
    with tempfile.TemporaryDirectory() as scratch:
        # Whatever is missing shows before the first measurement.
        if arguments.pages:
            given_pages = pages.read_pages(arguments.pages, arguments.page_tokens, Path(scratch))
            page_model = find_model(PAGE_MODEL, peers, PAGE_FOLDER)
            page_entrants = choose_entrants(arguments.engines, list_page_entrants(page_model, peers))
        if repeats:
            entrants = choose_entrants(arguments.engines, list_entrants(find_model(MODEL, peers, "models"), peers))
        run = Run(Path(scratch), arguments.save)
        if not arguments.no_limits:
            run.measure_limits()
        if repeats:
            run.measure_workloads(entrants, repeats)
        if arguments.pages:
            run.measure_pages(page_entrants, given_pages, counts["W7"])
    return run.results


def main() -> int:
    arguments = read_arguments()
    failed = bool(arguments.workloads or not arguments.speech) and report_workloads(arguments)
    if arguments.speech:
        print(transcription.measure(arguments))
    return int(failed)


def report_workloads(arguments: argparse.Namespace) -> bool:
    """Whether any engine failed."""
    results = Results.load_merged(arguments.load) if arguments.load else measure(arguments)
    print(report.write(results))
    if arguments.save:
        results.save(arguments.save)
    if arguments.chart:
        arguments.chart.write_text(chart.draw(results), encoding="utf-8")
    return any(record.failure for record in results.records.values())


def exit_with(command: Callable[[], int]) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the engines end too
    try:
        sys.exit(command())
    except (BenchmarkError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    exit_with(main)
