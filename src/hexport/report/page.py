"""The report as one HTML page that needs nothing else."""

import math
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from importlib import resources
from string import Template

from hexport.report import layers
from hexport.report.comparison import Comparison
from hexport.report.operators import Operator

_CPU, _FOLDED = "#d1495b", "#c9ced8"
_COLOURS = {"CPU": _CPU, "folded": _FOLDED, "fp16": "#2e6fbd", "16": "#1b998b", "8": "#e9a820"}
_OTHER = "#7b5ea7"
_ROW, _SPINE = 20, 150


def _colour(precision: str) -> str:
    return next((_COLOURS[start] for start in _COLOURS if precision.startswith(start)), _OTHER)


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    head = "".join(f"<th>{heading}</th>" for heading in headings)
    cells = ("".join(f"<td>{escape(str(cell))}</td>" for cell in row) for row in rows)
    body = "".join(f"<tr>{row}</tr>" for row in cells)
    return f"<table><thead><tr>{head}</tr></thead>{body}</table>"


def _label(operator: Operator) -> str:
    number = operator.partition
    place = "CPU" if number is None else f"NPU #{number} {operator.precision}"
    return f"{place:<16} {operator.short_name:<30}"


def _graph(operators: Sequence[Operator]) -> str:
    """A row for each operator, with arcs for its inputs, under a map that links to the rows."""
    rows = {(operator.method, operator.node): row for row, operator in enumerate(operators)}
    arcs, marks, cells = [], [], []
    for row, operator in enumerate(operators):
        y, colour = (row + 1) * _ROW, _colour(operator.precision)
        for source in (rows.get((operator.method, name), row) for name in operator.inputs):
            bulge = _SPINE - min(30 * math.log2(max(row - source, 1)), 1.3 * _SPINE)
            start = (source + 1) * _ROW
            arcs.append(f"M{_SPINE} {start}C{bulge:.0f} {start} {bulge:.0f} {y} {_SPINE} {y}")
        detail = "  ".join(filter(None, [operator.module, operator.source, operator.reason]))
        marks.append(
            f'<g id="n{row}"><circle cx="{_SPINE}" cy="{y}" r="6" fill="{colour}"/>'
            f'<text x="{_SPINE + 16}" y="{y + 4}">{escape(_label(operator))} '
            f'<tspan class="faint">{escape(detail)}</tspan></text></g>'
        )
        title = escape(f"{operator.operator} {detail}")
        cells.append(f'<a href="#n{row}" title="{title}" style="background:{colour}"></a>')
    longest = max((len(o.module + o.source + o.reason + o.operator) for o in operators), default=0)
    legend = "".join(
        f'<span><i style="background:{_colour(name)}"></i>{escape(name)}</span>'
        for name in dict.fromkeys(operator.precision for operator in operators)
    )
    size = f'width="{_SPINE + 8 * (longest + 40)}" height="{(len(operators) + 1) * _ROW}"'
    return (
        f'<div class="legend">{legend}</div><div class="map">{"".join(cells)}</div>'
        f'<div class="graph"><svg {size}><path d="{"".join(arcs)}"/>{"".join(marks)}</svg></div>'
    )


def _plot(comparison: Comparison) -> str:
    left, width, height, top_db = 50, 1000, 200, 80

    def level(db: float) -> float:
        return 10 + height * (1 - min(max(db, 0), top_db) / top_db)

    grid = "".join(
        f'<path d="M{left} {level(db)}h{width}" opacity=".4"/>'
        f'<text x="0" y="{level(db) + 4}">{db} dB</text>'
        for db in range(0, top_db + 1, 20)
    )
    step = width / max(len(comparison.layers), 1)
    points = "".join(
        f'<circle cx="{left + (index + 0.5) * step:.1f}" cy="{level(layer.sqnr):.1f}" '
        f'r="{min(max(step / 2, 1.5), 4):.1f}" '
        f'fill="{_COLOURS["fp16"] if layer.sqnr >= comparison.threshold else _CPU}">'
        f"<title>{escape(str(layer))}</title></circle>"
        for index, layer in enumerate(comparison.layers)
    )
    verdict = escape(str(comparison).splitlines()[-1])
    return (
        f"<p>Each layer's result on the emulator against PyTorch's, in running order. {verdict}</p>"
        f'<svg viewBox="0 0 {left + width + 10} {height + 20}" role="img">{grid}{points}</svg>'
    )


def render(
    summary: Mapping[str, str],
    delegates: Iterable[Sequence[object]],
    notes: Iterable[str],
    operators: Sequence[Operator],
    cycles: Iterable[layers.LayerCycles],
    comparison: Comparison | None,
) -> str:
    rows = "".join(f"<tr><th>{k}</th><td>{escape(text)}</td></tr>" for k, text in summary.items())
    on_cpu = [(o.module, o.operator, o.source, o.reason) for o in operators if o.precision == "CPU"]
    unmeasured = "<p>Not measured. <code>hexport compare</code> does that.</p>"
    headings = "Module", "Operator", "Source", "Why"
    sections = {
        "Delegates": _table(("#", "Method", "Operators", "Size", "Cycles (estimated)"), delegates),
        "On the CPU": _table(headings, on_cpu) if on_cpu else "<p>Nothing.</p>",
        "Notes": "".join(f"<p>{escape(note)}</p>" for note in notes) or "<p>None.</p>",
        "Cycles by layer": f"<p>{escape(layers.METHOD)}</p>"
        f'<div class="graph">{_table(layers.HEADINGS, layers.rows(cycles))}</div>',
        "Accuracy by layer": _plot(comparison) if comparison else unmeasured,
        "Graph": _graph(operators),
    }
    body = "".join(f"<h2>{title}</h2>{html}" for title, html in sections.items())
    template = Template(resources.files(__package__).joinpath("page.html").read_text("utf-8"))
    return template.substitute(sections=f"<table>{rows}</table>{body}")
