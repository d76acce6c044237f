"""Operators that combine the elements along some axes."""

from dataclasses import replace
from functools import partial
from typing import Any

from hexport.backend.ir.bounds import Bounds, unchanged
from hexport.backend.ir.definition import define
from hexport.backend.ir.encoding import Encoding
from hexport.backend.ir.graph import HALF_MAX, INT, Node, Shape
from hexport.backend.ir.ops.movement import move

_NARROWEST_16_BIT_SCORES, _DEEPEST_16_BIT_SUM = 1.0, 128
_LEAST_8_BIT_PEAK = 0.1
"""HTP's 8-bit softmax is off by 0.002, however fine the steps of its result."""


def terms(node: Node) -> int:
    """How many elements go into each of a reduction's."""
    return node.inputs[0].size // node.output.size


def positions(node: Node, *_: Bounds) -> Bounds:
    """Of the indices that a ranking gives."""
    return Bounds(0, node.inputs[0].shape[node.params.get("axis", -1)] - 1, 1)


def _reduced(x: Shape, keep_dims: bool, axes: Any = (), axis: int | None = None) -> Shape:
    gone = {*axes, axis}
    sizes = (1 if n in gone else size for n, size in enumerate(x) if keep_dims or n not in gone)
    return tuple(sizes) or (1,)


def _sum_encoding(node: Node, x: Encoding, result: Encoding) -> Encoding | None:
    """In 16 bits a long sum by depth goes wrong, and any overflows on steps far from its terms'."""
    shape, is_mean = node.inputs[0].shape, node.op is ReduceMean
    if result.bits < 16:
        return result
    is_deep = len(shape) - 1 in node.params["axes"] and shape[-1] > _DEEPEST_16_BIT_SUM
    if is_deep and max(map(abs, result.range)) < HALF_MAX:
        return None
    x = x.widened(16)
    if is_mean and result.scale > x.scale:
        return x
    finest = x.scale * (1 / 16 if is_mean else terms(node) / 2**15)
    return replace(result, scale=max(result.scale, finest))


def _softmax_encoding(node: Node, x: Encoding, result: Encoding) -> Encoding | None:
    """In 16 bits it goes wrong on scores that hardly differ."""
    if result.bits == 8 and result.range[1] >= _LEAST_8_BIT_PEAK:
        return result
    return None if x.range[1] - x.range[0] < _NARROWEST_16_BIT_SCORES else Encoding(16, 2.0**-16)


_AXES = "axes", "keep_dims"
_peak = partial(move, shape=_reduced, parameters=_AXES, swallows_mask=True)
ReduceMax = _peak("ReduceMax", lambda x, axes, keep_dims: x.amax(axes))
ReduceMin = _peak("ReduceMin", lambda x, axes, keep_dims: x.amin(axes))

_total = partial(
    define, sums=True, proportional=True, encodes=_sum_encoding, shape=_reduced, parameters=_AXES
)
ReduceMean = _total("ReduceMean", lambda x, axes, **_: x.mean(axes), lambda _, x: Bounds(*x[:2]))
ReduceSum = _total(
    "ReduceSum", lambda x, axes, **_: x.sum(axes), lambda node, x: x.added(terms(node), terms(node))
)
CumulativeSum = define(
    "CumulativeSum", lambda x, axis, exclusive, reverse: x.cumsum(axis),
    lambda node, x: x.added(1, node.output.shape[node.params["axis"]]), lambda x, **_: x,
    parameters=("axis", "exclusive", "reverse"), sums=True, proportional=True,
)  # fmt: skip

_ranking = partial(define, ranks=True, discontinuous=True, swallows_mask=True)
_position = partial(
    _ranking, bounds=positions, shape=_reduced, parameters=("axis", "keep_dims"), gives=INT,
    absorbs_scale=True,
)  # fmt: skip
Argmax = _position("Argmax", lambda x, axis, keep_dims: x.argmax(axis))
Argmin = _position("Argmin", lambda x, axis, keep_dims: x.argmin(axis))
TopK = _ranking(
    "TopK", lambda x, k: x.topk(k), unchanged, lambda x, k: (*x[:-1], k), parameters=("k",),
    moves=True, carries_mask=True, proportional=True,
)  # fmt: skip
Softmax = define(
    "Softmax", lambda x, axis, beta=1.0: (x * beta).clamp_(min=-3e38).softmax(axis),
    lambda *_: Bounds(0, 1), lambda x, **_: x, parameters=("axis",), optional_parameters=("beta",),
    by_token=True, swallows_mask=True, absorbs_scale=True, fixed_steps=True,
    encodes=_softmax_encoding,
)  # fmt: skip
