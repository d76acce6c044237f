"""A scatter plot in SVG."""

import math
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

_LEFT, _TOP, _WIDTH, _HEIGHT, _RIGHT, _BOTTOM = 70, 35, 680, 220, 50, 55


class Point(NamedTuple):
    x: float
    y: float
    colour: str
    title: str
    is_ringed: bool = False


def _ticks(values: Sequence[float]) -> list[float]:
    """About five round figures that span them."""
    low, high = min(values, default=0), max(values, default=1)
    rough = (high - low or abs(high) or 1) / 4
    unit = 10 ** math.floor(math.log10(rough))
    step = next(unit * times for times in (1, 2, 5, 10) if unit * times >= rough)
    first = math.floor(low / step)
    return [n * step for n in range(first, max(math.ceil(high / step), first + 1) + 1)]


def scatter(points: Sequence[Point], across: str, up: str) -> str:
    xs, ys = _ticks([point.x for point in points]), _ticks([point.y for point in points])

    def left(x: float) -> str:
        return f"{_LEFT + _WIDTH * (x - xs[0]) / (xs[-1] - xs[0]):.1f}"

    def top(y: float) -> str:
        return f"{_TOP + _HEIGHT * (ys[-1] - y) / (ys[-1] - ys[0]):.1f}"

    def text(x: object, y: object, anchor: str, words: str) -> str:
        return f'<text x="{x}" y="{y}" dy=".35em" text-anchor="{anchor}">{escape(words)}</text>'

    base, radius = _TOP + _HEIGHT, min(max(_WIDTH / max(len(points), 1) / 2, 1.5), 6)
    parts = [f'<path d="M{_LEFT} {top(y)}h{_WIDTH}" opacity=".5"/>' for y in ys]
    parts += [text(_LEFT - 10, top(y), "end", f"{y:.4g}") for y in ys]
    parts += [text(left(x), base + 18, "middle", f"{x:,.10g}") for x in xs]
    parts += [text(_LEFT + _WIDTH / 2, base + 42, "middle", across), text(4, 12, "start", up)]
    for point in points:
        place = f'cx="{left(point.x)}" cy="{top(point.y)}"'
        title = f"<title>{escape(point.title)}</title>"
        parts.append(f'<circle {place} r="{radius:.1f}" fill="{point.colour}">{title}</circle>')
        parts += [f'<circle {place} r="11" fill="none" stroke="#000"/>'] * point.is_ringed
    box = f"0 0 {_LEFT + _WIDTH + _RIGHT} {base + _BOTTOM}"
    plot = f'<svg class="plot" viewBox="{box}" role="img">{"".join(parts)}</svg>'
    return f'<div class="scrolls">{plot}</div>'
