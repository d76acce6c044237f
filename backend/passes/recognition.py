"""Recognizes operators that a model, or a decomposition, has spelled out step by step.

The whole operator is faster, and its steps (a cube, a square) would overflow fp16.
"""

import math
from typing import Any

import numpy as np
import torch

from hexport.backend.frontend.value import Value
from hexport.backend.ir import FLOAT, Node, Tensor, interpreter, ops, weights
from hexport.backend.passes.engine import Match, Rewriter, anything, rewrite, scalar

ROOTS = {ops.Multiply: ops.Rsqrt, ops.Divide: ops.Sqrt}
"""The root that a norm multiplies or divides by."""

_TAILS = torch.logspace(math.log10(8), math.log10(6e4), 32)
_PROBE = torch.cat([-_TAILS, torch.linspace(-8, 8, 1025), _TAILS])
_ACTIVATIONS = {op: op.kernel(_PROBE) for op in (ops.Gelu, ops.HardSwish) if op.kernel}
_TOLERANCE = 1e-3  # GELU's tanh form is within 5e-4 of the exact one.


def _curves(g: Rewriter, node: Node) -> dict[Tensor, tuple[Tensor, torch.Tensor]]:
    """For each operand, the tensor that it is a function of, and its values on the probe."""
    return {tensor: g.memory.get(tensor, (tensor, _PROBE)) for tensor in node.computed}


def _is_function_of_one_tensor(g: Rewriter, node: Node) -> bool:
    (root, *others) = {root for root, _ in _curves(g, node).values()}
    has_only_numbers = all(scalar(tensor) for tensor in node.inputs if tensor.is_constant)
    return has_only_numbers and not others and root.dtype == FLOAT


_STEP = Match(lambda op: op.elementwise and not op.converts and op not in _ACTIVATIONS)


@rewrite(_STEP, when=_is_function_of_one_tensor)
def recognize_activation(g: Rewriter, node: Node) -> Tensor | None:
    """0.5 * x * (1 + tanh(...))  =>  Gelu(x), told by its values so that any spelling matches."""
    assert node.op.kernel
    known = _curves(g, node)
    values = (known[t][1] if t in known else interpreter.value_of(t).view(1) for t in node.inputs)
    root, curve = next(iter(known.values()))[0], node.op.kernel(*values, **node.params)
    for op, expected in _ACTIVATIONS.items():
        if curve.dtype == expected.dtype and curve.allclose(expected, 1e-6, _TOLERANCE):
            g.needs_float = False
            return g.emit(op, root, encoding=node.output.encoding)
    g.memory[node.output] = root, curve
    return None


def _same(g: Rewriter, first: Tensor, second: Tensor) -> bool:
    a, b = g.view(first), g.view(second)
    return a.tensor is b.tensor and a.layout.is_dense and b.layout.is_dense


def _is_by_row(mean: Node) -> bool:
    return mean.params["axes"] == [len(mean.output.shape) - 1]


def _is_a_norm(g: Rewriter, node: Node, root: Node, _: Node, mean: Node, square: Node) -> bool:
    (x, factor), squares = node.inputs, mean.inputs[0]
    fits = factor.shape == (*x.shape[:-1], 1) and squares.shape[-1] == x.shape[-1]
    in_order = g.view(squares).layout.is_dense and g.view(factor).layout.is_dense
    is_of_x = all(_same(g, operand, x) for operand in square.inputs)
    return root.op is ROOTS[node.op] and _is_by_row(mean) and fits and in_order and is_of_x


_MEAN_SQUARE = Match(ops.ReduceMean, Match(ops.Multiply, past_views=True), past_views=True)
_ROOT = Match(tuple(ROOTS.values()), Match(ops.Add, _MEAN_SQUARE, scalar), past_views=True)
_CENTRED = Match(ops.Subtract, anything, Match(ops.ReduceMean, past_views=True))


@rewrite(Match(tuple(ROOTS), anything, _ROOT), when=_is_a_norm)
def recognize_norm(g: Rewriter, node: Node, root: Node, shifted: Node, *_: Node) -> Value:
    """x * rsqrt(mean(x * x) + eps)  =>  RmsNorm(x), or LayerNorm if x was centred first."""
    (x, factor), op, g.needs_float = node.inputs, ops.RmsNorm, False
    if found := _CENTRED.behind(g, x):
        (whole, centre), mean = found[0].inputs, found[1]
        if _is_by_row(mean) and _same(g, mean.inputs[0], whole) and centre.shape == factor.shape:
            op, x = ops.LayerNorm, whole
    gain, bias = (weights.constant(np.full(x.shape[-1], fill, FLOAT)) for fill in (1, 0))
    params: dict[str, Any] = {"axes": [len(x.shape) - 1], "epsilon": shifted.inputs[1].data.item()}
    return g.value(g.emit(op, x, gain, bias, encoding=node.output.encoding, **params))
