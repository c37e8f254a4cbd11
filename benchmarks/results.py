"""A run's figures, as they are saved, read back and merged."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median
from typing import Self

from benchmarks.entrants import OURS
from benchmarks.pages import Conversion
from benchmarks.process import BenchmarkError
from benchmarks.workloads import Measure


@dataclass(kw_only=True)
class Record:
    """One entrant's."""

    is_quantised: bool
    version: str = ""
    precision: str = ""
    settings: str = ""
    samples: dict[str, list[float]] = field(default_factory=dict)
    """Each repeat's figure, by the measure's label."""
    conversions: list[Conversion] = field(default_factory=list)
    """Of W7's pages, in all repeats."""
    failure: str | None = None


@dataclass(kw_only=True)
class Results:
    machine: str
    is_isolated: bool
    num_runs: int = 1
    records: dict[str, Record] = field(default_factory=dict)
    rates: dict[str, dict[str, float]] = field(default_factory=dict)
    """What `benchmarks.limits` measured, by resource and method."""

    def figure(self, name: str, measure: Measure) -> float | None:
        samples = self.records[name].samples.get(measure.label) if name in self.records else None
        return median(samples) if samples else None

    def best(self, names: Iterable[str], measure: Measure) -> str | None:
        figures = {name: figure for name in names if (figure := self.figure(name, measure))}
        return (max if measure.more_is_better else min)(figures, key=figures.__getitem__, default=None)

    def merge(self, later: Self) -> None:
        """Later figures replace earlier ones, engine by engine and measure by measure. The best rates are kept."""
        if later.machine != self.machine:
            raise BenchmarkError(f"These runs are of different machines: {self.machine}, and {later.machine}.")
        self.is_isolated &= later.is_isolated
        self.num_runs += later.num_runs
        for name, record in later.records.items():
            earlier = self.records.get(name)
            if earlier and not record.samples and not record.conversions:
                earlier.failure = record.failure
            else:
                record.samples = (earlier.samples if earlier else {}) | record.samples
                record.conversions = record.conversions or (earlier.conversions if earlier else [])
                self.records[name] = record
        self.records = {name: self.records[name] for name in OURS if name in self.records} | self.records
        for resource, by_method in later.rates.items():
            best = self.rates.setdefault(resource, {})
            best |= {method: max(rate, best.get(method, 0)) for method, rate in by_method.items()}

    def save(self, path: Path) -> None:
        partial = path.with_name(path.name + ".partial")
        partial.write_text(json.dumps(asdict(self), indent=1) + "\n", encoding="utf-8")
        partial.replace(path)

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            saved = json.loads(path.read_text(encoding="utf-8"))
            records = {name: Record(**values) for name, values in saved["records"].items()}
            for name, record in records.items():
                record.conversions = [Conversion(**each) for each in saved["records"][name].get("conversions", [])]
            return cls(**saved | {"records": records})
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise BenchmarkError(f"{path} is not a file that --save wrote: {error}") from None

    @classmethod
    def load_merged(cls, paths: Iterable[Path]) -> Self:
        results, *later_runs = map(cls.load, paths)
        for later in later_runs:
            results.merge(later)
        return results
