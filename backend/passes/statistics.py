"""Rewrites norms, variances and means so that they are right whenever their ends fit fp16.

A sum, and more so a sum of squares, leaves fp16 long before its mean or its root does. So the
values are first divided by their own peak, which is multiplied back last.
"""

import math
from dataclasses import dataclass, replace

from hexport.backend.analysis.fp16_trials import SMALLEST_PRECISE
from hexport.backend.frontend.value import Value
from hexport.backend.ir import FLOAT, Node, Operator, Tensor, ops
from hexport.backend.passes.engine import Match, Rewriter, anything, rewrite, scalar
from hexport.backend.passes.recognition import ROOTS

_STEPS_OF_A_MEAN_SQUARE = ops.ReduceSum, ops.ReduceMean, ops.Multiply, ops.Add, ops.ReluMinMax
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


def _through_reshapes(g: Rewriter, tensor: Tensor, *among: Operator) -> Node | None:
    view = g.view(tensor)
    is_in_order = view.layout.is_dense and not view.layout.repeats and not tensor.encoding
    return g.producer(view.tensor, *among) if is_in_order else None


def _constant(node: Node) -> float | None:
    """The positive number that the node multiplies by, adds, or keeps its result above."""
    if node.op is ops.ReluMinMax:
        low, high = ops.clamp_limits(node)
        return low if low >= 0 and high == math.inf else None
    number = node.inputs[1].data.item() if scalar(node.inputs[1]) else -1
    return number if number >= 0 else None


def _squares(g: Rewriter, tensor: Tensor) -> _Squares | None:
    node = _through_reshapes(g, tensor, *_STEPS_OF_A_MEAN_SQUARE)
    if node is None or node.output.dtype != FLOAT:
        return None
    if node.op.sums:
        terms = g.view(node.inputs[0])
        square = g.producer(terms.tensor, ops.Multiply)
        if not square or square.inputs[0] is not square.inputs[1] or terms.tensor.encoding:
            return None
        count = ops.terms(node) if node.op is ops.ReduceSum else 1
        return _Squares(replace(terms, tensor=square.inputs[0]), node.params["axes"], count)
    number = _constant(node)
    inner = _squares(g, node.inputs[0]) if number else None
    if not number or not inner or inner.floor:
        return None
    if node.op is ops.Multiply:
        return replace(inner, weight=inner.weight * number, epsilon=inner.epsilon * number)
    if node.op is ops.Add:
        return replace(inner, epsilon=inner.epsilon + number)
    return replace(inner, floor=number)


def _reduced(g: Rewriter, op: Operator, x: Value, axes: list[int]) -> Value:
    return g.op(op, x, axes=axes, keep_dims=True)


def _in_units(g: Rewriter, squares: _Squares, least: float = 0) -> tuple[Value, Value, Value]:
    """A unit, x in that unit, and the whole of `squares` over `weight * unit * unit`."""
    g.needs_float = True
    epsilon, floor = ((v / squares.weight) ** 0.5 for v in (squares.epsilon, squares.floor))
    peak = _reduced(g, ops.ReduceMax, squares.x.apply(ops.Abs), squares.axes)
    smallest = max(SMALLEST_PRECISE, epsilon / _SCALED_PEAK, floor / _SCALED_PEAK, least)
    unit = (peak / _SCALED_PEAK).clamped(smallest)
    inverse = 1 / unit
    x = squares.x * inverse
    mean = _reduced(g, ops.ReduceMean, x * x, squares.axes)
    mean.tensor.limits = 0, _SCALED_PEAK**2
    if epsilon:
        mean += (inverse * epsilon) * (inverse * epsilon)
    if floor:
        mean = mean.combine(ops.Maximum, (inverse * floor) * (inverse * floor))
    return unit, x, mean


def _root(g: Rewriter, squares: _Squares) -> Value:
    unit, _, mean = _in_units(g, squares)
    return mean.apply(ops.Sqrt) * unit * squares.weight**0.5


def _normalization(g: Rewriter, node: Node) -> tuple[_Squares, Node | None] | None:
    """What the node divides its operand by, and any step that keeps that from zero."""
    for x, length in (node.inputs, node.inputs[::-1])[: 1 + node.op.commutes]:
        guard = None if node.op.commutes else _through_reshapes(g, length, ops.Add, ops.ReluMinMax)
        root = _through_reshapes(g, guard.inputs[0] if guard else length, ROOTS[node.op])
        squares = root and _squares(g, root.inputs[0])
        is_guarded_otherwise = guard and _constant(guard) is None
        if not squares or is_guarded_otherwise or g.view(x).tensor is not squares.x.tensor:
            continue
        reduced = tuple(1 if axis in squares.axes else n for axis, n in enumerate(squares.x.shape))
        if squares.x.stored() is x and length.shape == reduced and node.output.shape == x.shape:
            return squares, guard
    return None


@rewrite(Match(tuple(ROOTS)), when=_normalization)
def normalize_in_units(g: Rewriter, node: Node) -> Value:
    """x / sqrt(sum(x * x) + eps)  =>  the same of x in its unit, with no length in between."""
    found = _normalization(g, node)
    assert found
    squares, guard = found
    margin = ((guard and _constant(guard)) or 0) / squares.weight**0.5
    unit, scaled, mean = _in_units(g, squares, margin / _SCALED_PEAK)
    rms = mean.apply(ops.Sqrt)
    if guard:
        rms = rms.combine(ops.Add if guard.op is ops.Add else ops.Maximum, margin / unit)
    # Where all of x is zero, any divisor that is not will do.
    return (scaled * (squares.weight**-0.5 / rms.clamped(2.0**-12))).encoded_as(node)


def _is_unquantized(g: Rewriter, node: Node, *_: Node) -> bool:
    return node.output.dtype == FLOAT and not node.output.encoding


@rewrite(Match((ops.Sqrt, ops.Rsqrt)), when=_is_unquantized)
def roots_in_units(g: Rewriter, root: Node) -> Value | None:
    """sqrt(sum(x * x))  =>  sqrt(sum((x / unit) ** 2)) * unit"""
    if not (squares := _squares(g, root.inputs[0])):
        return None
    return _root(g, squares) if root.op is ops.Sqrt else 1 / _root(g, squares)


@rewrite(
    Match(ops.ReduceMean, Match(ops.Multiply, past_views=True)),
    when=lambda g, mean, _: (
        g.choices.in_fp16 and _is_unquantized(g, mean) and not mean.output.limits
    ),
)
def mean_squares_in_units(g: Rewriter, mean: Node, _: Node) -> Value | None:
    """mean(x * x), where one square may overflow though their mean does not."""
    g.producers[mean.output] = mean
    if not (squares := _squares(g, mean.output)):
        return None
    unit, _scaled, result = _in_units(g, squares)
    return result * unit * unit


def _is_a_variance(g: Rewriter, node: Node, square: Node, mean: Node) -> bool:
    squares, (first, second) = _squares(g, node.inputs[0]), square.inputs
    is_square = first is second and all(_through_reshapes(g, t) for t in (node.inputs[1], first))
    if not squares or not is_square or squares != _Squares(squares.x, mean.params["axes"], 1):
        return False
    return squares.x.stored() is mean.inputs[0] and node.output.size == mean.output.size


_SQUARED_MEAN = Match(ops.Multiply, Match(ops.ReduceMean, past_views=True), past_views=True)


@rewrite(Match(ops.Subtract, anything, _SQUARED_MEAN), when=_is_a_variance)
def centre_first(g: Rewriter, node: Node, _: Node, mean: Node) -> Value:
    """mean(x * x) - mean(x) ** 2  =>  mean((x - mean(x)) ** 2), which does not cancel."""
    centred = g.view(mean.inputs[0]) - g.value(mean.output)
    return _reduced(g, ops.ReduceMean, centred * centred, mean.params["axes"])


def _takes_plain_sum(g: Rewriter, node: Node, total: Node) -> bool:
    return _is_unquantized(g, node) and _through_reshapes(g, node.inputs[0]) is total


_SUM = Match(ops.ReduceSum, past_views=True)


@rewrite(
    Match(ops.Multiply, _SUM, scalar),
    when=lambda g, node, total: _takes_plain_sum(g, node, total) and 0 < (_constant(node) or 0) < 1,
)
def mean_by_constant(g: Rewriter, node: Node, total: Node) -> Value:
    """sum(x) * c  =>  mean(x) * (c * count), for a small c. HTP sums a mean in 32 bits."""
    weight = node.inputs[1].data.item() * ops.terms(total)
    mean = _reduced(g, ops.ReduceMean, g.value(total.inputs[0]), total.params["axes"])
    return mean if math.isclose(weight, 1, rel_tol=1e-6) else mean * weight


@rewrite(
    Match(ops.Divide, _SUM),
    when=lambda g, *nodes: g.choices.in_fp16 and _takes_plain_sum(g, *nodes),
)
def mean_by_count(g: Rewriter, node: Node, total: Node) -> Value:
    """sum(x) / count  =>  sum(x / unit) / count * unit, with a unit of 1 unless sums overflow."""
    x, axes, shape = g.value(total.inputs[0]), total.params["axes"], node.inputs[0].shape
    peak = _reduced(g, ops.ReduceMax, x.apply(ops.Abs), axes)
    unit = (peak * (ops.terms(total) / _LARGEST_SUM)).clamped(1)
    scaled = _reduced(g, ops.ReduceSum, x * (1 / unit), axes)
    return scaled.reshape(*shape) / g.value(node.inputs[1]) * unit.reshape(*shape)
