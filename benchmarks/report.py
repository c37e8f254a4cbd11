"""The figures as a Markdown table, with what is needed to judge them."""

import os
import platform
import re
from pathlib import Path
from statistics import median

from benchmarks.engines import OURS
from benchmarks.workloads import Measure

Samples = dict[Measure, dict[str, list[float]]]
"""Each repeat's figure, by measure and engine."""

_NOTABLE_FEATURES = ("avx2", "avx512f", "avx512_vnni", "avx512_bf16", "amx_bf16", "asimd", "asimddp", "bf16")


def number(value: float) -> str:
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"


def describe_machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    facts = dict(re.findall(r"^(.+?)\s*: (.*)$", cpuinfo.read_text() if cpuinfo.exists() else "", re.MULTILINE))
    name = facts.get("model name") or platform.processor() or platform.machine()
    present = facts.get("flags", facts.get("Features", "")).split()
    features = " ".join(feature for feature in _NOTABLE_FEATURES if feature in present)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    system = f"{platform.system()} {platform.machine()}, Python {platform.python_version()}"
    return ", ".join(filter(None, [name, f"{cores} cores", features, system]))


def advantage(measure: Measure, ours: list[float], theirs: list[float]) -> float:
    """How many times better we are. Taken repeat by repeat, so that a slow spell of the machine cancels out."""
    return median(a / b if measure.more_is_better else b / a for a, b in zip(ours, theirs, strict=True))


def table(samples: Samples, engines: list[str]) -> str:
    peers = [name for name in engines if name != OURS] if OURS in engines else []
    rows = [["Workload", *engines, *(f"Times better than {peer}" for peer in peers)]]
    for measure, by_engine in samples.items():
        figures = [_summarise(by_engine[name]) for name in engines]
        ratios = [f"{advantage(measure, by_engine[OURS], by_engine[peer]):.2f}" for peer in peers]
        rows.append([f"{measure.label}, {measure.unit}", *figures, *ratios])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)


def _summarise(values: list[float]) -> str:
    spread = f" ({number(min(values))} to {number(max(values))})" if len(values) > 1 else ""
    return number(median(values)) + spread
