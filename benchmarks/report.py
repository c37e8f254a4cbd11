"""The figures as Markdown, with what is needed to judge them."""

from collections.abc import Iterator
from statistics import median

from benchmarks.bounds import bounds
from benchmarks.entrants import AUTO, BASELINE, FLOAT32, INT8, NO_DRAFTS, OURS
from benchmarks.inputs import MODEL, PAGE_MODEL
from benchmarks.pages import Conversion
from benchmarks.results import Record, Results
from benchmarks.workloads import COLD_START, MEASURES, PEAK_MEMORY, Measure

_START = (COLD_START, PEAK_MEMORY)
_SPEEDS = [measure for measure in MEASURES if measure not in _START]
_TARGETS = {
    AUTO: dict(zip(_SPEEDS, (1.35, 1.4, 1.5, 1.2, 2.5, 2.3, 3.3, 2.5), strict=True)),
    INT8: dict(zip(_SPEEDS, (2.5, 2.0, 2.7, 2.2, 2.5, 4.0, 5.0, None), strict=True)),
}
_DRAFTS_TARGET = 2.3
_START_TARGET = 0.6
_RESOURCES = {"memory": "Memory reads, GB/s", "float32": "float32 GEMM, GFLOP/s", "int8": "int8 GEMM, GOP/s"}

Rows = list[list[str]]


def number(value: float) -> str:
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"


def write(results: Results) -> str:
    tables = (table(results) for table in (_figures, _ratios, _start_ratios, _page_work, _drafts, _rates, _shares))
    return "\n\n".join([*(markdown(rows) for rows in tables if len(rows) > 1), "\n".join(_notes(results))])


def measured(results: Results) -> list[Measure]:
    return [measure for measure in MEASURES if results.best(results.records, measure)]


def models(results: Results) -> str:
    return f"{MODEL}, and {PAGE_MODEL} in W7" if _page_names(results) else MODEL


def advantage(measure: Measure, ours: float, theirs: float) -> float:
    return ours / theirs if measure.more_is_better else theirs / ours


def _figures(results: Results) -> Rows:
    measures = measured(results)
    rows = [["Engine", "Computes in", *(f"{measure.label}, {measure.unit}" for measure in measures)]]
    for name, record in results.records.items():
        if name == NO_DRAFTS:
            continue
        rows.append([name, record.precision or "-"])
        for measure in measures:
            text = number(figure) if (figure := results.figure(name, measure)) else "-"
            rows[-1].append(f"**{text}**" if results.best(results.records, measure) == name else text)
    return rows


def _ratios(results: Results) -> Rows:
    peers = {name: record for name, record in results.records.items() if name not in OURS}
    unquantised = [name for name in peers if not peers[name].is_quantised]
    contests = [(AUTO, "unquantised peer", unquantised), (INT8, "of all peers", list(peers))]
    measures = [measure for measure in measured(results) if measure in _SPEEDS]
    rows = [["Times faster", *(measure.label for measure in measures)]]
    for ours, title, rivals in contests:
        ratios, winners, verdicts = [], [], []
        for measure in measures:
            figure, best = results.figure(ours, measure), results.best(rivals, measure)
            ratio = advantage(measure, figure, results.figure(best, measure)) if figure and best else None
            ratios.append(f"{ratio:.2f}" if ratio else "-")
            winners.append(best or "-")
            target = _TARGETS[ours][measure]
            verdicts.append(f"{target}, {'met' if ratio >= target else 'missed'}" if ratio and target else "-")
        if set(ratios) - {"-"}:
            rows += [[f"**{ours}** / the best {title}", *ratios], ["that peer", *winners], ["target", *verdicts]]
    return rows


def _start_ratios(results: Results) -> Rows:
    rows = [[f"Share of {BASELINE}' (target: at most {_START_TARGET})", *(measure.label for measure in _START)]]
    for name in OURS:
        if results.figure(name, COLD_START) and results.figure(BASELINE, COLD_START):
            shares = [results.figure(name, measure) / results.figure(BASELINE, measure) for measure in _START]
            rows.append([name, *(f"{share:.2f}, {'met' if share <= _START_TARGET else 'missed'}" for share in shares)])
    return rows


def _page_names(results: Results) -> list[str]:
    return list(dict.fromkeys(each.page for record in results.records.values() for each in record.conversions))


def _page_work(results: Results) -> Rows:
    def cell(conversions: list[Conversion]) -> str:
        counts = (f"{c.num_prompt_tokens} + {c.num_new_tokens}{', cut off' * c.is_cut_off}" for c in conversions)
        return " or ".join(dict.fromkeys(counts)) or "-"

    pages = _page_names(results)
    rows = [["W7 prompt + new tokens", *pages]]
    for name, record in results.records.items():
        if record.conversions:
            rows.append([name, *(cell([each for each in record.conversions if each.page == page]) for page in pages)])
    return rows


def _drafts(results: Results) -> Rows:
    def seconds(name: str, page: str) -> float | None:
        conversions = results.records[name].conversions if name in results.records else []
        samples = [each.decode_seconds for each in conversions if each.page == page and each.is_pdf]
        return median(samples) if samples else None

    rows = [["W7 decoding a PDF's page", "With drafts, s", "Without, s", f"Times faster (prose: {_DRAFTS_TARGET})"]]
    for page in _page_names(results):
        if (drafted := seconds(AUTO, page)) and (plain := seconds(NO_DRAFTS, page)):
            rows.append([page, number(drafted), number(plain), f"{plain / drafted:.2f}"])
    return rows


def _rates(results: Results) -> Rows:
    rows = [["The machine", "Limit", "Measured with", "Other methods"]]
    for resource, by_method in results.rates.items():
        best, *others = sorted(by_method, key=by_method.__getitem__, reverse=True)
        rest = ", ".join(f"{method} {number(by_method[method])}" for method in others)
        rows.append([_RESOURCES[resource], number(by_method[best]), best, rest or "-"])
    return rows


def _shares(results: Results) -> Rows:
    rows: Rows = []
    # Exact mode keeps the checkpoint's 16-bit weights as they are, and widens them as it multiplies.
    for name, resource, bytes_per_weight in ((FLOAT32, "float32", 2), (INT8, "int8", 1)) if results.rates else ():
        best = bounds(max(results.rates[resource].values()), max(results.rates["memory"].values()), bytes_per_weight)
        rows = rows or [["Share of the limit", *(f"{measure.label}, {measure.unit}" for measure in best)]]
        figures = {measure: results.figure(name, measure) for measure in best}
        if any(figures.values()):
            cells = (
                f"{advantage(measure, figure, best[measure]):.0%} of {number(best[measure])}" if figure else "-"
                for measure, figure in figures.items()
            )
            rows.append([name, *cells])
    return rows


def _notes(results: Results) -> Iterator[str]:
    yield f"- Model: {models(results)}"
    yield f"- Machine: {results.machine}"
    yield f"- Network: {'loopback only' if results.is_isolated else 'offline by settings; no namespace could be made'}"
    if results.num_runs > 1:
        yield f"- Merged from {results.num_runs} runs; only within a run did the engines take turns"
    for name, record in results.records.items():
        facts = [record.version, record.settings, _repeats(record), record.failure and f"FAILED: {record.failure}"]
        yield f"- {name}: {'; '.join(filter(None, facts))}"


def _repeats(record: Record) -> str:
    counts = {label.split()[0]: len(values) for label, values in sorted(record.samples.items())}
    spread = max((max(values) / min(values) - 1 for values in record.samples.values()), default=0)
    text = ", ".join(f"{workload} x{count}" for workload, count in counts.items())
    return text + (f"; repeats differ by up to {spread:.0%}" if spread else "")


def markdown(rows: Rows) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)
