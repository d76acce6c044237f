"""Rewrites norms, variances and means so that they are right whenever their ends fit fp16.

A sum, and more so a sum of squares, leaves fp16 long before its mean or its root does. So the
values are first divided by their own peak, which is multiplied back last.
"""

import math
from dataclasses import dataclass, replace

from hexport.backend.analysis.fp16_trials import SMALLEST_PRECISE
from hexport.backend.frontend.value import Value
from hexport.backend.ir import kinds
from hexport.backend.ir.graph import FLOAT, Node, Tensor
from hexport.backend.ir.kinds import ADD, DIVIDE, MULTIPLY, SUBTRACT
from hexport.backend.passes.engine import Rewriter
from hexport.backend.passes.patterns import ROOTS

_SQRT, _RSQRT = "ElementWiseSquareRoot", "ElementWiseRsqrt"
_SCALED_PEAK = 128
_LARGEST_SUM = 2.0**15


@dataclass(frozen=True)
class _Squares:
    """`max(weight * mean(x * x) + epsilon, floor)`, over the `axes`."""

    x: Value
    axes: list[int]
    weight: float
    epsilon: float = 0
    floor: float = 0


def _through_reshapes(g: Rewriter, tensor: Tensor, *ops: str) -> Node | None:
    view = g.view(tensor)
    is_in_order = view.layout.is_dense and not view.layout.repeats and not tensor.encoding
    return g.producer(view.tensor, *ops) if is_in_order else None


def _constant(node: Node) -> float | None:
    """The positive number that the node multiplies by, adds, or keeps its result above."""
    if node.op == "ReluMinMax":
        low, high = kinds.clamp_limits(node)
        return low if low >= 0 and high == math.inf else None
    data = node.inputs[1].data
    return data.item() if data is not None and data.size == 1 and data.item() >= 0 else None


def _squares(g: Rewriter, tensor: Tensor) -> _Squares | None:
    node = _through_reshapes(g, tensor, "ReduceSum", "ReduceMean", MULTIPLY, ADD, "ReluMinMax")
    if node is None or node.output.dtype != FLOAT:
        return None
    if node.op.startswith("Reduce"):
        terms = g.view(node.inputs[0])
        square = g.producer(terms.tensor, MULTIPLY)
        if not square or square.inputs[0] is not square.inputs[1] or terms.tensor.encoding:
            return None
        count = node.inputs[0].size // node.output.size if node.op == "ReduceSum" else 1
        return _Squares(replace(terms, tensor=square.inputs[0]), node.params["axes"], count)
    number = _constant(node)
    inner = _squares(g, node.inputs[0]) if number else None
    if not number or not inner or inner.floor:
        return None
    if node.op == MULTIPLY:
        return replace(inner, weight=inner.weight * number, epsilon=inner.epsilon * number)
    return (
        replace(inner, epsilon=inner.epsilon + number)
        if node.op == ADD
        else replace(inner, floor=number)
    )


def _reduced(g: Rewriter, op: str, x: Value, axes: list[int]) -> Value:
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return g.op(op, x, shape=shape, axes=axes, keep_dims=True)


def _at_least(x: Value, low: float) -> Value:
    return x.apply("ReluMinMax", min_value=low, max_value=math.inf)


def _in_units(g: Rewriter, squares: _Squares, least: float = 0) -> tuple[Value, Value, Value]:
    """A unit, x in that unit, and the whole of `squares` over `weight * unit * unit`."""
    g.needs_float = True
    epsilon, floor = ((v / squares.weight) ** 0.5 for v in (squares.epsilon, squares.floor))
    peak = _reduced(g, "ReduceMax", squares.x.apply("ElementWiseAbs"), squares.axes)
    smallest = max(SMALLEST_PRECISE, epsilon / _SCALED_PEAK, floor / _SCALED_PEAK, least)
    unit = _at_least(peak / _SCALED_PEAK, smallest)
    inverse = 1 / unit
    x = squares.x * inverse
    mean = _reduced(g, "ReduceMean", x * x, squares.axes)
    mean.tensor.limits = 0, _SCALED_PEAK**2
    if epsilon:
        mean += (inverse * epsilon) * (inverse * epsilon)
    if floor:
        mean = g.binary("Maximum", mean, (inverse * floor) * (inverse * floor))
    return unit, x, mean


def _root(g: Rewriter, squares: _Squares) -> Value:
    unit, _, mean = _in_units(g, squares)
    return mean.apply(_SQRT) * unit * squares.weight**0.5


def normalize_in_units(g: Rewriter, node: Node) -> Value | None:
    """x / sqrt(sum(x * x) + eps)  =>  the same of x in its unit, with no length in between."""
    if node.op not in (MULTIPLY, DIVIDE):
        return None
    for x, length in (node.inputs, node.inputs[::-1])[: 1 + (node.op == MULTIPLY)]:
        guard = _through_reshapes(g, length, ADD, "ReluMinMax") if node.op == DIVIDE else None
        margin = _constant(guard) if guard else 0
        root = _through_reshapes(g, guard.inputs[0] if guard else length, ROOTS[node.op])
        squares = root and _squares(g, root.inputs[0])
        if not squares or margin is None or g.view(x).tensor is not squares.x.tensor:
            continue
        reduced = tuple(1 if axis in squares.axes else n for axis, n in enumerate(squares.x.shape))
        if squares.x.stored() is not x or length.shape != reduced or node.output.shape != x.shape:
            continue
        margin /= squares.weight**0.5
        unit, scaled, mean = _in_units(g, squares, margin / _SCALED_PEAK)
        rms = mean.apply(_SQRT)
        if guard:
            rms = g.binary("Add" if guard.op == ADD else "Maximum", rms, margin / unit)
        # Where all of x is zero, any divisor that is not will do.
        result = scaled * (squares.weight**-0.5 / _at_least(rms, 2.0**-12))
        result.tensor.encoding = node.output.encoding
        return result
    return None


def roots_in_units(g: Rewriter, node: Node) -> Value | None:
    """sqrt(sum(x * x))  =>  sqrt(sum((x / unit) ** 2)) * unit"""
    squares = (
        node.op in (_SQRT, _RSQRT) and not node.output.encoding and _squares(g, node.inputs[0])
    )
    if not squares:
        return None
    return _root(g, squares) if node.op == _SQRT else 1 / _root(g, squares)


def mean_squares_in_units(g: Rewriter, node: Node) -> Value | None:
    """mean(x * x), where one square may overflow though their mean does not."""
    if node.op != "ReduceMean" or node.output.encoding or node.output.limits:
        return None
    g.producers[node.output] = node
    squares = _squares(g, node.output)
    if not squares:
        return None
    unit, _, mean = _in_units(g, squares)
    return mean * unit * unit


def centre_first(g: Rewriter, node: Node) -> Tensor | None:
    """mean(x * x) - mean(x) ** 2  =>  mean((x - mean(x)) ** 2), which does not cancel."""
    squares = _squares(g, node.inputs[0]) if node.op == SUBTRACT else None
    square = squares and _through_reshapes(g, node.inputs[1], MULTIPLY)
    if not squares or not square or square.inputs[0] is not square.inputs[1]:
        return None
    mean = _through_reshapes(g, square.inputs[0], "ReduceMean")
    if not mean or squares != _Squares(squares.x, mean.params["axes"], 1):
        return None
    if squares.x.stored() is not mean.inputs[0] or node.output.size != mean.output.size:
        return None
    centred = squares.x - g.value(mean.output)
    return (
        _reduced(g, "ReduceMean", centred * centred, squares.axes)
        .reshape(*node.output.shape)
        .stored()
    )


def mean_by_constant(g: Rewriter, node: Node) -> Value | None:
    """sum(x) * c  =>  mean(x) * (c * count), for a small c. HTP sums a mean in 32 bits."""
    total = node.op == MULTIPLY and _through_reshapes(g, node.inputs[0], "ReduceSum")
    factor = _constant(node) if total else None
    if not total or not factor or factor >= 1 or node.output.dtype != FLOAT or node.output.encoding:
        return None
    weight = factor * total.inputs[0].size / total.output.size
    mean = _reduced(g, "ReduceMean", g.value(total.inputs[0]), total.params["axes"])
    return mean if math.isclose(weight, 1, rel_tol=1e-6) else mean * weight


def mean_by_count(g: Rewriter, node: Node) -> Value | None:
    """sum(x) / count  =>  sum(x / unit) / count * unit, with a unit of 1 unless sums overflow."""
    total = node.op == DIVIDE and _through_reshapes(g, node.inputs[0], "ReduceSum")
    if not total or node.output.dtype != FLOAT or node.output.encoding:
        return None
    x, axes, shape = g.value(total.inputs[0]), total.params["axes"], node.inputs[0].shape
    peak = _reduced(g, "ReduceMax", x.apply("ElementWiseAbs"), axes)
    unit = _at_least(peak * (x.size / total.output.size / _LARGEST_SUM), 1)
    scaled = _reduced(g, "ReduceSum", x * (1 / unit), axes)
    return scaled.reshape(*shape) / g.value(node.inputs[1]) * unit.reshape(*shape)
