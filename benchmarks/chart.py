"""The figures as an SVG: a panel of bars for each measure."""

from collections.abc import Iterator
from html import escape

from benchmarks.entrants import OURS
from benchmarks.report import measured, models, number
from benchmarks.results import Results
from benchmarks.workloads import Measure

_COLUMNS, _MARGIN, _LABELS, _PANEL, _LONGEST_BAR, _ROW, _HEADING = 4, 20, 265, 165, 105, 20, 62
# It brings its own background, since a page's theme need not be the system's.
_STYLE = """
svg { --paper: #fff; --ink: #1f2328; --faint: #59636e; --ours: #0969da; --peer: #afb8c1 }
@media (prefers-color-scheme: dark) {
  svg { --paper: #0d1117; --ink: #f0f6fc; --faint: #9198a1; --ours: #4493f8; --peer: #4d5661 }
}
text { font: 12px system-ui, sans-serif; fill: var(--ink) }
.strong { font-weight: 600 } .faint { fill: var(--faint); font-size: 11px; font-weight: 400 }
.paper { fill: var(--paper) } .ours { fill: var(--ours) } .peer { fill: var(--peer) }
"""


def draw(results: Results) -> str:
    measures = measured(results)
    shapes, top = [], _MARGIN
    for first in range(0, len(measures), _COLUMNS):
        panels = measures[first : first + _COLUMNS]
        names = [name for name in results.records if any(results.figure(name, measure) for measure in panels)]
        for row, name in enumerate(names):
            precision = f' <tspan class="faint">{escape(results.records[name].precision)}</tspan>'
            shapes.append(_text(_MARGIN, _baseline(top, row), escape(name) + precision, "strong" * (name in OURS)))
        for column, measure in enumerate(panels):
            shapes += _panel(results, names, measure, _MARGIN + _LABELS + column * _PANEL, top)
        top += _HEADING + _ROW * len(names)
    work, machine = escape(models(results)), escape(results.machine)
    width, height = 2 * _MARGIN + _LABELS + _COLUMNS * _PANEL, top + _MARGIN + _ROW
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" role="img">',
        f"<title>omnizoo beside its peers: {work}, on {machine}</title>",
        f"<style>{_STYLE}</style>",
        f'<rect class="paper" width="{width}" height="{height}" rx="8"/>',
        *shapes,
        _text(_MARGIN, top + 4, work, "faint"),
        _text(_MARGIN, top + 4 + _ROW, machine, "faint"),
        "</svg>\n",
    ]
    return "\n".join(lines)


def _panel(results: Results, names: list[str], measure: Measure, left: int, top: int) -> Iterator[str]:
    yield _text(left, top + 12, measure.label, "strong")
    yield _text(left, top + 27, f"{measure.unit}, {'more' if measure.more_is_better else 'less'} is better", "faint")
    figures = [results.figure(name, measure) for name in names]
    largest, best = max(filter(None, figures)), results.best(names, measure)
    for row, (name, figure) in enumerate(zip(names, figures, strict=True)):
        if figure:
            length, y = max(round(_LONGEST_BAR * figure / largest), 1), _baseline(top, row)
            style = "ours" if name in OURS else "peer"
            yield f'<rect class="{style}" x="{left}" y="{y - 11}" width="{length}" height="14" rx="2"/>'
            yield _text(left + length + 5, y, number(figure), "strong" if name == best else "faint")


def _baseline(top: int, row: int) -> int:
    return top + 48 + row * _ROW


def _text(x: int, y: int, markup: str, style: str) -> str:
    return f'<text class="{style}" x="{x}" y="{y}">{markup}</text>'
