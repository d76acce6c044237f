"""The report as one HTML page that needs nothing else."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from importlib import resources
from string import Template

from hexport.report import layers
from hexport.report.comparison import Comparison
from hexport.report.evaluation import Candidate, tradeoff_rows
from hexport.report.operators import Operator, cpu_lines
from hexport.report.plot import Point, scatter

_BAD, _GOOD = "#d55e00", "#0072b2"
_FIXED = {"CPU": _BAD, "folded": "#d9dde4"}
_PALETTE = _GOOD, "#f0e442", "#009e73", "#000000", "#cc79a7", "#56b4e9", "#8c510a", "#7570b3"
"""After Okabe and Ito's, which most people who are colour-blind can tell apart."""
_ROW, _SPINE = 20, 90


def _colours(operators: Sequence[Operator]) -> dict[str, str]:
    """The commonest precisions get the colours that are furthest apart."""
    counts = Counter(operator.precision for operator in operators)
    others = (name for name, _ in counts.most_common() if name not in _FIXED)
    found = _FIXED | dict(zip(others, itertools.cycle(_PALETTE)))
    return {name: found[name] for name in counts}


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    head = "".join(f"<th>{escape(heading)}</th>" for heading in headings)
    openings = [f'<td data-heading="{escape(heading)}">' for heading in headings]
    cells = (
        "".join(f"{td}{escape(str(cell))}</td>" for td, cell in zip(openings, row, strict=True))
        for row in rows
    )
    body = "".join(f"<tr>{row}</tr>" for row in cells)
    return f'<div class="scrolls"><table><thead><tr>{head}</tr></thead>{body}</table></div>'


def _label(operator: Operator) -> str:
    number = operator.partition
    place = "CPU" if number is None else f"NPU #{number} {operator.precision}"
    return f"{place:<16} {operator.short_name:<30}"


def _graph(operators: Sequence[Operator]) -> str:
    """A row for each operator, with arcs for its inputs, under a map that links to the rows."""
    places = {(operator.method, operator.node): row for row, operator in enumerate(operators)}
    colours, arcs, dots, rows, cells = _colours(operators), [], [], [], []
    for row, operator in enumerate(operators):
        y, colour = (row + 0.5) * _ROW, colours[operator.precision]
        for source in (places.get((operator.method, name), row) for name in operator.inputs):
            bulge = _SPINE - min(18 * math.log2(max(row - source, 1)), 1.3 * _SPINE)
            start = (source + 0.5) * _ROW
            arcs.append(f"M{_SPINE} {start}C{bulge:.0f} {start} {bulge:.0f} {y} {_SPINE} {y}")
        dots.append(f'<circle cx="{_SPINE}" cy="{y}" r="6" fill="{colour}"/>')
        detail = "  ".join(filter(None, [operator.module, operator.source, operator.reason]))
        rows.append(
            f'<li id="n{row}">{escape(_label(operator))} <span>{escape(detail)}</span></li>'
        )
        title = escape(f"{operator.precision} {operator.operator} {detail}")
        cells.append(f'<a href="#n{row}" title="{title}" style="background:{colour}"></a>')
    legend = "".join(
        f'<span><i style="background:{colour}"></i>{escape(name)}</span>'
        for name, colour in colours.items()
    )
    size = f'width="{_SPINE + 12}" height="{len(operators) * _ROW}"'
    drawing = f'<svg {size}><path d="{"".join(arcs)}"/>{"".join(dots)}</svg>'
    return (
        f'<div class="legend">{legend}</div><div class="map">{"".join(cells)}</div>'
        f'<div class="scrolls"><div class="graph">{drawing}<ol>{"".join(rows)}</ol></div></div>'
    )


def _accuracy(comparison: Comparison) -> str:
    points = [
        Point(
            place,
            min(max(each.sqnr, 0), 80),
            _GOOD if each.sqnr >= comparison.threshold else _BAD,
            str(each),
        )
        for place, each in enumerate(comparison.layers, start=1)
    ]
    verdict = escape(str(comparison).splitlines()[-1])
    about = f"Each layer's result on the emulator against PyTorch's. {verdict}"
    return f"<p>{about}</p>{scatter(points, 'layers, in running order', 'dB')}"


def _tradeoff(candidates: Sequence[Candidate]) -> str:
    """Against the aim's own figure if there is one, and else against decibels."""
    name = list(max(candidates, key=lambda each: len(each.figures)).figures)[-1]
    points = [
        Point(
            each.cycles,
            each.figures[name],
            _GOOD if each.passes else _BAD,
            each.precision,
            each.chosen,
        )
        for each in candidates
        if name in each.figures and math.isfinite(each.figures[name])
    ]
    headings, *rows = tradeoff_rows(candidates)
    about = "<p>What was weighed. Blue passes, and the chosen one has a ring.</p>"
    return about + scatter(points, "cycles (estimated)", name) + _table(headings, rows)


def render(
    summary: Mapping[str, str],
    delegates: Iterable[Sequence[object]],
    notes: Iterable[str],
    operators: Sequence[Operator],
    cycles: Iterable[layers.LayerCycles],
    tradeoff: Sequence[Candidate],
    comparison: Comparison | None,
) -> str:
    rows = "".join(f"<tr><th>{k}</th><td>{escape(text)}</td></tr>" for k, text in summary.items())
    on_cpu = cpu_lines(each for each in operators if each.precision == "CPU")
    unmeasured = "<p>Not measured. <code>hexport compare</code> does that.</p>"
    headings = "Module", "Operator", "Source", "Why"
    sections = {
        "Delegates": _table(("#", "Method", "Operators", "Size", "Cycles (estimated)"), delegates),
        "On the CPU": _table(headings, on_cpu) if on_cpu else "<p>Nothing.</p>",
        "Notes": "".join(f"<p>{escape(note)}</p>" for note in notes) or "<p>None.</p>",
        **({"Cycles against accuracy": _tradeoff(tradeoff)} if tradeoff else {}),
        "Cycles by layer": f"<p>{escape(layers.METHOD)}</p>"
        + _table(layers.HEADINGS, layers.rows(cycles)),
        "Accuracy by layer": _accuracy(comparison) if comparison else unmeasured,
        "Graph": _graph(operators),
    }
    body = "".join(f"<h2>{title}</h2>{html}" for title, html in sections.items())
    template = Template(resources.files(__package__).joinpath("page.html").read_text("utf-8"))
    return template.substitute(sections=f'<table class="summary">{rows}</table>{body}')
