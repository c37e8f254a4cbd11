"""A pytest plugin for check.py. Each outcome is in its part's log at once, since a run may be cut off."""

import os
import time
from collections import Counter, defaultdict
from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption("--logs", type=Path, help="the folder for each part's log")


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(_Logs(config.getoption("logs")))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """After a kernel's fault every later test of the process would fail. pytest-xdist replaces a worker that ends."""
    import torch

    result = yield
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError as error:
        if hasattr(item.config, "workerinput"):
            os._exit(1)
        pytest.exit(f"{item.nodeid} left CUDA unusable: {error}", 1)
    return result


class _Logs:
    def __init__(self, folder):
        self._folder, self._start = folder, time.perf_counter()
        self._outcomes, self._seconds, self._ends = defaultdict(Counter), Counter(), {}

    def pytest_collectreport(self, report):
        if report.failed:
            self._note(report, 0)

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self._note(report, report.duration)

    def pytest_unconfigure(self):
        for part, outcomes in self._outcomes.items():
            counts = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.items())
            print(f"{part}: {counts}; {self._seconds[part]:.0f} s of tests, over after {self._ends[part]:.0f} s")

    def _note(self, report, seconds):
        file = Path(report.nodeid.partition("::")[0])
        part = "kernels" if file.parent.name == "triton" else file.stem
        self._outcomes[part][report.outcome] += 1
        self._seconds[part] += seconds
        self._ends[part] = time.perf_counter() - self._start
        lines = [f"[{self._ends[part]:4.0f} s] {report.outcome} in {seconds:.1f} s: {report.nodeid}"]
        lines += [report.longreprtext * (not report.passed), report.caplog[-4000:] * report.failed]
        lines.append(report.capstdout[-2000:])
        with (self._folder / f"{part}.log").open("a", encoding="utf-8") as log:
            print(*filter(None, map(str.rstrip, lines)), sep="\n", file=log)
        if report.failed:
            print(f"\n{lines[0]}\n{report.longreprtext[-1500:]}", flush=True)
